"""Times PyTorch's unmasked CPU attention, and prints a JSON object for each type."""

import argparse
import json
import time
from statistics import median

import torch

DTYPES = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

# The error is taken on this many queries, against the plain formula in f64.
CHECKED_QUERIES = 4


def measure(args: argparse.Namespace, dtype: str) -> dict[str, float]:
    q, k, v = (
        torch.empty(1, args.heads, tokens, args.head_dim, dtype=DTYPES[dtype]).uniform_(-1, 1)
        for tokens in [args.queries, args.keys, args.keys]
    )
    result = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    times = []
    for _ in range(args.iters):
        start = time.perf_counter()
        torch.nn.functional.scaled_dot_product_attention(q, k, v)
        times.append(time.perf_counter() - start)

    scores = q[0, 0, :CHECKED_QUERIES].double() @ k[0, 0].double().T / args.head_dim**0.5
    expected = scores.softmax(-1) @ v[0, 0].double()
    operations = 4 * args.heads * args.head_dim * args.queries * args.keys
    return {
        "seconds": median(times),
        "gflops": operations / median(times) / 1e9,
        "max_error": (result[0, 0, :CHECKED_QUERIES] - expected).abs().max().item(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["heads", "head-dim", "queries", "keys", "threads", "iters"]:
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, required=True)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    with torch.inference_mode():
        for dtype in args.dtypes:
            print(json.dumps(measure(args, dtype)))


if __name__ == "__main__":
    main()
