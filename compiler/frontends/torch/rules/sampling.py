"""Sampling between pixels, torchvision's deformable convolution included."""

from __future__ import annotations

from typing import Any

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import RULES, rule
from pullback.ir import Size, Tensor, TensorType
from pullback.ops.sampling import MODES, PADDING_MODES


@rule("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sample(
    out: TensorType, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> Tensor:
    return ops.grid_sample(x, grid, MODES[mode], PADDING_MODES[padding], align_corners)


@rule("affine_grid_generator")
def _affine_grid(out: TensorType, theta: Tensor, size: list[Size], align_corners: bool) -> Tensor:
    return ops.affine_grid(theta, size, align_corners)


def _deform_conv2d(out: TensorType, *arguments: Any) -> Tensor:
    x, weight, offset, mask, bias, *geometry, _groups, _offset_groups, has_mask = arguments
    stride, padding, dilation = geometry[:2], geometry[2:4], geometry[4:]
    mask = mask if has_mask else None
    return ops.deform_conv2d(x, offset, weight, bias, stride, padding, dilation, mask)


RULES["torchvision::deform_conv2d"] = _deform_conv2d
