"""Times transformers and `headspan bench model --device cuda` in turn: batch 1, random bf16.

Prefill is eager, with logits for the last token only. Decode follows a prompt of 128 tokens, with a
static cache and torch.compile's CUDA graphs. Both sides read each token back, as sampling must.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import torch
import transformers

import side_by_side

# Hidden size, intermediate size, layers, query heads, and whether the embeddings are tied.
SHAPES = {"qwen3-0.6b": (1024, 3072, 28, 16, True), "qwen3-8b": (4096, 12288, 36, 32, False)}
VOCABULARY = 151936
DECODE_PROMPT = 128
WARM_UPS = 3
REPEATS = 5


class Peer:
    def __init__(self, shape: str, device: str, decode: int, compiles: bool) -> None:
        hidden, intermediate, layers, heads, tied = SHAPES[shape]
        config = transformers.Qwen3Config(
            vocab_size=VOCABULARY,
            hidden_size=hidden,
            intermediate_size=intermediate,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=8,
            head_dim=128,
            tie_word_embeddings=tied,
        )
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        self.model, self.device, self.steps = model.eval(), device, decode
        self.cache = transformers.StaticCache(config=config, max_cache_len=DECODE_PROMPT + decode)
        forward = self.model.forward
        self.step = torch.compile(forward, mode="reduce-overhead") if compiles else forward

    def prompt(self, length: int) -> torch.Tensor:
        return torch.randint(VOCABULARY, (1, length), device=self.device)

    def prefill(self, length: int) -> float:
        """Tokens per second. Reading the token back waits for the GPU."""
        tokens = self.prompt(length)
        int(tokens[0, 0])
        start = time.perf_counter()
        int(self.model(tokens, logits_to_keep=1).logits.argmax())
        return length / (time.perf_counter() - start)

    def decode(self) -> float:
        """Tokens per second."""
        self.cache.reset()
        prompt = self.prompt(DECODE_PROMPT)
        output = self.model(prompt, past_key_values=self.cache, logits_to_keep=1)
        token = output.logits.argmax(-1)
        int(token)
        start = time.perf_counter()
        for index in range(DECODE_PROMPT, DECODE_PROMPT + self.steps):
            position = torch.tensor([[index]], device=self.device)
            output = self.step(token, position_ids=position, past_key_values=self.cache)
            token = output.logits.argmax(-1)
            int(token)
        return self.steps / (time.perf_counter() - start)


def compare(
    args: argparse.Namespace, peer: Callable[[], float], field: str, options: dict[str, object]
) -> list[str]:
    for _ in range(WARM_UPS):
        peer()
    theirs, ours = [], []
    for _ in range(args.rounds):
        theirs.append(median(peer() for _ in range(REPEATS)))
        ours.append(side_by_side.bench(args, "model", options)[field])
    other, own = median(theirs), median(ours)
    return [f"{other:.0f}", f"{own:.0f}", f"{own / other:.2f}x"]


def row(args: argparse.Namespace, shape: str) -> list[str]:
    peer = Peer(shape, "cuda", args.decode, compiles=True)
    common: dict[str, object] = {"device": "cuda", "model": shape, "iters": REPEATS}
    prefill = common | {"seq-len": args.length, "decode": 0}
    decode = common | {"seq-len": DECODE_PROMPT, "decode": args.decode}
    return [
        shape,
        *compare(args, lambda: peer.prefill(args.length), "prefill_tokens_per_s", prefill),
        *compare(args, peer.decode, "decode_tokens_per_s", decode),
    ]


def main() -> None:
    count = side_by_side.positive
    parser = side_by_side.parser(__doc__)
    parser.add_argument("--model", nargs="+", choices=SHAPES, default=list(SHAPES), help="shapes")
    parser.add_argument("--length", type=count, default=2048, help="of the prefill")
    parser.add_argument("--decode", type=count, default=128, help="tokens to decode")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "this needs an NVIDIA GPU, and a PyTorch that is built for CUDA\n")

    columns = ["Shape"]
    for phase in [f"prefill {args.length}", "decode"]:
        columns += [f"transformers {phase}, tokens/s", "Headspan", "Ratio"]
    peer = f"{torch.cuda.get_device_name()}, transformers {transformers.__version__}"
    side_by_side.print_header(peer, args, columns)
    with torch.no_grad():
        for shape in args.model:
            side_by_side.print_row(row(args, shape))
            torch.compiler.reset()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
