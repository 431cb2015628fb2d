"""Prints, for each model fixture, the largest error of the logits of transformers in bf16."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

FIXTURES = Path(__file__).resolve().parents[3] / "qwen3/tests/fixtures"

for path in sorted(FIXTURES.glob("*/expected.safetensors")):
    expected = load_file(path)
    model = AutoModelForCausalLM.from_pretrained(path.parent, dtype=torch.bfloat16)
    with torch.inference_mode():
        logits = model(expected["tokens"].reshape(1, -1)).logits[0].float()
    print(f'("{path.parent.name}", {(logits - expected["logits"]).abs().max():.4f}),')
