"""Headspan in PyTorch and `transformers`, on `torch.get_num_threads()` threads.

Whatever Headspan lacks goes to PyTorch's own function: gradients, dropout, tensors that are not on
the CPU, autocast, tracing and compiling. So run inference under `torch.inference_mode()` or
`torch.no_grad()`, as `generate` does.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from headspan._arrays import Array, Settings, attend

__all__ = ["register", "scaled_dot_product_attention"]

# Kept from now, so that a program may put this module's function in its place.
_pytorch_attention = torch.nn.functional.scaled_dot_product_attention

_FLOATS = frozenset([torch.float16, torch.bfloat16, torch.float32, torch.float64])
_PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter])

# Arguments by which some models of `transformers` change the result, and that Headspan lacks.
_REFUSED = ("s_aux", "sinks", "indices", "block_indices", "head_mask")


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with its signature and its meaning.

    In particular, `is_causal` shows the first query only the first key.
    """
    if dropout_p == 0.0 and not (is_causal and attn_mask is not None) and not _is_watched():
        settings = _settings(is_causal, scale)
        result = _attend(query, key, value, attn_mask, settings, grouped=enable_gqa)
        if result is not None:
            return result
    return _pytorch_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def register(name: str = "headspan") -> None:
    """Lets `transformers` take `attn_implementation="headspan"`, or another `name`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(name, _transformers_attention)
    AttentionMaskInterface.register(name, _transformers_mask)


def _settings(is_causal: bool, scale: float | None, softcap: float | None = None) -> Settings:
    after = 0 if is_causal else None
    return Settings(None, after, True, None, None, scale, softcap, torch.get_num_threads())


def _is_watched() -> bool:
    """Whether PyTorch records or changes operations, and so has to run this one itself."""
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch.is_autocast_enabled("cpu")
        or forward_ad._current_level >= 0
    )


def _borrow(tensor: Tensor) -> Array:
    """The tensor's memory. PyTorch raises if it is elsewhere, or gradients need the tensor."""
    if type(tensor) not in _PLAIN_TYPES:
        raise TypeError("a subclass may give operations a meaning of its own")
    # A view of the bits would no longer show that it needs gradients.
    if tensor.dtype is torch.bfloat16 and not (tensor.requires_grad and torch.is_grad_enabled()):
        tensor = tensor.view(torch.uint16)
    array: Array = tensor.numpy()
    return array


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    settings: Settings,
    *,
    grouped: bool,
    tokens_first: bool = False,
) -> Tensor | None:
    """The result, or None for a call that is PyTorch's to compute or to refuse.

    With `tokens_first`, the result is `[..., tokens, heads, dim]`.
    """
    dtype = query.dtype
    if not query.is_cpu or dtype not in _FLOATS:
        return None
    if key.dtype is not dtype or value.dtype is not dtype:
        return None
    if mask is not None and mask.dtype not in (torch.bool, dtype, torch.float32):
        return None
    try:
        q, k, v = _borrow(query), _borrow(key), _borrow(value)
        flags_or_biases = None if mask is None else _borrow(mask)
    except (RuntimeError, TypeError):
        return None

    shape, batch = q.shape, -3 if grouped else -2
    if not (
        2 <= q.ndim == k.ndim == v.ndim and shape[:batch] == k.shape[:batch] == v.shape[:batch]
    ):
        return None
    if flags_or_biases is not None and not 2 <= flags_or_biases.ndim <= q.ndim:
        return None
    if tokens_first:
        result = np.empty((*shape[:-3], shape[-2], shape[-3], v.shape[-1]), q.dtype)
        out = result.swapaxes(-2, -3)
    else:
        out = result = np.empty((*shape[:-1], v.shape[-1]), q.dtype)
    try:
        attend(q, k, v, flags_or_biases, out, settings)
    except ValueError:
        return None
    tensor = torch.from_numpy(result)
    return tensor.view(dtype) if dtype is torch.bfloat16 else tensor


def _transformers_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **more: Any,  # noqa: ANN401
) -> tuple[Tensor, None]:
    """An attention function of `transformers`: `[batch, tokens, heads, dim]`, and no weights."""
    for name in _REFUSED:
        if more.get(name) is not None:
            raise ValueError(f"Headspan cannot apply this model's `{name}`: use `eager` attention")
    bias, softcap = more.get("position_bias"), more.get("softcap")
    if dropout == 0.0 and not more.get("output_attentions") and not _is_watched():
        # `transformers` leaves a causal mask out where the diagonal alone does its work.
        is_decoder = getattr(module, "is_causal", True) if is_causal is None else is_causal
        causal = is_decoder and attention_mask is None and query.shape[2] > 1
        mask, settings = _with_bias(attention_mask, bias), _settings(causal, scaling, softcap)
        result = _attend(query, key, value, mask, settings, grouped=True, tokens_first=True)
        if result is not None:
            return result, None
    if softcap is not None:
        raise ValueError(
            "this call is PyTorch's to compute, and its attention has no `softcap`: run on the CPU "
            "under `torch.no_grad()`, or use `eager` attention"
        )
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    more |= {"dropout": dropout, "scaling": scaling, "is_causal": is_causal}
    answer: tuple[Tensor, None] = sdpa_attention_forward(
        module, query, key, value, attention_mask, **more
    )
    return answer


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    if mask.dtype is torch.bool:
        return torch.where(mask, bias, torch.finfo(bias.dtype).min)
    return mask + bias


def _transformers_mask(*args: object, **kwargs: object) -> Tensor | None:
    """The masks of `sdpa`, but those of `eager` for a model that computes its attention itself.

    Such a model never calls Headspan, and would misread a boolean mask or a missing one.
    """
    from transformers.masking_utils import eager_mask, sdpa_mask

    model = type(kwargs.get("config")).__module__.replace(".configuration_", ".modeling_")
    calls_us = hasattr(sys.modules.get(model), "ALL_ATTENTION_FUNCTIONS")
    make: Callable[..., Tensor | None] = sdpa_mask if calls_us else eager_mask
    return make(*args, **kwargs)
