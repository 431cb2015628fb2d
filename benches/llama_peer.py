"""llama.cpp on Qwen3-0.6B's shape with random weights, through its Python package."""

import json
import logging
import os
import random
import sys
import time
from pathlib import Path

import llama_cpp

import write_gguf
from side_by_side import Speed, cpu_name
from write_gguf import VOCABULARY

VERSION = llama_cpp.__version__
MIXES = {"bf16": "bf16", "q8": "q8_0"}
MICRO_BATCHES = [128, 256, 512]
TUNING_TOKENS = 512


def cache_folder() -> Path:
    tools = os.environ.get("HEADSPAN_TOOLS") or Path.home() / ".cache/headspan-tools"
    folder = Path(tools) / "gguf"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def model_file(weights: str) -> Path:
    """The GGUF file with `bf16` or `q8` weights, written on first use."""
    path = cache_folder() / f"qwen3-0.6b-random-{weights}.gguf"
    if not path.exists():
        print(f"Writing {path}", file=sys.stderr)
        unfinished = path.with_suffix(".part")
        write_gguf.write(unfinished, write_gguf.SHAPES["0.6b"], MIXES[weights])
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


def best_micro_batch(llama: Llama, weights: str, flash: bool) -> int:
    path = cache_folder() / "micro-batches.json"
    known: dict[str, int] = json.loads(path.read_text()) if path.exists() else {}
    key = f"{cpu_name()}, {VERSION}, {llama.threads}, {weights}, {flash}"
    if key not in known:
        print(f"Finding llama.cpp's best micro-batch: {weights}, {flash=}", file=sys.stderr)
        known[key] = max(
            MICRO_BATCHES,
            key=lambda size: llama.speed(TUNING_TOKENS, 1, flash=flash, micro_batch=size).prefill,
        )
        path.write_text(json.dumps(known, indent=2))
    return known[key]
