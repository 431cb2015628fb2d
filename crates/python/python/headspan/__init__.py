"""Fast exact attention on the CPU, for inference: there are no gradients.

`attention` takes NumPy arrays. `headspan.torch` plugs it into PyTorch and `transformers`.
"""

from headspan._attention import attention
from headspan._native import __version__

__all__ = ["__version__", "attention"]
