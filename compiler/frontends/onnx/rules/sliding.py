"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pullback import ops
from pullback.compiler.frontends.onnx.rules.agreement import resized, shaped
from pullback.compiler.frontends.onnx.rules.movement import pairs_of
from pullback.compiler.frontends.onnx.rules.reduction import norm
from pullback.compiler.frontends.onnx.rules.site import Site
from pullback.compiler.frontends.onnx.rules.table import choose, rule
from pullback.ir import Size, Tensor, iota, sizes, types
from pullback.ir import primitives as p
from pullback.ir.errors import UnsupportedError
from pullback.ops.pointwise import root
from pullback.ops.pooling import first_maximum, window_mean, with_overhang

_IS_SAME = {"NOTSET": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}


def slides_over(
    lengths: Sequence[Size],
    kernel_shape: Sequence[Size],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> tuple[p.Slide, ...]:
    """From the attributes that all of these operators share."""
    ones = [1] * len(lengths)
    paddings = pairs_of(pads) if pads and auto_pad == "NOTSET" else [(0, 0)] * len(lengths)
    axes = zip(map(int, kernel_shape), strides or ones, dilations or ones, paddings, strict=True)
    slides = tuple(p.Slide(*axis) for axis in axes)
    if not choose("auto_pad", auto_pad, _IS_SAME):
        return slides
    return tuple(
        _padded(s, (sizes.ceil_divide(n, s.stride) - 1) * s.stride + s.span - n, auto_pad)
        for s, n in zip(slides, lengths, strict=True)
    )


def _padded(slide: p.Slide, total: Size, auto_pad: str) -> p.Slide:
    total = sizes.maximum(total, 0)
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return replace(slide, padding=(before, total - before))


def filter_slides(x: Tensor, w: Tensor, geometry: dict[str, Any]) -> tuple[p.Slide, ...]:
    others = {name: value for name, value in geometry.items() if name != "kernel_shape"}
    return slides_over(x.shape[2:], w.shape[2:], **others)


def options_of(x: Tensor, slides: Sequence[p.Slide], fill: float = 0) -> tuple[Tensor, Any]:
    """x and the options of an operator in `ops`. Those take no named size as padding."""
    paddings = [slide.padding for slide in slides]
    if not all(isinstance(width, int) for pair in paddings for width in pair):
        x, paddings = ops.pad(x, paddings, fill), [(0, 0)] * len(slides)
    strides, dilations = zip(*((slide.stride, slide.dilation) for slide in slides), strict=True)
    return x, {"stride": strides, "padding": paddings, "dilation": dilations}


@rule("Conv")
def _conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int, **geometry: Any
) -> Tensor:
    x = resized(x, 1, w.shape[1] * group)
    x, options = options_of(x, filter_slides(x, w, geometry))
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
    **geometry: Any,
) -> Tensor:
    slides, counts = list(filter_slides(x, w, geometry)), x.shape[2:]
    extras = list(output_padding or [0] * len(counts))
    if output_shape or _IS_SAME[geometry["auto_pad"]]:
        for axis, (slide, count) in enumerate(zip(slides, counts, strict=True)):
            wanted = output_shape[axis - len(counts)] if output_shape else count * slide.stride
            surplus = int((count - 1) * slide.stride + slide.span + extras[axis] - wanted)
            slides[axis] = _padded(slide, surplus, geometry["auto_pad"])
            extras[axis] += max(-surplus, 0)
    x, options = options_of(resized(x, 1, w.shape[0]), slides)
    return ops.conv_transpose(x, w, bias, output_padding=extras, groups=group, **options)


@rule("Col2Im", known="image_shape block_shape")
def _col2im(x: Tensor, image_shape: list[Size], block_shape: list[int], **geometry: Any) -> Tensor:
    slides, taps = slides_over(image_shape, block_shape, **geometry), math.prod(block_shape)
    positions = list(map(p.Slide.positions, slides, image_shape))
    batch, channels = x.shape[0], x.shape[1] // taps
    columns = shaped(x, (batch, channels * taps, sizes.product(positions)))
    windows = columns.reshape(batch, channels, taps, columns.shape[2]).transpose(0, 1, 3, 2)
    spread = windows.reshape(batch, channels, positions, block_shape)
    return spread.apply(p.Unwindow(slides, tuple(image_shape)))


def _pooling_slides(x: Tensor, ceil_mode: int, geometry: dict[str, Any]) -> tuple[p.Slide, ...]:
    slides = slides_over(x.shape[2:], **geometry)
    overhangs = ceil_mode and not _IS_SAME[geometry["auto_pad"]]
    return tuple(map(with_overhang, slides)) if overhangs else slides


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
    winners = first_maximum(x, slides).select(numbers.apply(p.Window(slides)), 0)
    return [y, winners.sum(range(-len(slides), 0))]


@rule("MaxUnpool")
def _max_unpool(
    x: Tensor, index: Tensor, output_shape: Tensor | None = None, **geometry: Any
) -> Tensor:
    if output_shape is not None:
        # The specification's example and onnxruntime read the indices in different shapes.
        raise UnsupportedError("with output_shape")
    lengths = [
        (count - 1) * slide.stride + slide.span - sizes.total(slide.padding)
        for slide, count in zip(slides_over(x.shape[2:], **geometry), x.shape[2:], strict=True)
    ]
    blank = ops.zeros(sizes.product([*x.shape[:2], *lengths]), x.dtype)
    at = ops.check_index(shaped(index, x.shape), blank.size, "MaxUnpool")
    return ops.scatter_set(blank, x, at).reshape(x.shape[:2], lengths)


@rule("AveragePool")
def _average_pool(
    x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Any
) -> Tensor:
    slides = slides_over(x.shape[2:], **geometry)
    if ceil_mode and count_include_pad and any(slide.dilation > 1 for slide in slides):
        # ONNX's tests count the overhang here, and onnxruntime does not.
        raise UnsupportedError("with dilations, ceil_mode and count_include_pad together")
    overhangs = slides != _pooling_slides(x, ceil_mode, geometry)
    return window_mean(x, slides, overhangs, bool(count_include_pad))


@rule("LpPool")
def _lp_pool(x: Tensor, *, p: int, ceil_mode: int = 0, **geometry: Any) -> Tensor:
    return root(_window_sum(abs(x) ** p, _pooling_slides(x, ceil_mode, geometry)), p)


@rule({"GlobalAveragePool": ops.mean, "GlobalMaxPool": ops.max})
def _global_pool(function: Callable[..., Tensor], x: Tensor) -> Tensor:
    return function(x, range(2, x.ndim), keepdims=True)


@rule("GlobalLpPool")
def _global_lp_pool(x: Tensor, *, p: int) -> Tensor:
    return norm(x, range(2, x.ndim), p)


@rule("LRN")
def _lrn(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    around = p.Slide(size, padding=((size - 1) // 2, size // 2))
    energy = ops.moveaxis(_window_sum(ops.moveaxis(x * x, 1, -1), (around,)), -1, 1)
    return x / (bias + alpha / size * energy) ** beta
