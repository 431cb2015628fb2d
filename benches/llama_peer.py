"""llama.cpp on Qwen3-0.6B's shape with random weights: writing the GGUF files, and timing them."""

import ctypes
import logging
import os
import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import llama_cpp
import numpy as np

LAYERS, HIDDEN, INTERMEDIATE, VOCABULARY = 28, 1024, 3072, 151936
HEADS, KV_HEADS, HEAD_DIM = 16, 8, 128
VERSION = llama_cpp.__version__


class Speed(NamedTuple):
    """Tokens per second."""

    prefill: float
    decode: float


def cache_folder() -> Path:
    tools = os.environ.get("HEADSPAN_TOOLS") or Path.home() / ".cache/headspan-tools"
    folder = Path(tools) / "gguf"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def tensor_shapes() -> Iterator[tuple[str, tuple[int, ...]]]:
    yield "token_embd", (VOCABULARY, HIDDEN)  # Tied: also the output matrix.
    yield "output_norm", (HIDDEN,)
    layer = {
        "attn_norm": (HIDDEN,),
        "attn_q": (HEADS * HEAD_DIM, HIDDEN),
        "attn_k": (KV_HEADS * HEAD_DIM, HIDDEN),
        "attn_v": (KV_HEADS * HEAD_DIM, HIDDEN),
        "attn_q_norm": (HEAD_DIM,),
        "attn_k_norm": (HEAD_DIM,),
        "attn_output": (HIDDEN, HEADS * HEAD_DIM),
        "ffn_norm": (HIDDEN,),
        "ffn_gate": (INTERMEDIATE, HIDDEN),
        "ffn_up": (INTERMEDIATE, HIDDEN),
        "ffn_down": (HIDDEN, INTERMEDIATE),
    }
    for index in range(LAYERS):
        for name, shape in layer.items():
            yield f"blk.{index}.{name}", shape


def write_bf16(path: Path) -> None:
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_block_count(LAYERS)
    writer.add_context_length(40960)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(INTERMEDIATE)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_DIM)
    writer.add_value_length(HEAD_DIM)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("no_vocab")
    rng = np.random.default_rng(0)
    for name, shape in tensor_shapes():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            values = (rng.random(shape, np.float32) - np.float32(0.5)) * np.float32(0.07)
            upper_halves = (values.view(np.uint32) >> 16).astype(np.uint16)
            bf16 = gguf.GGMLQuantizationType.BF16
            writer.add_tensor(f"{name}.weight", upper_halves.view(np.uint8), raw_dtype=bf16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_q8(path: Path) -> None:
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
    source = bytes(model_file("bf16"))
    if llama_cpp.llama_model_quantize(source, bytes(path), ctypes.byref(params)) != 0:
        sys.exit("llama.cpp could not quantise the model")


def model_file(weights: str) -> Path:
    """The GGUF file with `bf16` or `q8` weights, written on first use."""
    path = cache_folder() / f"qwen3-0.6b-random-{weights}.gguf"
    if not path.exists():
        print(f"Writing {path}", file=sys.stderr)
        unfinished = path.with_suffix(".part")
        {"bf16": write_bf16, "q8": write_q8}[weights](unfinished)
        unfinished.rename(path)
    return path


class Llama:
    """A loaded model, driven through `llama_decode` with no sampling and no Python in between."""

    def __init__(self, weights: str, threads: int) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama_cpp.llama_backend_init()
        path = model_file(weights)
        params = llama_cpp.llama_model_default_params()
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), params)
        self.threads = threads
        if not self.model:
            sys.exit(f"llama.cpp could not load {path}: delete it, and it is written again")

    def close(self) -> None:
        llama_cpp.llama_model_free(self.model)

    def speed(self, prompt: int, decode: int, *, flash: bool, micro_batch: int) -> Speed:
        """Prefills with logits for the last token only, then decodes, after a warm-up."""
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = prompt + decode
        params.n_ubatch = micro_batch
        params.n_threads = params.n_threads_batch = self.threads
        params.flash_attn_type = int(flash)
        context = llama_cpp.llama_init_from_model(self.model, params)
        if not context:
            sys.exit(f"llama.cpp could not make a context of {params.n_ctx} tokens")

        def feed(count: int) -> float:
            tokens = (llama_cpp.llama_token * count)(*random.choices(range(VOCABULARY), k=count))
            start = time.perf_counter()
            status = llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, count))
            llama_cpp.llama_synchronize(context)
            if status != 0:
                sys.exit(f"llama_decode failed with status {status}")
            return time.perf_counter() - start

        feed(min(prompt, 32))
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
        speed = Speed(prompt / feed(prompt), decode / sum(feed(1) for _ in range(decode)))
        llama_cpp.llama_free(context)
        return speed
