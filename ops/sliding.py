"""Sliding windows, and the geometry arguments that convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import TypeAlias

from pullback.ir import Operand, Shape, Tensor, as_tensor, sizes
from pullback.ir import primitives as p
from pullback.ir.errors import ArgumentError, ShapeError
from pullback.ops.halves import in_float32

__all__ = ["unwindow", "window"]

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int] | Sequence[tuple[int, int]]


def window(
    x: Operand,
    size: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    fill: float = 0,
) -> Tensor:
    """Slide over the last `len(size)` axes: `[…, H, W]` to `[…, rows, columns, *size]`."""
    return as_tensor(x).apply(p.Window(slides_of("window", size, stride, padding, dilation), fill))


@in_float32
def unwindow(
    windows: Operand,
    lengths: Shape,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
) -> Tensor:
    """The adjoint of `window`: add overlapping windows onto axes of the given lengths."""
    windows = as_tensor(windows)
    size = [int(taps) for taps in windows.shape[-len(lengths) :]]
    slides = slides_of("unwindow", size, stride, padding, dilation)
    return windows.apply(p.Unwindow(slides, tuple(lengths)))


def per_axis(user: str, option: str, value: object, count: int, least: int = 1) -> tuple[int, ...]:
    """An option with one integer per axis, from one for all or one for each."""
    items = list(value) if isinstance(value, Sequence) else [value]
    numbers = [int(item) for item in items if isinstance(item, Integral)]
    if len(numbers) != len(items) or len(items) not in (1, count) or min(numbers) < least:
        raise ArgumentError(
            f"{user}: expected {option} to be one or {count} integers of at least {least}, "
            f"got {value!r}"
        )
    return tuple(numbers * (count // len(numbers)))


def slides_of(
    user: str, size: Sequence[int], stride: PerAxis, padding: Padding, dilation: PerAxis
) -> tuple[p.Slide, ...]:
    """`padding` is "valid", "same", a width, a width per axis, or (before, after) per axis."""
    count = len(size)
    size = per_axis(user, "the kernel size", size, count)
    strides = per_axis(user, "stride", stride, count)
    dilations = per_axis(user, "dilation", dilation, count)
    if padding == "same":
        if set(strides) != {1}:
            raise ArgumentError(f"{user}: padding='same' needs a stride of 1, got {stride!r}")
        # The odd cell goes after.
        totals = [(taps - 1) * step for taps, step in zip(size, dilations, strict=True)]
        pairs = [(total // 2, total - total // 2) for total in totals]
    elif isinstance(padding, str) and padding != "valid":
        raise ArgumentError(f"{user}: expected padding 'same', 'valid' or widths, got {padding!r}")
    elif (
        isinstance(padding, Sequence) and [isinstance(w, tuple) for w in padding] == [True] * count
    ):
        pairs = [(w[0], w[1]) for w in (per_axis(user, "padding", w, 2, 0) for w in padding)]
    else:
        widths = per_axis(user, "padding", 0 if padding == "valid" else padding, count, least=0)
        pairs = [(width, width) for width in widths]
    return tuple(map(p.Slide, size, strides, dilations, pairs))


def require_room(user: str, x: Tensor, slides: Sequence[p.Slide]) -> None:
    """Refuse an input on which no window fits."""
    lengths = x.shape[x.ndim - len(slides) :]
    if 0 in map(p.Slide.positions, slides, lengths):
        padded = [n + sizes.total(s.padding) for s, n in zip(slides, lengths, strict=True)]
        raise ShapeError(
            f"{user}: expected a padded input of at least the kernel's span "
            f"{[slide.span for slide in slides]}, got {padded} from {x.type}"
        )
