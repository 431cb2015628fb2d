"""Times PyTorch's CPU attention and `headspan bench attention` in turn, on the same shapes.

PyTorch always runs on the best instruction set that it finds, whichever Headspan is held to.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch

import side_by_side

DTYPES = {"f64": torch.float64, "f32": torch.float32, "bf16": torch.bfloat16}

# Each turn repeats the call for about this long, within these counts.
TURN_SECONDS = 0.5
MOST_CALLS = 100


@dataclass(frozen=True)
class Case:
    dtype: str
    queries: int
    keys: int
    causal: bool = False
    heads: int = 16
    kv_heads: int = 8
    head_dim: int = 128

    def options(self) -> dict[str, object]:
        return {name.replace("_", "-"): value for name, value in vars(self).items()}


CASES = {
    "f64-1024": Case("f64", 1024, 1024, heads=1, kv_heads=1, head_dim=64),
    "causal-512": Case("f32", 512, 512, causal=True),
    "causal-2048": Case("f32", 2048, 2048, causal=True),
    "causal-8192": Case("f32", 8192, 8192, causal=True),
    "unmasked-2048": Case("f32", 2048, 2048),
    "decode-32768": Case("bf16", 1, 32768),
}


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def calls_per_turn(seconds_per_call: float) -> int:
    return max(1, min(MOST_CALLS, round(TURN_SECONDS / seconds_per_call)))


def best_pytorch_call(case: Case) -> tuple[Callable[[], object], float]:
    """The faster of grouped KV heads and KV heads repeated beforehand, warm, with its time."""
    q, k, v = (
        torch.randn(1, heads, tokens, case.head_dim).to(DTYPES[case.dtype])
        for heads, tokens in [(case.heads, case.queries)] + 2 * [(case.kv_heads, case.keys)]
    )
    # PyTorch aligns its causal mask top-left, which is the same mask on a square.
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=case.causal)
    group = case.heads // case.kv_heads
    calls = [
        partial(attend, q, k, v, enable_gqa=group > 1),
        partial(attend, q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)),
    ]
    timed = [
        (call, median(seconds(call) for _ in range(calls_per_turn(seconds(call)))))
        for call in calls
    ]
    return min(timed, key=lambda pair: pair[1])


def compare(args: argparse.Namespace, name: str) -> list[str]:
    case = CASES[name]
    call, estimate = best_pytorch_call(case)
    calls = calls_per_turn(estimate)
    theirs = []
    ours: dict[str, list[dict[str, float]]] = {isa: [] for isa in args.isa}
    for _ in range(args.rounds):
        theirs.append(median(seconds(call) for _ in range(calls)))
        for isa, reports in ours.items():
            options = case.options() | {"isa": isa, "iters": calls}
            reports.append(side_by_side.bench(args, "attention", options))

    cells = [name, f"{1e3 * median(theirs):.2f}"]
    for reports in ours.values():
        taken, gflops = (median(report[key] for report in reports) for key in ["seconds", "gflops"])
        share = f" ({gflops / args.ceiling:.0%})" if args.ceiling and case.dtype == "f32" else ""
        cells += [f"{1e3 * taken:.2f}", f"{gflops:.0f}{share}", f"{median(theirs) / taken:.2f}x"]
    return cells


def main() -> None:
    has_avx512 = "avx512f" in side_by_side.cpu_fact("flags").split()
    parser = side_by_side.parser(__doc__)
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES), help="to run")
    parser.add_argument(
        "--isa",
        nargs="+",
        default=["avx512", "avx2"] if has_avx512 else ["auto"],
        help="Headspan's instruction sets",
    )
    parser.add_argument(
        "--ceiling", type=float, help="measured f32 FMA GFLOP/s, to show each speed as a share"
    )
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    columns = ["Case", "PyTorch, ms"]
    for isa in args.isa:
        columns += [f"{isa}, ms", "GFLOP/s", "Ratio"]
    side_by_side.print_header(f"PyTorch {torch.__version__}", args, columns)
    with torch.inference_mode():
        for name in args.case:
            side_by_side.print_row(compare(args, name))


if __name__ == "__main__":
    main()
