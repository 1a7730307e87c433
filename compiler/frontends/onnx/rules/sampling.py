"""The samplers: GridSample, AffineGrid and DeformConv."""

from __future__ import annotations

from typing import Any

from pullback import ops
from pullback.compiler.frontends.onnx.rules.agreement import resized, shaped
from pullback.compiler.frontends.onnx.rules.sliding import filter_slides, options_of
from pullback.compiler.frontends.onnx.rules.table import rule
from pullback.ir import Size, Tensor, sizes
from pullback.ir import primitives as p
from pullback.ir.errors import UnsupportedError


@rule("GridSample")
def _grid_sample(
    x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int
) -> Tensor:
    # Opset 20 dropped the "bi" from the names of the modes.
    mode = f"bi{mode}" if mode in ("linear", "cubic") else mode
    if not x.type.is_float or x.ndim not in ((4,) if mode == "bicubic" else (4, 5)):
        raise UnsupportedError(f"of {x.type} in the mode {mode}")
    grid = shaped(grid.astype(x.dtype), (x.shape[0], *grid.shape[1:-1], x.ndim - 2))
    return ops.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


@rule("AffineGrid", known="size")
def _affine_grid(theta: Tensor, size: list[Size], *, align_corners: int) -> Tensor:
    return ops.affine_grid(resized(theta, 0, size[0]), size, bool(align_corners))


@rule("DeformConv")
def _deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    **geometry: Any,
) -> Tensor:
    if x.ndim != 4:
        raise UnsupportedError(f"in {x.ndim - 2} dimensions")
    slides = filter_slides(x, w, geometry)
    planes = offset_group * sizes.product(w.shape[2:])
    places = list(map(p.Slide.positions, slides, x.shape[2:]))
    offset = shaped(offset, (x.shape[0], 2 * planes, *places))
    mask = None if mask is None else shaped(mask, (x.shape[0], planes, *places))
    x, options = options_of(resized(x, 1, w.shape[1] * group), slides)
    return ops.deform_conv2d(x, offset, w, bias, mask=mask, **options)
