"""Sizes that a model needs to be equal, and that algebra cannot prove to be.

    x[sequence] + table[min(sequence, 512)]   ->   x + resize(table, sequence), checked at run time

A model may also count on a dynamic size being 1, and broadcast it. That fails the same check.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pullback import ops
from pullback.compiler.transforms import data_sizes
from pullback.ir import Size, Tensor, as_tensor
from pullback.ir.errors import ShapeError
from pullback.ir.primitives.movement import put


def simplest(sizes: Iterable[Size]) -> Size:
    return min(sizes, key=lambda size: (not isinstance(size, int), len(str(size))))


def resized(x: Tensor, axis: int, size: Size) -> Tensor:
    """x, whose `axis` is claimed to have that size."""
    axis %= x.ndim
    if (own := x.shape[axis]) == size:
        return x
    if isinstance(own - size, int):
        raise ShapeError(f"expected the size {size} on axis {axis}, got {x.type}")
    message = f"expected the size {own} to equal {size}"
    checked = ops.check(own, as_tensor(own) == size, message, ShapeError)
    same = data_sizes.resized(x, put(x.shape, axis, size))
    return (checked == size).select(same, ops.zeros((), x.dtype))


def shaped(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """x, which is claimed to have that shape."""
    if x.ndim != len(shape):
        raise ShapeError(f"expected the shape {list(shape)}, got {x.type}")
    for axis, size in enumerate(shape):
        x = resized(x, axis, size)
    return x


def aligned(*tensors: Tensor, skip: int = 0) -> list[Tensor]:
    """The tensors, ready to broadcast on all but their last `skip` axes."""
    result = list(tensors)
    for axis in range(-max(x.ndim for x in tensors), -skip):
        wide = [i for i, x in enumerate(tensors) if x.ndim >= -axis and x.shape[axis] != 1]
        for i in wide:
            result[i] = resized(result[i], axis, simplest(tensors[j].shape[axis] for j in wide))
    return result
