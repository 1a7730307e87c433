"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pullback import ops
from pullback.compiler.frontends.onnx.rules.agreement import resized, shaped
from pullback.compiler.frontends.onnx.rules.movement import pairs_of
from pullback.compiler.frontends.onnx.rules.reduction import norm, root
from pullback.compiler.frontends.onnx.rules.site import Site
from pullback.compiler.frontends.onnx.rules.table import rule
from pullback.ir import Shape, Size, Tensor, full, iota, sizes, types
from pullback.ir import primitives as p
from pullback.ir.errors import ArgumentError, UnsupportedError


@dataclass(frozen=True)
class Geometry:
    """The attributes that all of these operators share."""

    kernel_shape: Sequence[int]
    strides: Sequence[int] | None = None
    dilations: Sequence[int] | None = None
    pads: Sequence[int] | None = None
    auto_pad: str = "NOTSET"

    def __post_init__(self) -> None:
        if self.auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
            raise ArgumentError(
                f"expected auto_pad NOTSET, VALID, SAME_UPPER or SAME_LOWER, got {self.auto_pad}"
            )

    @property
    def stated(self) -> tuple[p.Slide, ...]:
        rank = len(self.kernel_shape)
        pads = pairs_of((self.auto_pad == "NOTSET" and self.pads) or [0] * 2 * rank)
        steps = (self.strides or [1] * rank), (self.dilations or [1] * rank)
        return tuple(p.Slide(*axis) for axis in zip(self.kernel_shape, *steps, pads, strict=True))

    def slides(self, lengths: Shape) -> tuple[p.Slide, ...]:
        if not self.auto_pad.startswith("SAME"):
            return self.stated
        totals = (
            (sizes.ceil_divide(length, slide.stride) - 1) * slide.stride + slide.span - length
            for slide, length in zip(self.stated, lengths, strict=True)
        )
        return tuple(
            replace(slide, padding=self.halves(sizes.maximum(total, 0)))
            for slide, total in zip(self.stated, totals, strict=True)
        )

    def halves(self, total: Size) -> tuple[Size, Size]:
        before = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
        return before, total - before


def options_of(x: Tensor, slides: Sequence[p.Slide], fill: float = 0) -> tuple[Tensor, Any]:
    """x and the options of an operator in `ops`. Those take no named size as padding."""
    paddings = [slide.padding for slide in slides]
    if not all(isinstance(width, int) for pair in paddings for width in pair):
        x, paddings = ops.pad(x, paddings, fill), [(0, 0)] * len(slides)
    strides, dilations = zip(*((slide.stride, slide.dilation) for slide in slides), strict=True)
    return x, {"stride": strides, "padding": paddings, "dilation": dilations}


def kernel_of(weight: Tensor, geometry: dict[str, Any]) -> Geometry:
    others = {name: value for name, value in geometry.items() if name != "kernel_shape"}
    return Geometry(list(map(int, weight.shape[2:])), **others)


@rule("Conv")
def _conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int, **geometry: Any
) -> Tensor:
    x = resized(x, 1, w.shape[1] * group)
    x, options = options_of(x, kernel_of(w, geometry).slides(x.shape[2:]))
    return ops.conv(x, w, bias, groups=group, **options)


@rule("ConvTranspose")
def _conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    **attributes: Any,
) -> Tensor:
    geometry, counts = kernel_of(w, attributes), x.shape[2:]
    slides, extras = list(geometry.stated), list(output_padding or [0] * len(counts))
    if output_shape or geometry.auto_pad.startswith("SAME"):
        for axis, (slide, count) in enumerate(zip(geometry.stated, counts, strict=True)):
            wanted = output_shape[axis - len(counts)] if output_shape else count * slide.stride
            surplus = int((count - 1) * slide.stride + slide.span + extras[axis] - wanted)
            slides[axis] = replace(slide, padding=geometry.halves(max(surplus, 0)))
            extras[axis] += max(-surplus, 0)
    x, options = options_of(resized(x, 1, w.shape[0]), slides)
    return ops.conv_transpose(x, w, bias, output_padding=extras, groups=group, **options)


@rule("Col2Im", known="image_shape block_shape")
def _col2im(x: Tensor, image_shape: list[Size], block_shape: list[int], **geometry: Any) -> Tensor:
    slides, taps = Geometry(block_shape, **geometry).stated, math.prod(block_shape)
    positions = list(map(p.Slide.positions, slides, image_shape))
    batch, channels = x.shape[0], x.shape[1] // taps
    columns = shaped(x, (batch, channels * taps, sizes.product(positions)))
    windows = columns.reshape(batch, channels, taps, columns.shape[2]).transpose(0, 1, 3, 2)
    spread = windows.reshape(batch, channels, positions, block_shape)
    return spread.apply(p.Unwindow(slides, tuple(image_shape)))


def _pooling_slides(x: Tensor, ceil_mode: int, geometry: dict[str, Any]) -> tuple[p.Slide, ...]:
    """With `ceil_mode` a last, partial window counts, if it starts before the input's end."""
    slides = Geometry(**geometry).slides(x.shape[2:])
    if not ceil_mode or geometry["auto_pad"].startswith("SAME"):
        return slides
    return tuple(
        replace(s, padding=(s.padding[0], sizes.minimum(s.padding[1] + s.stride - 1, s.span - 1)))
        for s in slides
    )


def _window_sum(x: Tensor, slides: tuple[p.Slide, ...]) -> Tensor:
    return x.apply(p.Window(slides)).sum(range(-len(slides), 0))


@rule("MaxPool")
def _max_pool(
    x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, site: Site, **geometry: Any
) -> list[Tensor]:
    slides = _pooling_slides(x, ceil_mode, geometry)
    padded, options = options_of(x, slides, types.lowest(x.dtype))
    y = ops.max_pool(padded, geometry["kernel_shape"], **options)
    if len(site.node.output) == 1:
        return [y]
    order = [0, 1, *range(2, x.ndim)[:: -1 if storage_order else 1]]
    numbers = iota(x.size).reshape(x.shape[axis] for axis in order).transpose(order)
    values, cells = (
        image.apply(p.Window(slides, fill)).reshape(y.shape, math.prod(geometry["kernel_shape"]))
        for image, fill in ((x, 0), (numbers, -1))
    )
    wins = ((values == y[..., None]) | ops.isnan(values)) & (cells >= 0)
    return [y, ops.gather(cells, ops.argmax(wins, -1), y.ndim)]


@rule("MaxUnpool")
def _max_unpool(
    x: Tensor, index: Tensor, output_shape: Tensor | None = None, **geometry: Any
) -> Tensor:
    if output_shape is not None:
        # The specification's example and onnxruntime read the indices in different shapes.
        raise UnsupportedError("with output_shape")
    lengths = [
        (count - 1) * slide.stride + slide.span - sizes.total(slide.padding)
        for slide, count in zip(Geometry(**geometry).stated, x.shape[2:], strict=True)
    ]
    blank = ops.zeros(sizes.product([*x.shape[:2], *lengths]), x.dtype)
    at = ops.check_index(shaped(index, x.shape), blank.size, "MaxUnpool")
    return ops.scatter_set(blank, x, at).reshape(x.shape[:2], lengths)


@rule("AveragePool")
def _average_pool(
    x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Any
) -> Tensor:
    slides, lengths = _pooling_slides(x, ceil_mode, geometry), x.shape[2:]
    if ceil_mode and count_include_pad and any(slide.dilation > 1 for slide in slides):
        # ONNX's tests count the overhang here, and onnxruntime does not.
        raise UnsupportedError("with dilations, ceil_mode and count_include_pad together")
    # Count by pooling ones. The overhang that ceil_mode adds never counts.
    counted = [
        slide.padding if count_include_pad else (0, 0)
        for slide in Geometry(**geometry).slides(lengths)
    ]
    rest = tuple(
        replace(slide, padding=(slide.padding[0] - before, slide.padding[1] - after))
        for slide, (before, after) in zip(slides, counted, strict=True)
    )
    if all(slide.padding == (0, 0) for slide in rest):
        return _window_sum(x, slides) / math.prod(slide.size for slide in slides)
    ones = full(
        (n + sizes.total(pair) for n, pair in zip(lengths, counted, strict=True)), 1, x.dtype
    )
    return _window_sum(x, slides) / _window_sum(ones, rest)


@rule("LpPool")
def _lp_pool(x: Tensor, *, p: int, ceil_mode: int = 0, **geometry: Any) -> Tensor:
    return root(_window_sum(abs(x) ** p, _pooling_slides(x, ceil_mode, geometry)), p)


@rule("GlobalAveragePool")
def _global_average_pool(x: Tensor) -> Tensor:
    return x.mean(range(2, x.ndim), keepdims=True)


@rule("GlobalMaxPool")
def _global_max_pool(x: Tensor) -> Tensor:
    return x.max(range(2, x.ndim), keepdims=True)


@rule("GlobalLpPool")
def _global_lp_pool(x: Tensor, *, p: int) -> Tensor:
    return norm(x, range(2, x.ndim), p)


@rule("LRN")
def _lrn(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    around = p.Slide(size, padding=((size - 1) // 2, size // 2))
    energy = ops.moveaxis(_window_sum(ops.moveaxis(x * x, 1, -1), (around,)), -1, 1)
    return x / (bias + alpha / size * energy) ** beta
