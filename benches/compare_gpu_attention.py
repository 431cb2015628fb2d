"""Times cuDNN, FlashAttention-2 and `headspan bench attention --device cuda` in turn.

Needs a GPU and a PyTorch built for CUDA. All are timed with events from a cleared L2, in bf16 with
32 heads, 8 KV heads and d = 128. Each peer gets the better of two layouts. The peers write bf16,
and Headspan writes f32. Then each one's error is taken against f64 on one input.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import load_file, save_file
from torch.nn.attention import SDPBackend, sdpa_kernel

import side_by_side

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
CALLS = 50
FLUSH_BYTES = 256 << 20


@dataclass(frozen=True)
class Case:
    queries: int
    keys: int
    causal: bool = False
    cuda_kernel: str | bool = False

    def options(self) -> dict[str, object]:
        own = {name.replace("_", "-"): value for name, value in vars(self).items()}
        shape = {"heads": HEADS, "kv-heads": KV_HEADS, "head-dim": HEAD_DIM}
        return own | shape | {"device": "cuda", "dtype": "bf16", "iters": CALLS}

    def inputs(self, dtype: torch.dtype) -> list[torch.Tensor]:
        """Uniform with a variance of 1, as Headspan's own are: speed depends on the data."""
        shapes = [(HEADS, self.queries)] + 2 * [(KV_HEADS, self.keys)]
        uniform = (torch.rand(1, *shape, HEAD_DIM, device="cuda") for shape in shapes)
        return [((values - 0.5) * 12**0.5).to(dtype) for values in uniform]


LENGTHS = {"1k": 1024, "4k": 4096, "16k": 16384}
CASES = {
    **{f"causal-{name}": Case(n, n, causal=True) for name, n in LENGTHS.items()},
    **{f"unmasked-{name}": Case(n, n) for name, n in LENGTHS.items()},
    "decode-32k": Case(1, 32768),
    "decode-128k": Case(1, 131072),
    "chunk-32k": Case(128, 32768),
    "flash-causal-4k": Case(4096, 4096, causal=True, cuda_kernel="flash"),
    "flash-unmasked-4k": Case(4096, 4096, cuda_kernel="flash"),
}


def attend(backend: SDPBackend, inputs: list[torch.Tensor], causal: bool) -> torch.Tensor:
    # PyTorch aligns its causal mask top-left, which is the same mask on a square.
    q, k, v = inputs
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=True
        )


def seconds(call: Callable[[], object]) -> float:
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    call()
    events = [[torch.Event(enable_timing=True) for _ in range(2)] for _ in range(CALLS)]
    for start, end in events:
        flush.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return float(median(start.elapsed_time(end) for start, end in events)) / 1e3


def compare_speed(args: argparse.Namespace, name: str) -> list[str]:
    case = CASES[name]
    by_head = case.inputs(torch.bfloat16)
    layouts = [by_head, [x.transpose(1, 2).contiguous().transpose(1, 2) for x in by_head]]
    theirs: dict[str, list[float]] = {peer: [] for peer in PEERS}
    ours = []
    for _ in range(args.rounds):
        for peer, backend in PEERS.items():
            calls = (partial(attend, backend, inputs, case.causal) for inputs in layouts)
            theirs[peer].append(min(map(seconds, calls)))
        ours.append(side_by_side.bench(args, "attention", case.options())["seconds"])
    cells = [name, f"{1e6 * median(ours):.1f}"]
    for times in theirs.values():
        cells += [f"{1e6 * median(times):.1f}", f"{median(times) / median(ours):.2f}x"]
    return cells


def compare_error(args: argparse.Namespace, case: Case, dtype: torch.dtype) -> list[float]:
    """The largest absolute error of Headspan, then of each peer."""
    inputs = case.inputs(dtype)
    exact = attend(SDPBackend.MATH, [x.double() for x in inputs], case.causal)
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "in.safetensors"), Path(folder, "out.safetensors")
        save_file(dict(zip("qkv", inputs, strict=True)), source)
        command = [args.headspan, "attend", source, "--device=cuda", "--output", result]
        command += ["--causal"] if case.causal else []
        command += [f"--cuda-kernel={case.cuda_kernel}"] if case.cuda_kernel else []
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        results = [values.to(exact.device) for values in load_file(result).values()]
    results += [attend(backend, inputs, case.causal) for backend in PEERS.values()]
    return [(values - exact).abs().max().item() for values in results]


def print_columns(columns: list[str]) -> None:
    print()
    side_by_side.print_row(columns)
    side_by_side.print_row(["---"] * len(columns))


def main() -> None:
    parser = side_by_side.parser(__doc__)
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES), help="to time")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} sees no GPU")
    torch.manual_seed(0)

    card = torch.cuda.get_device_name()
    print(f"{card}, PyTorch {torch.__version__}, medians of {args.rounds} rounds")
    peers = [column for peer in PEERS for column in (f"{peer}, µs", "Ratio")]
    print_columns(["Case", "Headspan, µs", *peers])
    for name in args.case:
        side_by_side.print_row(compare_speed(args, name))

    print_columns(["Largest error", "Type", "Headspan", *PEERS])
    accurate = True
    for name, case in {
        "causal-1k": CASES["causal-1k"],
        "flash-causal-1k": Case(1024, 1024, causal=True, cuda_kernel="flash"),
        "decode-32k": CASES["decode-32k"],
    }.items():
        for dtype in (torch.bfloat16, torch.float16):
            errors = compare_error(args, case, dtype)
            side_by_side.print_row([name, str(dtype), *(f"{error:.1e}" for error in errors)])
            accurate &= errors[0] <= 2 * min(errors[1:])
    if not accurate:
        sys.exit("Headspan's error is more than twice a peer's")


if __name__ == "__main__":
    main()
