"""Reductions over a window's taps as pooling.

    max(window(x))           ->   MaxPool(x)
    sum(window(x)) / taps    ->   AveragePool(x)
    max_pool's gradient      ->   a scatter to MaxPool's indices

A sum that is not divided keeps its plain form: multiplying an average back would round.
"""

from __future__ import annotations

import math
from typing import Any

from pullback.compiler.export.indexed import scatter
from pullback.compiler.export.standard import standard
from pullback.compiler.export.windows import steps_of, with_pads_attribute
from pullback.compiler.passes.simplify import simplify, splat_value
from pullback.ir import Graph, Node, Tensor, TensorType, placeholder, sizes, types
from pullback.ir import primitives as p
from pullback.ir.graph import ancestry
from pullback.ir.types import FLOAT32, INT64
from pullback.ops.pooling import to_first_maximum


def recognise_pooling(node: Node, opset: int) -> Node:
    if isinstance(node.op, p.Max) and node.type.is_float and (window := _window_under(node)):
        return _max_pool(Tensor(node.inputs[0].inputs[0]), window).reshape(node.shape).node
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
            images, geometry = _images(Tensor(total.inputs[0].inputs[0]), window, implied_fill=0)
            average = standard("AveragePool", images, count_include_pad=1, **geometry)
            return average.reshape(node.shape).node
    return node


def recognise_pooling_gradient(node: Node) -> Node:
    if not node.type.is_float:
        return node
    match node.op, node.inputs:
        case p.Unwindow(slides), [
            Node(op=p.Elementwise("select"), inputs=[wins, spread, zero])
        ] if isinstance(spread.op, p.Broadcast) and splat_value(zero) == 0 and len(slides) <= 3:
            grad = Tensor(spread.inputs[0])
            pooled = spread.shape[: -len(slides)]
            is_per_window = grad.shape[len(pooled) :] == (1,) * len(slides)
            if is_per_window and (x := _pooled_by(wins, slides, node.type)) is not None:
                grads = grad.reshape(grad.shape[: len(pooled)]).broadcast_to(pooled)
                return _to_maxima(grads, x, slides) or node
    return node


def _pooled_by(wins: Node, slides: tuple[p.Slide, ...], type: TensorType) -> Tensor | None:
    """The tensor whose first maximum in each window `wins` marks, if that is what it does."""
    window = p.Window(slides, types.lowest(type.dtype))
    x = placeholder("x", type.shape, type.dtype)
    grad = placeholder("grad", wins.shape[: -len(slides)], type.dtype)
    (routed,) = to_first_maximum(grad, x, slides).node.inputs
    marks = simplify(Graph((x.node,), routed.inputs[:1]))
    for node in ancestry([wins]):
        if (
            node.op == window
            and node.inputs[0].type == type
            and marks.apply(node.inputs) == (wins,)
        ):
            return Tensor(*node.inputs)
    return None


def _to_maxima(grads: Tensor, x: Tensor, slides: tuple[p.Slide, ...]) -> Node | None:
    # Every window must meet the image, or its index would be of no cell.
    if not all(
        slide.dilation == 1 and isinstance(width, int) and 0 <= width < slide.size
        for slide in slides
        for width in slide.padding
    ):
        return None
    # MaxPool may skip a NaN, which should win.
    contenders = x.map("isnan").select(math.inf, x)
    images, geometry = _images(contenders, p.Window(slides, -math.inf), implied_fill=-math.inf)
    cells = standard("MaxPool", images, dtype=INT64, output=1, **geometry)
    flat = scatter(grads.reshape(grads.size), cells.reshape(grads.size), x.size)
    return flat.reshape(x.shape).node


def _window_under(reduction: Node) -> p.Window | None:
    """The window whose taps, and nothing else, are reduced."""
    assert isinstance(reduction.op, p.Reduction)
    (windows,) = reduction.inputs
    if not isinstance(windows.op, p.Window) or not 1 <= (rank := len(windows.op.slides)) <= 3:
        return None
    pooled = (*windows.shape[:-rank], *[1] * rank)
    return windows.op if reduction.shape == pooled else None


def _max_pool(x: Tensor, window: p.Window) -> Tensor:
    """MaxPool may skip a NaN, and answer −∞ with the lowest finite number.

    So a second one pools each cell's kind: 0 for −∞, 1 for any other number, 2 for NaN.
    """
    images, geometry = _images(x, window, implied_fill=-math.inf)
    kinds = (images > -math.inf).astype(FLOAT32) + 2 * images.map("isnan").astype(FLOAT32)
    peak, kind = (standard("MaxPool", y, **geometry) for y in (images, kinds))
    return (kind == 1).select(peak, (kind == 2).select(math.nan, -math.inf))


def _images(x: Tensor, window: p.Window, implied_fill: float) -> tuple[Tensor, dict[str, Any]]:
    """The pooled tensor as `[N, C, *lengths]`, and the result's shape and the attributes."""
    slides = window.slides
    lead, lengths = x.shape[: -len(slides)], x.shape[-len(slides) :]
    # Only N may be empty.
    if len(lead) != 2 or not isinstance(lead[1], int):
        x = x.reshape(sizes.product(lead), 1, lengths)
    taps, (strides, dilations) = tuple(slide.size for slide in slides), steps_of(slides)
    paddings = [slide.padding for slide in slides]
    x, pads = with_pads_attribute(x, paddings, window.fill, implied_fill, limits=taps)
    shape = (*x.shape[:2], *map(p.Slide.positions, slides, lengths))
    geometry = {"shape": shape, "kernel_shape": taps, "strides": strides, "pads": pads}
    # AveragePool has had dilations only since opset 19.
    return x, geometry if set(dilations) == {1} else geometry | {"dilations": dilations}
