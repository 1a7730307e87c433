"""Resizing, and sampling between pixels, torchvision's deformable convolution included."""

from __future__ import annotations

from typing import Any

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import direct, rule
from pullback.ir import Tensor, TensorType
from pullback.ir.errors import UnsupportedError
from pullback.ops.sampling import MODES, PADDING_MODES


@rule("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sample(
    out: TensorType, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> Tensor:
    return ops.grid_sample(x, grid, MODES[mode], PADDING_MODES[padding], align_corners)


direct("affine_grid_generator", ops.affine_grid)


@rule("torchvision::deform_conv2d")
def _deform_conv2d(out: TensorType, *arguments: Any) -> Tensor:
    x, weight, offset, mask, bias, *geometry, _groups, _offset_groups, has_mask = arguments
    stride, padding, dilation = geometry[:2], geometry[2:4], geometry[4:]
    mask = mask if has_mask else None
    return ops.deform_conv2d(x, offset, weight, bias, stride, padding, dilation, mask)


@rule("torchvision::roi_align")
def _roi_align(out: TensorType, x: Tensor, rois: Tensor, *options: Any) -> Tensor:
    scale, height, width, ratio, aligned = options
    boxes = ops.stop_gradient(rois[:, 1:])  # torchvision gives them none.
    return ops.roi_align(x, boxes, rois[:, 0], (height, width), scale, ratio, aligned)


def _resizing(names: str, mode: str, antialias: bool = False) -> None:
    """Each has a form with a list of scales, and one with a scale for each axis."""

    @rule(" ".join(f"{name} {name}.vec" for name in names.split()))
    def _(out: TensorType, x: Tensor, size: object, *options: Any) -> Tensor:
        if not x.type.is_float and not mode.startswith("nearest"):
            raise UnsupportedError(f"on {x.dtype}")
        align_corners, *scales = (False, *options) if mode.startswith("nearest") else options
        is_listed = len(scales) == 1 and not isinstance(scales[0], float)
        listed: Any = scales[0] if is_listed else scales
        return ops.interpolate(x, out.shape[2:], mode, align_corners, listed, antialias)


_resizing("upsample_nearest1d upsample_nearest2d upsample_nearest3d", "nearest")
_resizing(" ".join(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)), "nearest-exact")
_resizing("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", "linear")
_resizing("upsample_bicubic2d", "cubic")
_resizing("_upsample_bilinear2d_aa", "linear", antialias=True)
_resizing("_upsample_bicubic2d_aa", "cubic", antialias=True)
