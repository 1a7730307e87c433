"""Pooling over the last `len(size)` axes, with torch's semantics."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

from pullback.ir import Composite, Operand, Tensor, as_tensor, full, iota, sizes, types
from pullback.ir import primitives as p
from pullback.ir.errors import ArgumentError
from pullback.ops.halves import in_float32
from pullback.ops.movement import concat
from pullback.ops.pointwise import isnan, where
from pullback.ops.sliding import Padding, PerAxis, require_room, slides_of

__all__ = ["adaptive_avg_pool", "adaptive_max_pool", "avg_pool", "max_pool"]


@in_float32
def max_pool(
    x: Operand,
    size: Sequence[int],
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    *,
    positions: bool = False,
) -> Tensor:
    """The maximum of each window. `stride` defaults to `size`.

    With `positions`, where each maximum stands in the pooled axes, in row-major order.
    """
    x = as_tensor(x)
    asked = slides_of("max_pool", size, size if stride is None else stride, padding, dilation)
    slides, plane = _fitted("max_pool", x, asked, ceil_mode), x.shape[-len(size) :]
    if not positions:
        return _window_max(x, slides)
    numbers = iota(sizes.product(plane)).reshape(plane).apply(p.Window(slides))
    return where(first_maximum(x, slides), numbers, 0).sum(_taps(slides))


@Composite
def _window_max(x: Tensor, slides: tuple[p.Slide, ...]) -> Tensor:
    return x.apply(p.Window(slides, types.lowest(x.dtype))).max(_taps(slides))


@_window_max.backward
def to_first_maximum(grad: Tensor, x: Tensor, slides: tuple[p.Slide, ...]) -> Tensor:
    """Unlike `max`, which shares among ties, pooling gives all to a window's first maximum."""
    is_chosen = first_maximum(x, slides)
    routed = where(is_chosen, grad.reshape(grad.shape, [1] * len(slides)), 0)
    return routed.apply(p.Unwindow(slides, x.shape[-len(slides) :]))


def first_maximum(x: Tensor, slides: tuple[p.Slide, ...]) -> Tensor:
    """One true tap in each window."""
    size = [slide.size for slide in slides]
    windows = x.apply(p.Window(slides, types.lowest(x.dtype)))
    on_input = full(x.shape[-len(slides) :], True).apply(p.Window(slides))
    wins = ((windows == windows.max(_taps(slides), True)) | isnan(windows)) & on_input
    precedence = (math.prod(size) - iota(math.prod(size))).astype("int32").reshape(size)
    return precedence == where(wins, precedence, 0).max(_taps(slides), keepdims=True)


@in_float32
def avg_pool(
    x: Operand,
    size: Sequence[int],
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Tensor:
    """The mean of each window, or its sum over `divisor`. `stride` defaults to `size`."""
    asked = slides_of("avg_pool", size, size if stride is None else stride, padding, 1)
    return window_mean(as_tensor(x), asked, ceil_mode, count_include_pad, divisor)


def window_mean(
    x: Tensor,
    asked: tuple[p.Slide, ...],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None = None,
) -> Tensor:
    slides = _fitted("avg_pool", x, asked, ceil_mode)
    total = x.apply(p.Window(slides)).sum(_taps(slides))
    if divisor is not None:
        return total / divisor
    if not ceil_mode and (count_include_pad or all(s.padding == (0, 0) for s in slides)):
        return total / math.prod(slide.size for slide in slides)
    # Count by pooling ones. The overhang that ceil_mode adds never counts.
    counted = list(x.shape[-len(slides) :])
    if count_include_pad:
        counted = [n + sizes.total(s.padding) for n, s in zip(counted, asked, strict=True)]
        slides = tuple(
            dataclasses.replace(slide, padding=(0, slide.padding[1] - plain.padding[1]))
            for slide, plain in zip(slides, asked, strict=True)
        )
    return total / full(counted, 1, x.dtype).apply(p.Window(slides)).sum(_taps(slides))


@in_float32
def adaptive_avg_pool(x: Operand, size: Sequence[int]) -> Tensor:
    """Average the last axes down to `size` cells."""
    x = as_tensor(x)
    if set(size) == {1}:
        return x.mean(range(-len(size), 0), keepdims=True)
    return _adaptive(avg_pool, x, size)


@in_float32
def adaptive_max_pool(x: Operand, size: Sequence[int]) -> Tensor:
    """Reduce the last axes to `size` cells, each the maximum of those that it covers."""
    return _adaptive(max_pool, as_tensor(x), size)


def _adaptive(
    pool: Callable[[Tensor, Sequence[int]], Tensor], x: Tensor, size: Sequence[int]
) -> Tensor:
    """Cell i of n covers [⌊i·length / n⌋, ⌈(i + 1)·length / n⌉)."""
    if x.ndim < len(size) or min(size) < 1:
        raise ArgumentError(f"expected a positive size for the last axes of {x.type}, got {size}")
    axes = [(int(length), cells) for length, cells in zip(x.shape[-len(size) :], size, strict=True)]
    if all(length % cells == 0 for length, cells in axes):
        return pool(x, [length // cells for length, cells in axes])
    # Uneven cells go one axis at a time. The last axis first, so the first maximum still wins.
    for later, (length, cells) in enumerate(reversed(axes)):
        spans = [(i * length // cells, -(-(i + 1) * length // cells)) for i in range(cells)]
        pooled = [
            pool(x[(..., slice(start, stop), *[slice(None)] * later)], [stop - start, *[1] * later])
            for start, stop in spans
        ]
        x = concat(pooled, -1 - later)
    return x


def _taps(slides: Sequence[p.Slide]) -> range:
    return range(-len(slides), 0)


def _fitted(
    user: str, x: Tensor, slides: tuple[p.Slide, ...], ceil_mode: bool
) -> tuple[p.Slide, ...]:
    if x.ndim < len(slides):
        raise ArgumentError(f"{user}: expected at least {len(slides)} axes, got {x.type}")
    if ceil_mode:
        slides = tuple(map(with_overhang, slides))
    require_room(user, x, slides)
    return slides


def with_overhang(slide: p.Slide) -> p.Slide:
    """Admit a last, partial window, provided that it starts before the input's end."""
    before, after = slide.padding
    overhang = sizes.minimum(after + slide.stride - 1, slide.span - 1)
    return dataclasses.replace(slide, padding=(before, overhang))
