"""Between the strides of a caller's tensor, in elements, and the layouts of compiled code."""

from __future__ import annotations

from collections.abc import Sequence

from pullback.ir import Layout
from pullback.ir.stage import row_major


def channels_last(rank: int) -> Layout:
    return (0, *range(2, rank), 1) if rank > 2 else row_major(rank)


def dense_strides(shape: Sequence[int], layout: Layout) -> tuple[int, ...]:
    """As in torch, an empty axis counts as one element, so that the strides keep their order."""
    strides = [1] * len(shape)
    step = 1
    for axis in reversed(layout):
        strides[axis] = step
        step = step * max(shape[axis], 1)
    return tuple(strides)


def is_dense(shape: Sequence[int], strides: Sequence[int], layout: Layout) -> bool:
    """An axis of one element is never stepped along, so its stride does not matter."""
    if 0 in shape:
        return True
    step = 1
    for axis in reversed(layout):
        if (size := shape[axis]) > 1:
            if strides[axis] != step:
                return False
            step *= size
    return True


def layout_of(shape: Sequence[int], strides: Sequence[int]) -> Layout:
    """A layout in which the tensor is dense if there is one, else the cheapest to copy it to."""
    rank = len(shape)
    # Axes of one element fit several layouts. The usual ones are the likeliest to be compiled.
    for layout in (row_major(rank), channels_last(rank)):
        if is_dense(shape, strides, layout):
            return layout
    if any(stride == 0 and size > 1 for size, stride in zip(shape, strides, strict=True)):
        return row_major(rank)
    return tuple(sorted(range(rank), key=lambda axis: -abs(strides[axis])))


def may_repeat(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two positions of the tensor may be one element in memory."""
    reach = 0
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride <= reach:
            return 0 not in shape
        reach += stride * (size - 1)
    return False
