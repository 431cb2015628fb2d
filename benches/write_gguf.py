"""Writes a Qwen3 GGUF with random blocks, for timing only."""

import argparse
import json
import os
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray


class Shape(NamedTuple):
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    width: int  # Of the MLP, or of one expert.
    experts: int = 0


SHAPES = {
    "0.6b": Shape(28, 1024, 16, 8, 3072),
    "1.7b": Shape(28, 2048, 16, 8, 6144),
    "4b": Shape(36, 2560, 32, 8, 9728),
    "30b-a3b": Shape(48, 2048, 32, 4, 768, experts=128),
    "235b-a22b": Shape(94, 4096, 64, 4, 1536, experts=128),
}
HEAD, VOCABULARY, ACTIVE_EXPERTS = 128, 151936, 8
DEVIATION = 0.02

# Where a block's f16 scale lies, and the factor of its minimums if it has any.
FACTORS = {
    "Q8_0": [0],
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
}
# The type of most matrices, and that of the output and of half of V and down.
MIXES = {name.lower(): (name, name) for name in ["BF16", *FACTORS]} | {
    "q4_k_m": ("Q4_K", "Q6_K"),
    "q5_k_m": ("Q5_K", "Q6_K"),
}

rng = np.random.default_rng(0)


def set_factors(blocks: NDArray[np.uint8], name: str, values: list[float]) -> NDArray[np.uint8]:
    for at, value in zip(FACTORS[name], values, strict=False):
        blocks[:, at : at + 2] = np.array([value], np.float16).view(np.uint8)
    return blocks


def random_rows(name: str, shape: tuple[int, ...], deviation: float) -> NDArray[np.uint8]:
    """Random bytes, with factors that give weights of about `deviation` around zero."""
    kind = gguf.GGMLQuantizationType[name]
    if name not in FACTORS:
        values = rng.standard_normal(shape, np.float32) * np.float32(deviation)
        return np.asarray(gguf.quants.quantize(values, kind), np.uint8)
    length, size = gguf.GGML_QUANT_SIZES[kind]
    count = int(np.prod(shape)) // length
    blocks = np.frombuffer(bytearray(rng.bytes(count * size)), np.uint8).reshape(count, size)
    if name == "Q8_0":
        blocks[blocks == 128] = 0  # No quantiser writes -128, and some kernels rely on that.

    def sample(*factors: float) -> NDArray[np.float32]:
        some = set_factors(blocks[:1024].copy(), name, list(factors))
        return np.asarray(gguf.quants.dequantize(some, kind), np.float32)

    centring = 0.0
    if len(FACTORS[name]) == 2:
        centring = -float(sample(1, 0).mean() / sample(0, 1).mean())
    scale = deviation / float(sample(1, centring).std())
    return set_factors(blocks, name, [scale, scale * centring]).reshape(*shape[:-1], -1)


def describe(file: gguf.GGUFWriter, shape: Shape) -> None:
    file.add_block_count(shape.layers)
    file.add_context_length(40960)
    file.add_embedding_length(shape.hidden)
    file.add_feed_forward_length(shape.width * (ACTIVE_EXPERTS if shape.experts else 1))
    file.add_head_count(shape.heads)
    file.add_head_count_kv(shape.kv_heads)
    file.add_key_length(HEAD)
    file.add_value_length(HEAD)
    file.add_rope_freq_base(1e6)
    file.add_layer_norm_rms_eps(1e-6)
    file.add_vocab_size(VOCABULARY)
    if shape.experts:
        file.add_expert_count(shape.experts)
        file.add_expert_used_count(ACTIVE_EXPERTS)
        file.add_expert_feed_forward_length(shape.width)


def add_vocabulary(file: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    tokens = [(f"[PAD{index}]", gguf.TokenType.UNUSED) for index in range(VOCABULARY)]
    for text, index in tokenizer["model"]["vocab"].items():
        tokens[index] = (text, gguf.TokenType.NORMAL)
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = (added["content"], kind)
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("qwen2")
    file.add_token_list([text for text, _ in tokens])
    file.add_token_types([kind for _, kind in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(file, quiet=True)


def write(
    path: Path, shape: Shape, mix: str, *, hollow: bool = False, tokenizer: Path | None = None
) -> None:
    _, hidden, heads, kv_heads, width, experts = shape
    usual, finer = MIXES[mix]
    file = gguf.GGUFWriter(path, "qwen3moe" if experts else "qwen3", use_temp_file=True)
    describe(file, shape)
    if tokenizer:
        add_vocabulary(file, tokenizer)
    else:
        file.add_tokenizer_model("no_vocab")

    def matrix(tensor: str, name: str, *sides: int, deviation: float = DEVIATION) -> None:
        kind = gguf.GGMLQuantizationType[name]
        if hollow:
            stored = gguf.quant_shape_to_byte_shape(sides, kind)
            size = int(np.prod(stored))
            file.add_tensor_info(f"{tensor}.weight", stored, np.dtype(np.uint8), size, kind)
        else:
            file.add_tensor(f"{tensor}.weight", random_rows(name, sides, deviation), raw_dtype=kind)

    def norm(tensor: str, length: int) -> None:
        file.add_tensor(f"{tensor}.weight", np.ones(length, np.float32))

    norm("output_norm", hidden)
    if experts:
        matrix("output", finer, VOCABULARY, hidden)
        # Large embeddings keep the tokens apart through the layers, so that they reach all experts.
        matrix("token_embd", usual, VOCABULARY, hidden, deviation=1000 * DEVIATION)
    else:
        matrix("token_embd", finer, VOCABULARY, hidden)
    stack, suffix = ([experts], "_exps") if experts else ([], "")
    for layer in range(shape.layers):
        at, sensitive = f"blk.{layer}.", finer if layer % 2 else usual
        norm(at + "attn_norm", hidden)
        norm(at + "attn_q_norm", HEAD)
        norm(at + "attn_k_norm", HEAD)
        norm(at + "ffn_norm", hidden)
        matrix(at + "attn_q", usual, heads * HEAD, hidden)
        matrix(at + "attn_k", usual, kv_heads * HEAD, hidden)
        matrix(at + "attn_v", sensitive, kv_heads * HEAD, hidden)
        matrix(at + "attn_output", usual, hidden, heads * HEAD)
        if experts:
            router = rng.standard_normal((experts, hidden), np.float32) * np.float32(DEVIATION)
            file.add_tensor(at + "ffn_gate_inp.weight", router)
        matrix(f"{at}ffn_gate{suffix}", usual, *stack, width, hidden)
        matrix(f"{at}ffn_up{suffix}", usual, *stack, width, hidden)
        matrix(f"{at}ffn_down{suffix}", sensitive, *stack, hidden, width)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    if hollow:
        file.write_ti_data_to_file()
    else:
        file.write_tensors_to_file()
    file.close()
    if hollow:
        padding = file.data_alignment
        sizes = (tensor.nbytes + padding for tensor in file.tensors[0].values())
        os.truncate(path, path.stat().st_size + padding + sum(sizes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("mix", choices=MIXES, help="one type for all matrices, or a usual mix")
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, help="in place of the shape's")
    parser.add_argument("--hollow", action="store_true", help="a sparse file of zeros, for `plan`")
    parser.add_argument("--tokenizer", type=Path, help="a folder with Qwen3's, to take text")
    args = parser.parse_args()
    shape = SHAPES[args.shape]
    shape = shape._replace(layers=args.layers or shape.layers)
    write(args.output, shape, args.mix, hollow=args.hollow, tokenizer=args.tokenizer)


if __name__ == "__main__":
    main()
