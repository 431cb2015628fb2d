"""The NumPy interface: checks its arguments, and puts them in the form that the kernel takes."""

import operator
import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from headspan._arrays import Array, Settings, attend, broadcast

MOST_THREADS = 1024

_FLOATS = frozenset(map(np.dtype, [np.float16, np.float32, np.float64]))


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike | None = None,
    causal: bool = False,
    window: int | tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    *,
    top_left: bool = False,
    key_lengths: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    out: Array | None = None,
    threads: int | None = None,
) -> Array:
    """Computes `softmax(scale * q @ k.T + mask) @ v`, with the interpreter's lock released.

    A key is visible only if every option allows it. A query that sees no key gives zeros.

    Args:
        q: `[..., heads, queries, dk]`, or `[queries, dk]`. The leading axes of `q`, `k` and `v`
            broadcast. Each is float16, float32, float64 or the bfloat16 of `ml_dtypes`. It is read
            in place if its last axis is contiguous, and it has the widest type of the three.
        k: `[..., kv_heads, keys, dk]`. Consecutive query heads share a KV head.
        v: `[..., kv_heads, keys, dv]`.
        mask: Broadcasts to `[..., heads, queries, keys]`, and is read in place. Boolean, where
            `True` is visible; or floating-point, added to the scores, where `-inf` hides.
        causal: Hides the keys after each query's position. The *last* query is at the last key.
        window: `n` shows each query its own position and the `n - 1` before it. `(before, after)`
            shows it so many keys on either side, where `None` is all.
        scale: `1 / sqrt(dk)` by default.
        softcap: Scores become `softcap * tanh(score / softcap)`, before the mask is added.
        top_left: Puts the *first* query at the first key instead, as PyTorch's `is_causal` does.
        key_lengths: For each sequence, the number of keys before its padding.
        alibi_slopes: For each head, what a score loses for each position between query and key.
        out: Receives the result. It has the inputs' type, or float32.
        threads: From 1 to 1024; one for each core by default. It changes no bit of the result.

    Returns:
        `[..., heads, queries, dv]`, in the inputs' type. Sums are in float32, or float64.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: Shapes do not go together, or an option is out of range.
    """
    q, k, v = _operand("q", q), _operand("k", k), _operand("v", v)
    if not q.dtype == k.dtype == v.dtype:
        widest = np.float64 if 8 in (q.itemsize, k.itemsize, v.itemsize) else np.float32
        q, k, v = (array.astype(widest, copy=False) for array in (q, k, v))
    if not (q.ndim == k.ndim == v.ndim and q.shape[:-3] == k.shape[:-3] == v.shape[:-3]):
        q, k, v = _with_one_batch(q, k, v)
    shape = (*q.shape[:-1], v.shape[-1])

    before, after = (None, None) if window is None else _sides(window)
    settings = Settings(
        before,
        0 if causal else after,
        bool(top_left),
        None if key_lengths is None else _key_lengths(key_lengths, shape[:-3]),
        None if alibi_slopes is None else _slopes(alibi_slopes),
        None if scale is None else _number("scale", scale),
        None if softcap is None else _number("softcap", softcap),
        None if threads is None else _count("threads", threads, 1, MOST_THREADS),
    )
    mask = None if mask is None else _mask(mask, len(shape))
    if out is None:
        result = np.empty(shape, q.dtype)
    else:
        _check_out(out, shape, q.dtype)
        overlaps = any(
            array is not None and np.may_share_memory(out, array) for array in (q, k, v, mask)
        )
        result = np.empty(shape, out.dtype) if overlaps or not out.flags.aligned else out

    if q.dtype in _FLOATS:
        attend(q, k, v, mask, result, settings)
    else:
        attend(_bits(q), _bits(k), _bits(v), mask, _bits(result), settings)
    if out is None or result is out:
        return result
    out[...] = result
    return out


def _bits(array: Array) -> Array:
    """bfloat16 as the kernel takes it, and any other type as it is."""
    return array.view(np.uint16) if array.dtype.name == "bfloat16" else array


def _floats(name: str, array: Array, allowed: str) -> Array:
    """The array, or if need be an aligned copy in this machine's byte order."""
    if array.dtype not in _FLOATS and array.dtype.name != "bfloat16":
        if array.dtype.kind != "f" or array.dtype.newbyteorder("=") not in _FLOATS:
            raise TypeError(f"{name} must be {allowed}, but is {array.dtype}")
        return array.astype(array.dtype.newbyteorder("="))
    return array if array.flags.aligned else array.copy()


def _operand(name: str, values: ArrayLike) -> Array:
    array = _floats(name, np.asarray(values), "float16, bfloat16, float32 or float64")
    if array.ndim < 2:
        raise ValueError(f"{name} has shape {array.shape}, but needs [..., tokens, dim]")
    return array if array.strides[-1] == array.itemsize else array.copy()


def _mask(values: ArrayLike, axes: int) -> Array:
    mask = np.asarray(values)
    if mask.ndim > axes:
        raise ValueError(f"mask has shape {mask.shape}, but the scores have only {axes} axes")
    if mask.dtype.kind == "b":
        return mask
    # The 0 and 1 of an integer mask could be meant either way.
    return _bits(_floats("mask", mask, "boolean (see `astype(bool)`) or floating-point"))


def _with_one_batch(q: Array, k: Array, v: Array) -> tuple[Array, ...]:
    """Views with the same number of axes, and the same batch axes."""
    try:
        batch = np.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    except ValueError:
        shapes = f"q {q.shape}, k {k.shape} and v {v.shape}"
        raise ValueError(f"the batch axes of {shapes} do not broadcast") from None
    return tuple(np.broadcast_to(x, (*batch, *(1, *x.shape)[-3:])) for x in (q, k, v))


def _count(name: str, value: int, least: int, most: int = sys.maxsize) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but is {value!r}") from None
    if not least <= count <= most:
        raise ValueError(f"{name} must lie between {least} and {most}, but is {count}")
    return count


def _number(name: str, value: float) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, but is {value!r}")
    return float(value)


def _sides(window: int | tuple[int | None, int | None]) -> tuple[int | None, int | None]:
    if not isinstance(window, tuple | list):
        return _count("window", window, 1) - 1, 0
    if len(window) != 2:
        raise ValueError(f"window must be a number or (before, after), but is {window}")
    before, after = (
        None if side is None else _count("a side of window", side, 0) for side in window
    )
    return before, after


def _key_lengths(values: ArrayLike, batch: tuple[int, ...]) -> list[int]:
    lengths = broadcast("key_lengths", np.asarray(values), batch or (1,))
    return [_count("each of key_lengths", length, 0) for length in lengths.ravel().tolist()]


def _slopes(values: ArrayLike) -> list[float]:
    slopes = np.atleast_1d(values)
    if slopes.ndim != 1:
        raise ValueError(f"alibi_slopes has shape {slopes.shape}, but needs [heads]")
    return [_number("each of alibi_slopes", slope) for slope in slopes.tolist()]


def _check_out(out: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if not isinstance(out, np.ndarray) or out.dtype not in (dtype, np.float32):
        found = getattr(out, "dtype", type(out).__name__)
        raise TypeError(
            f"out must be an array of the inputs' {dtype} or of float32, but is {found}"
        )
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has {shape}")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
