"""Drop-in replacements for `torch.nn.functional`."""

from pullback.nn.convolution import conv2d
from pullback.nn.convolution_backward import conv2d_backward

__all__ = ["conv2d", "conv2d_backward"]
