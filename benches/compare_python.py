"""Times the installed `headspan` wheel and PyTorch's CPU attention in turn, in one process.

Both are called through `scaled_dot_product_attention`, on the same f32 tensors.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from statistics import median

import headspan.torch
import torch

import side_by_side

SHAPE = (2, 12, 1024, 64)
TINY_SHAPE = (1, 1, 4, 8)
# The second sequence is padded to the length of the first.
LENGTHS = (1024, 768)
TURN_SECONDS = 0.3

Call = Callable[[], object]


def calls(shape: tuple[int, ...], **options: object) -> list[Call]:
    """PyTorch's call and Headspan's, which are checked to agree."""
    q, k, v = (torch.randn(shape) for _ in range(3))
    sides = [torch.nn.functional, headspan.torch]
    both: list[Call] = [
        partial(side.scaled_dot_product_attention, q, k, v, **options) for side in sides
    ]
    torch.testing.assert_close(both[1](), both[0](), rtol=0, atol=1e-4)
    return both


def tiny_in_numpy() -> list[Call]:
    q, k, v = (torch.randn(TINY_SHAPE).numpy() for _ in range(3))
    return [calls(TINY_SHAPE)[0], partial(headspan.attention, q, k, v)]


def padding(*, additive: bool, queries: int = 1) -> list[Call]:
    mask = torch.arange(SHAPE[2]) < torch.tensor(LENGTHS).reshape(-1, 1, 1, 1)
    if additive:
        mask = torch.where(mask, 0.0, torch.finfo(torch.float32).min)
    return calls(SHAPE, attn_mask=mask.repeat(1, 1, queries, 1))


CASES: dict[str, Callable[[], list[Call]]] = {
    "unmasked": lambda: calls(SHAPE),
    "causal": lambda: calls(SHAPE, is_causal=True),
    "boolean-padding": lambda: padding(additive=False),
    "additive-padding": lambda: padding(additive=True),
    "boolean-padding-square": lambda: padding(additive=False, queries=SHAPE[2]),
    "additive-padding-square": lambda: padding(additive=True, queries=SHAPE[2]),
    "full-bias": lambda: calls(SHAPE, attn_mask=torch.randn(*SHAPE[:3], SHAPE[2])),
    "tiny": lambda: calls(TINY_SHAPE),
    "tiny-numpy": tiny_in_numpy,
}


def turn(call: Call) -> float:
    """The median seconds of a call, once the other side's threads have gone to sleep."""
    time.sleep(side_by_side.SETTLE_SECONDS)
    call()
    times = [time.perf_counter()]
    while times[-1] - times[0] < TURN_SECONDS:
        call()
        times.append(time.perf_counter())
    return median(end - start for start, end in pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES), help="to run")
    parser.add_argument("--threads", type=side_by_side.positive, default=2, help="for both sides")
    parser.add_argument("--rounds", type=side_by_side.positive, default=5, help="turns of a side")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    columns = ["Case", "PyTorch, ms", "Headspan, ms", "Ratio"]
    side_by_side.print_header(f"PyTorch {torch.__version__}", args, columns)
    with torch.inference_mode():
        for name in args.case:
            both = CASES[name]()
            rounds = [[turn(call) for call in both] for _ in range(args.rounds)]
            theirs, ours = (median(side) for side in zip(*rounds, strict=True))
            times = [f"{1e3 * seconds:.3g}" for seconds in (theirs, ours)]
            side_by_side.print_row([name, *times, f"{theirs / ours:.2f}x"])


if __name__ == "__main__":
    main()
