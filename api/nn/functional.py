"""The layers as functions of torch tensors."""

from pullback.nn.convolution import conv2d
from pullback.nn.convolution_backward import conv2d_backward
from pullback.nn.sampling import affine_grid, deform_conv2d, grid_sample

__all__ = ["affine_grid", "conv2d", "conv2d_backward", "deform_conv2d", "grid_sample"]
