"""Drop-in replacements for torch's layers, computed by pullback's kernels."""

from pullback.nn import functional
from pullback.nn.convolution import Conv2d

__all__ = ["Conv2d", "functional"]
