"""The plain form of windows that are no convolution and no pooling.

window(x)     ->   Gather(flatten(pad(x)), the cell under each tap)
unwindow(w)   ->   crop(Col2Im(w)), or a scatter to those same cells
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from pullback import ops
from pullback.compiler.export.indexed import scatter
from pullback.compiler.export.named_sizes import vector
from pullback.compiler.export.standard import standard
from pullback.ir import Node, Shape, Size, Tensor, iota, sizes
from pullback.ir import primitives as p
from pullback.ir.types import FLOAT32


def lower_window(node: Node, opset: int) -> Node:
    match node.op:
        case p.Window(()) | p.Unwindow(()):
            return node.inputs[0]
        case p.Window() as window:
            return _window(Tensor(node.inputs[0]), window, node.shape).node
        case p.Unwindow(slides, lengths):
            padded = _padded_lengths(slides, lengths)
            sums = _overlap_add(Tensor(node.inputs[0]), slides, padded, opset)
            return crop(sums, [slide.padding[0] for slide in slides], lengths).node
    return node


def crop(x: Tensor, starts: Sequence[Size], lengths: Sequence[Size]) -> Tensor:
    """A box of the last axes. What lies outside x is zero."""
    lead = x.ndim - len(starts)
    return x.apply(p.Slice((*[0] * lead, *starts), (1,) * x.ndim, (*x.shape[:lead], *lengths)))


def steps_of(slides: Sequence[p.Slide]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The strides and the dilations."""
    return tuple(slide.stride for slide in slides), tuple(slide.dilation for slide in slides)


def with_pads_attribute(
    x: Tensor,
    paddings: Sequence[tuple[Size, Size]],
    fill: float,
    implied_fill: float,
    limits: Sequence[float] | None = None,
) -> tuple[Tensor, tuple[int, ...]]:
    """An operator's input and its `pads`. Padding that the attribute cannot state is applied here.

    The attribute pads with `implied_fill`, by constant widths from 0 to below each axis's limit.
    """
    stated = []
    for padding, limit in zip(paddings, limits or [math.inf] * len(paddings), strict=True):
        widths = [width for width in padding if isinstance(width, int) and 0 <= width < limit]
        stated.append(widths if len(widths) == 2 and fill == implied_fill else [0, 0])
    rest = [(a - c, b - d) for (a, b), (c, d) in zip(paddings, stated, strict=True)]
    befores, afters = zip(*stated, strict=True)
    return ops.pad(x, rest, fill), befores + afters


def cells_under_taps(x: Tensor, window: p.Window) -> tuple[Tensor, Tensor]:
    """x padded, and `[*positions, *taps]`: the cell under each tap, counted row-major."""
    slides, lead = window.slides, x.ndim - len(window.slides)
    padded = _padded_lengths(slides, x.shape[lead:])
    starts = (*[0] * lead, *(slide.padding[0] for slide in slides))
    cells = _cells(slides, padded, x.apply(window).shape[lead:])
    return x.apply(p.Pad(starts, (1,) * x.ndim, x.shape[:lead] + padded, window.fill)), cells


def _window(x: Tensor, window: p.Window, shape: Shape) -> Tensor:
    (x, cells), lead = cells_under_taps(x, window), x.ndim - len(window.slides)
    flat = x.reshape(x.shape[:lead], sizes.product(x.shape[lead:]))
    return standard("Gather", flat, cells, shape=shape, axis=lead)


def _overlap_add(windows: Tensor, slides: Sequence[p.Slide], padded: Shape, opset: int) -> Tensor:
    rank = len(slides)
    lead, own = windows.shape[: -2 * rank], windows.shape[-2 * rank :]
    images, positions, taps = map(sizes.product, (lead, own[:rank], own[rank:]))
    # Col2Im needs no index per element, but onnxruntime's is float32 only, and wrong in 3-D.
    if opset >= 18 and windows.dtype == FLOAT32 and rank == 2 and sizes.at_most(1, positions):
        strides, dilations = steps_of(slides)
        sums = standard(
            "Col2Im",
            windows.reshape(images, positions, taps).transpose(0, 2, 1),
            vector(padded),
            vector(own[rank:]),
            shape=(images, 1, *padded),
            strides=strides,
            dilations=dilations,
        )
    else:
        cells = _cells(slides, padded, own).reshape(1, positions * taps)
        sums = scatter(windows.reshape(images, positions * taps), cells, sizes.product(padded), 1)
    return sums.reshape(lead, padded)


def _padded_lengths(slides: Sequence[p.Slide], lengths: Shape) -> Shape:
    pairs = zip(slides, lengths, strict=True)
    return tuple(sizes.maximum(length + sizes.total(slide.padding), 0) for slide, length in pairs)


def _cells(slides: Sequence[p.Slide], padded: Shape, shape: Shape) -> Tensor:
    def along(axis: int) -> Tensor:
        return iota(shape[axis]).reshape(shape[axis], [1] * (len(shape) - axis - 1))

    first, *rest = (
        along(axis) * slide.stride + along(axis + len(slides)) * slide.dilation
        for axis, slide in enumerate(slides)
    )
    for length, offset in zip(padded[1:], rest, strict=True):
        first = first * length + offset
    return first
