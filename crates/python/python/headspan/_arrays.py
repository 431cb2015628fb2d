"""From arrays with any number of axes to calls of the native kernel, which takes up to four.

Here and in the kernel, `uint16` carries the bits of bfloat16, which NumPy lacks.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headspan import _native

Array: TypeAlias = NDArray[Any]


class Settings(NamedTuple):
    """All of a call but its arrays."""

    # The keys that a query sees on either side of its own position; None is all.
    before: int | None = None
    after: int | None = None
    top_left: bool = False
    key_lengths: list[int] | None = None
    alibi_slopes: list[float] | None = None
    scale: float | None = None
    softcap: float | None = None
    # None is one for each core.
    threads: int | None = None


def attend(
    q: Array, k: Array, v: Array, mask: Array | None, out: Array, settings: Settings
) -> None:
    """Fills `out`. The operands have its batch axes, and `key_lengths` has them flattened."""
    if out.ndim <= 4:
        _native.attend(q, k, v, mask, out, settings)
        return
    # Merging the batch axes might copy, so all but the last are looped over.
    outer, batch, lengths = out.shape[:-4], out.shape[-4], settings.key_lengths
    if mask is not None:
        mask = broadcast("mask", mask, (*out.shape[:-1], k.shape[-2]))
    for count, index in enumerate(np.ndindex(outer)):
        if lengths is not None:
            settings = settings._replace(key_lengths=lengths[count * batch : (count + 1) * batch])
        part = None if mask is None else mask[index]
        _native.attend(q[index], k[index], v[index], part, out[index], settings)


def broadcast(name: str, array: Array, shape: tuple[int, ...]) -> Array:
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        message = f"{name} has shape {array.shape}, which does not broadcast to {shape}"
        raise ValueError(message) from None
