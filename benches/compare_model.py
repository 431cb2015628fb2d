"""Times llama.cpp and `headspan bench model` in turn.

With --gguf and --llama-bench, all sides read the same files, and the peers are those binaries of
llama.cpp or ik_llama.cpp. Without them, the model is Qwen3-0.6B's shape with random weights, and
the peer is llama-cpp-python at its best micro-batch size, which a first run finds and remembers.

A peer runs at each of its settings. The fastest counts, for prefill and for decode separately.
"""

import argparse
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import llama_bench
import side_by_side
from side_by_side import Speed, medians

HEADSPAN_WEIGHTS = {"bf16": "native", "q8": "q8"}
SWITCH = ["on", "off"]
COLUMNS = [
    "Weights",
    "Prompt",
    *["Fastest peer's prefill, tokens/s", "Headspan", "Ratio"],
    *["Fastest peer's decode, tokens/s", "Headspan", "Ratio"],
]


def compare(
    args: argparse.Namespace, peers: dict[str, Callable[[], Speed]], options: dict[str, object]
) -> list[str]:
    """The cells of both phases. `options` are Headspan's."""
    # llama.cpp writes to its whole cache before it is timed. Headspan's first run takes those page
    # faults, and the median of three leaves that run out.
    options = {**options, "decode": args.decode, "iters": args.iters}
    theirs: dict[str, list[Speed]] = {name: [] for name in peers}
    ours = []
    for _ in range(args.rounds):
        for name, speed in peers.items():
            theirs[name].append(speed())
        report = side_by_side.bench(args, "model", options)
        ours.append(Speed(report["prefill_tokens_per_s"], report["decode_tokens_per_s"]))

    cells = []
    for phase, own in enumerate(medians(ours)):
        best, name = max((medians(speeds)[phase], name) for name, speeds in theirs.items())
        cells += [f"{best:.1f} ({name})", f"{own:.1f}", f"{own / best:.2f}x"]
    return cells


def beside_binaries(args: argparse.Namespace) -> None:
    settings = [peer for path in args.llama_bench for peer in llama_bench.settings(path, args)]
    side_by_side.print_header(", ".join(map(str, args.llama_bench)), args, COLUMNS)
    for file in args.gguf:
        for length in args.length:
            peers: dict[str, Callable[[], Speed]] = {
                peer.name: partial(peer.speed, file, length, args.decode, args.threads)
                for peer in settings
            }
            cells = compare(args, peers, {"model": file.absolute(), "seq-len": length})
            side_by_side.print_row([file.name, str(length), *cells])


def beside_package(args: argparse.Namespace) -> None:
    import llama_peer  # Only this comparison needs llama-cpp-python.

    side_by_side.print_header(f"llama-cpp-python {llama_peer.VERSION}", args, COLUMNS)
    for kind in args.weights:
        with closing(llama_peer.Llama(kind, args.threads)) as llama:
            for length in args.length:
                peers: dict[str, Callable[[], Speed]] = {}
                for flash in args.flash:
                    on = flash == "on"
                    size = args.micro_batch or llama_peer.best_micro_batch(llama, kind, on)
                    speed = partial(llama.speed, length, args.decode, flash=on, micro_batch=size)
                    peers[f"flash {flash}"] = speed
                model = {"model": "qwen3-0.6b", "weights": HEADSPAN_WEIGHTS[kind]}
                cells = compare(args, peers, {**model, "seq-len": length})
                side_by_side.print_row([kind, str(length), *cells])


def main() -> None:
    count, weights = side_by_side.positive, list(HEADSPAN_WEIGHTS)
    parser = side_by_side.parser(__doc__)
    add = parser.add_argument
    add("--gguf", nargs="+", type=Path, help="files to run, such as write_gguf.py's")
    add("--llama-bench", nargs="+", type=Path, help="the peers' binaries, each with its own name")
    add("--weights", nargs="+", choices=weights, default=weights, help="to run, without --gguf")
    add("--length", nargs="+", type=count, default=[512, 4096], help="of prompts")
    add("--decode", type=count, default=32, help="tokens after each prompt")
    add("--iters", type=count, default=3, help="Headspan's runs in a round")
    add("--flash", nargs="+", choices=SWITCH, default=SWITCH, help="the peers' flash attention")
    add("--repack", nargs="+", choices=SWITCH, default=SWITCH, help="ik_llama.cpp's -rtr")
    add("--micro-batch", type=count, help="the peers', in place of the best or the default")
    args = parser.parse_args()
    if bool(args.gguf) != bool(args.llama_bench):
        parser.error("--gguf and --llama-bench go together")
    if not args.gguf:
        return beside_package(args)
    if missing := [str(path) for path in args.gguf + args.llama_bench if not path.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}")
    if len({path.name for path in args.llama_bench}) < len(args.llama_bench):
        parser.error("give the binaries different names, with a link: the table goes by those")
    return beside_binaries(args)


if __name__ == "__main__":
    main()
