"""Times llama.cpp and `headspan bench model` in turn, on Qwen3-0.6B's shape with random weights.

llama.cpp gets its best micro-batch size, which a first run finds and remembers. It runs with flash
attention on and off, and the better counts, for prefill and for decode separately.
"""

import argparse
import json
import sys
from contextlib import closing
from statistics import median

import llama_peer
import side_by_side
from llama_peer import Llama, Speed

HEADSPAN_WEIGHTS = {"bf16": "native", "q8": "q8"}
MICRO_BATCHES = [128, 256, 512]
TUNING_TOKENS = 512


def best_micro_batch(llama: Llama, weights: str, flash: bool) -> int:
    path = llama_peer.cache_folder() / "micro-batches.json"
    known: dict[str, int] = json.loads(path.read_text()) if path.exists() else {}
    key = f"{side_by_side.cpu_name()}, {llama_peer.VERSION}, {llama.threads}, {weights}, {flash}"
    if key not in known:
        print(f"Finding llama.cpp's best micro-batch: {weights}, {flash=}", file=sys.stderr)
        known[key] = max(
            MICRO_BATCHES,
            key=lambda size: llama.speed(TUNING_TOKENS, 1, flash=flash, micro_batch=size).prefill,
        )
        path.write_text(json.dumps(known, indent=2))
    return known[key]


def medians(speeds: list[Speed]) -> Speed:
    return Speed(*map(median, zip(*speeds, strict=True)))


def compare(args: argparse.Namespace, llama: Llama, weights: str, length: int) -> list[str]:
    micro_batches = {
        flash: args.micro_batch or best_micro_batch(llama, weights, flash == "on")
        for flash in args.flash
    }
    options: dict[str, object] = {
        "model": "qwen3-0.6b",
        "weights": HEADSPAN_WEIGHTS[weights],
        "seq-len": length,
        "decode": args.decode,
        # llama.cpp writes to its whole cache before it is timed. Headspan's first run takes those
        # page faults, and the median of three leaves that run out.
        "iters": 3,
    }
    theirs: dict[str, list[Speed]] = {flash: [] for flash in args.flash}
    ours = []
    for _ in range(args.rounds):
        for flash, size in micro_batches.items():
            speed = llama.speed(length, args.decode, flash=flash == "on", micro_batch=size)
            theirs[flash].append(speed)
        report = side_by_side.bench(args, "model", options)
        ours.append(Speed(report["prefill_tokens_per_s"], report["decode_tokens_per_s"]))

    cells = [weights, str(length)]
    for phase, own in enumerate(medians(ours)):
        best, flash = max((medians(speeds)[phase], flash) for flash, speeds in theirs.items())
        cells += [f"{best:.1f} (flash {flash})", f"{own:.1f}", f"{own / best:.2f}x"]
    return cells


def main() -> None:
    count = side_by_side.positive
    weights, flashes = list(HEADSPAN_WEIGHTS), ["on", "off"]
    parser = side_by_side.parser(__doc__)
    parser.add_argument("--weights", nargs="+", choices=weights, default=weights, help="to run")
    parser.add_argument("--length", nargs="+", type=count, default=[512, 4096], help="of prompts")
    parser.add_argument("--decode", type=count, default=32, help="tokens after each prompt")
    parser.add_argument("--flash", nargs="+", choices=flashes, default=flashes, help="llama.cpp's")
    parser.add_argument("--micro-batch", type=count, help="llama.cpp's, in place of the best")
    args = parser.parse_args()

    columns = ["Weights", "Prompt"]
    for phase in ["prefill", "decode"]:
        columns += [f"llama.cpp {phase}, tokens/s", "Headspan", "Ratio"]
    side_by_side.print_header(f"llama-cpp-python {llama_peer.VERSION}", args, columns)
    for kind in args.weights:
        with closing(Llama(kind, args.threads)) as llama:
            for length in args.length:
                side_by_side.print_row(compare(args, llama, kind, length))


if __name__ == "__main__":
    main()
