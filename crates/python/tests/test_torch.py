"""The installed wheel against PyTorch and `transformers`. It downloads two models."""

import unittest
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import headspan.torch
import torch
import transformers
from headspan import _native
from headspan.torch import scaled_dot_product_attention as ours
from torch.nn.functional import scaled_dot_product_attention as theirs

headspan.torch.register()


@contextmanager
def kernel_calls() -> Iterator[mock.Mock]:
    with mock.patch.object(_native, "attend", wraps=_native.attend) as attend:
        yield attend


def operands(dtype: torch.dtype = torch.float32, kv_heads: int = 4) -> list[torch.Tensor]:
    torch.manual_seed(0)
    shapes = [(2, 20, 4, 16), (2, 150, kv_heads, 16), (2, 150, kv_heads, 8)]
    return [torch.randn(shape).to(dtype).transpose(1, 2) for shape in shapes]


class DropIn(unittest.TestCase):
    def test_it_means_what_pytorch_means(self) -> None:
        types = {torch.float64: 1e-12, torch.float32: 1e-5, torch.half: 2e-3, torch.bfloat16: 2e-2}
        for dtype, tolerance in types.items():
            cases: list[dict[str, Any]] = [
                {},
                {"is_causal": True},
                {"scale": 0.1, "enable_gqa": True},
                {"attn_mask": torch.rand(2, 1, 20, 1) > 0.5},
                {"attn_mask": torch.randn(4, 20, 150).to(dtype)},
            ]
            for options in cases:
                qkv = operands(dtype, 2 if "enable_gqa" in options else 4)
                with self.subTest(dtype=dtype, options=list(options)), kernel_calls() as calls:
                    actual, expected = ours(*qkv, **options), theirs(*qkv, **options)
                    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
                    calls.assert_called_once()

    def test_gradients_come_from_pytorch(self) -> None:
        for dtype in [torch.float32, torch.bfloat16]:
            for index in range(4):
                tensors = [*operands(dtype), torch.zeros(20, 150, dtype=dtype)]
                leaf = tensors[index].requires_grad_()
                gradients = [torch.autograd.grad(f(*tensors).sum(), leaf) for f in (ours, theirs)]
                torch.testing.assert_close(*gradients)
                with torch.no_grad(), kernel_calls() as calls:
                    ours(*tensors)
                    calls.assert_called_once()

    def test_all_else_that_it_lacks_goes_to_pytorch(self) -> None:
        q, k, v = operands()
        self.assertEqual(ours(q, k, v, dropout_p=1.0).abs().max(), 0)
        self.assertTrue(ours(q.to("meta"), k.to("meta"), v.to("meta")).is_meta)
        torch.testing.assert_close(ours(q, k[:1], v[:1]), theirs(q, k[:1], v[:1]))
        torch.testing.assert_close(torch.vmap(ours)(q, k, v), theirs(q, k, v))
        with torch.autocast("cpu"):
            self.assertEqual(ours(q, k, v).dtype, torch.bfloat16)
        traced = torch.jit.trace(lambda x: ours(x, k, v), q)
        compiled = torch.compile(ours, backend="eager", fullgraph=True)
        for result in [traced(-q), compiled(-q, k, v)]:
            torch.testing.assert_close(result, theirs(-q, k, v))
        with self.assertRaises(RuntimeError):
            ours(*operands(kv_heads=2))


class Models(unittest.TestCase):
    def assert_agree(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        error = (actual - expected).abs().max().item()
        print(f"{self.id()}: the largest difference is {error:.1e}")
        self.assertLessEqual(error, 1e-4)

    def test_bert_on_a_padded_batch(self) -> None:
        name, texts = "google-bert/bert-base-uncased", ["A river runs to the sea. " * 20, "Hello."]
        batch = transformers.AutoTokenizer.from_pretrained(name)(
            texts, padding=True, return_tensors="pt"
        )
        states = []
        with torch.inference_mode(), kernel_calls() as calls:
            for kernel in ["headspan", "sdpa"]:
                model = transformers.AutoModel.from_pretrained(name, attn_implementation=kernel)
                states.append(model(**batch).last_hidden_state)
        self.assertEqual(calls.call_count, 12)
        self.assert_agree(*states)

    def test_smollm2_generates_on_a_left_padded_batch_and_alone(self) -> None:
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        load = transformers.AutoModelForCausalLM.from_pretrained
        models = [
            load(name, attn_implementation=kernel, dtype=torch.float32)
            for kernel in ["headspan", "sdpa"]
        ]
        options = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
        for texts in [
            ["The capital of France is"],
            ["Once upon a time, in a far land,", "One, two,"],
        ]:
            batch = tokenizer(texts, padding=True, return_tensors="pt")
            with kernel_calls() as calls:
                actual, expected = (model.generate(**batch, **options) for model in models)
            self.assertEqual(calls.call_count, 30 * len(actual.logits))
            self.assertEqual(actual.sequences.tolist(), expected.sequences.tolist())
            self.assert_agree(torch.stack(actual.logits), torch.stack(expected.logits))

    def test_soft_caps_position_biases_and_models_with_their_own_attention(self) -> None:
        size = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
        capped = {"attn_logit_softcapping": 0.1, "initializer_range": 0.3, "sliding_window": 5}
        configs = [
            transformers.Gemma2Config(**size, **heads, **capped, intermediate_size=16),
            transformers.T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=16, num_layers=2),
            transformers.BloomConfig(**size, n_head=4),
        ]
        ids = torch.arange(24).reshape(2, 12)
        for config in configs:
            more = {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
            states = []
            for kernel in ["headspan", "eager"]:
                torch.manual_seed(0)
                model = transformers.AutoModel.from_config(
                    config, attn_implementation=kernel
                ).eval()
                with torch.inference_mode():
                    states.append(model(ids, attention_mask=ids < 20, **more).last_hidden_state)
            self.assert_agree(*states)
