"""Reductions over a window's taps as pooling.

    max(window(x))           ->   MaxPool(x)
    sum(window(x)) / taps    ->   AveragePool(x)

A sum that is not divided keeps its plain form: multiplying an average back would round.
"""

from __future__ import annotations

import math

from pullback.compiler.onnx.lowering.windows import with_pads_attribute
from pullback.compiler.onnx.standard import Attribute, standard
from pullback.compiler.passes.simplify import splat_value
from pullback.ir import Node, Tensor, sizes
from pullback.ir import primitives as p
from pullback.ir.types import FLOAT32


def recognise_pooling(node: Node, opset: int) -> Node:
    if isinstance(node.op, p.Max) and node.type.is_float and (window := _window_under(node)):
        return _max_pool(node, window).reshape(node.shape).node
    if node.op == p.Elementwise("divide") and node.dtype == FLOAT32:
        total, divisor = node.inputs
        if isinstance(total.op, p.Reshape):
            (total,) = total.inputs
        if (
            isinstance(total.op, p.Sum)
            and (window := _window_under(total))
            and splat_value(divisor) == math.prod(slide.size for slide in window.slides)
            and (opset >= 19 or all(slide.dilation == 1 for slide in window.slides))
        ):
            images, geometry = _images(total, window, implied_fill=0)
            average = _pool("AveragePool", images, total, {**geometry, "count_include_pad": 1})
            return average.reshape(node.shape).node
    return node


def _window_under(reduction: Node) -> p.Window | None:
    """The window whose taps, and nothing else, are reduced."""
    assert isinstance(reduction.op, p.Reduction)
    (windows,) = reduction.inputs
    if not isinstance(windows.op, p.Window) or not 1 <= (rank := len(windows.op.slides)) <= 3:
        return None
    pooled = (*windows.shape[:-rank], *[1] * rank)
    return windows.op if reduction.shape == pooled else None


def _max_pool(reduction: Node, window: p.Window) -> Tensor:
    """MaxPool may skip a NaN, and answer −∞ with the lowest finite number.

    So a second one pools each cell's kind: 0 for −∞, 1 for any other number, 2 for NaN.
    """
    x, geometry = _images(reduction, window, implied_fill=-math.inf)
    kinds = x.map("isnan").select(2, (x > -math.inf).astype(FLOAT32))
    peak, kind = (_pool("MaxPool", images, reduction, geometry) for images in (x, kinds))
    return (kind == 1).select(peak, (kind == 2).select(math.nan, -math.inf))


def _images(
    reduction: Node, window: p.Window, implied_fill: float
) -> tuple[Tensor, dict[str, Attribute]]:
    """The pooled tensor as `[N, C, *lengths]`, and the operator's attributes."""
    x = Tensor(reduction.inputs[0].inputs[0])
    slides = window.slides
    lead = x.shape[: -len(slides)]
    # Only N may be empty.
    if len(lead) != 2 or not isinstance(lead[1], int):
        x = x.reshape(sizes.product(lead), 1, x.shape[len(lead) :])
    taps = tuple(slide.size for slide in slides)
    paddings = [slide.padding for slide in slides]
    x, pads = with_pads_attribute(x, paddings, window.fill, implied_fill, limits=taps)
    return x, {
        "kernel_shape": taps,
        "strides": tuple(slide.stride for slide in slides),
        "dilations": tuple(slide.dilation for slide in slides),
        "pads": pads,
    }


def _pool(op_type: str, images: Tensor, reduction: Node, geometry: dict[str, Attribute]) -> Tensor:
    rank = images.ndim - 2
    shape = images.shape[:2] + reduction.shape[-2 * rank : -rank]
    return standard(op_type, images, shape=shape, dtype=images.dtype, **geometry)
