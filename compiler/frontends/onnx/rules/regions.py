"""RoiAlign."""

from __future__ import annotations

from pullback import ops
from pullback.compiler.frontends.onnx.rules.agreement import shaped
from pullback.compiler.frontends.onnx.rules.table import choose, rule
from pullback.ir import Tensor

_IS_ALIGNED = {"half_pixel": True, "output_half_pixel": False}


@rule("RoiAlign", settings="boxes")
def _roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",  # as it was before opset 16
) -> Tensor:
    aligned = choose("coordinate_transformation_mode", coordinate_transformation_mode, _IS_ALIGNED)
    images, size = shaped(images, boxes.shape[:1]), (output_height, output_width)
    return ops.roi_align(x, boxes, images, size, spatial_scale, sampling_ratio, aligned, mode)
