"""Creating tensors and rearranging their elements. Kernels fold all of this into indexing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from numpy.typing import DTypeLike

from pullback.ir import Operand, Size, Tensor, as_tensor, full, iota, sizes, types
from pullback.ir import primitives as p
from pullback.ir.errors import ShapeError
from pullback.ir.tensor import Axes, promote

__all__ = [
    "arange",
    "as_tensor",
    "broadcast_to",
    "concat",
    "expand_dims",
    "flip",
    "full",
    "moveaxis",
    "ones",
    "ones_like",
    "pad",
    "reshape",
    "stack",
    "transpose",
    "zeros",
    "zeros_like",
]


def zeros(shape: Size | Iterable[Size], dtype: DTypeLike = "float32") -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0, dtype)


def ones(shape: Size | Iterable[Size], dtype: DTypeLike = "float32") -> Tensor:
    """A tensor of ones."""
    return full(shape, 1, dtype)


def zeros_like(x: Tensor) -> Tensor:
    """Zeros of x's shape and dtype."""
    return zeros(x.shape, x.dtype)


def ones_like(x: Tensor) -> Tensor:
    """Ones of x's shape and dtype."""
    return ones(x.shape, x.dtype)


def arange(count: Size, dtype: DTypeLike = "int64") -> Tensor:
    """0, 1, …, count − 1."""
    return iota(types.as_size(count)).astype(dtype)


def reshape(x: Operand, shape: Size | Iterable[Size]) -> Tensor:
    """The same elements, in row-major order, under another shape. One size may be -1."""
    return as_tensor(x).reshape(shape)


def transpose(x: Operand, axes: Sequence[int] | None = None) -> Tensor:
    """Axis i of the result is axis `axes[i]` of x. By default the axes are reversed."""
    return as_tensor(x).T if axes is None else as_tensor(x).transpose(axes)


def moveaxis(x: Operand, source: int, destination: int) -> Tensor:
    """Move one axis, and keep the order of the others."""
    x = as_tensor(x)
    order = list(range(x.ndim))
    moved = order.pop(types.normalize_axis(source, x.ndim))
    order.insert(types.normalize_axis(destination, x.ndim), moved)
    return x.transpose(order)


def expand_dims(x: Operand, axis: int) -> Tensor:
    """Insert an axis of size 1."""
    x = as_tensor(x)
    at = types.normalize_axis(axis, x.ndim + 1)
    return x.reshape(x.shape[:at], 1, x.shape[at:])


def broadcast_to(x: Operand, shape: Iterable[Size]) -> Tensor:
    """Add leading axes and repeat those of size 1, until x has that shape."""
    return as_tensor(x).broadcast_to(shape)


def flip(x: Operand, axis: Axes = None) -> Tensor:
    """Reverse the order along one axis, several, or all."""
    x = as_tensor(x)
    return x.apply(p.Flip(tuple(sorted(types.normalize_axes(axis, x.ndim)))))


def concat(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join tensors along one of their axes."""
    if len(tensors) == 0:
        raise ShapeError("concat: expected at least one tensor, got none")
    first, *rest = promote(*tensors)
    return first.apply(p.Concat(types.normalize_axis(axis, first.ndim)), *rest)


def stack(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    return concat([expand_dims(x, axis) for x in tensors], axis)


def pad(x: Operand, widths: Sequence[tuple[Size, Size]], fill: float = 0) -> Tensor:
    """Add (before, after) cells to each of the last `len(widths)` axes. Negative widths crop."""
    x = as_tensor(x)
    if len(widths) > x.ndim:
        raise ShapeError(f"pad: expected at most {x.ndim} pairs for {x.type}, got {len(widths)}")
    pairs = [*[(0, 0)] * (x.ndim - len(widths)), *map(types.as_shape, widths)]
    shape = tuple(
        size + before + after for size, (before, after) in zip(x.shape, pairs, strict=True)
    )
    return x.apply(p.Pad(tuple(before for before, _ in pairs), (1,) * x.ndim, shape, fill))


def with_length(x: Tensor, axis: int, length: Size) -> Tensor:
    """Cut, or continued by zeros."""
    if x.shape[axis] == length:
        return x
    return pad(x, [(0, length - x.shape[axis]), *[(0, 0)] * (x.ndim - axis - 1)])


def on_last_axis(function: Callable[[Tensor], Tensor], x: Operand, axis: int) -> Tensor:
    """Apply along `axis` a function that works along the last one."""
    return moveaxis(function(moveaxis(x, axis, -1)), -1, axis)


def tile(x: Tensor, times: Sequence[Size]) -> Tensor:
    """So many copies along each axis. x gets leading axes if it has too few."""
    pairs = list(zip(times, (1,) * (len(times) - x.ndim) + x.shape, strict=True))
    spaced = x.reshape(*((1, size) for _, size in pairs))
    return spaced.broadcast_to(sum(pairs, ())).reshape(map(sizes.product, pairs))


def repeat_each(x: Tensor, axis: int, times: Size) -> Tensor:
    """Each slice across `axis`, so many times in a row."""
    *before, length = x.shape[: (at := types.normalize_axis(axis, x.ndim) + 1)]
    copies = expand_dims(x, at).broadcast_to((*before, length, times, *x.shape[at:]))
    return copies.reshape(before, length * times, x.shape[at:])


def diagonal_numbers(shape: Sequence[Size]) -> Tensor:
    """For the last two axes: 0 on the main diagonal, and positive above it."""
    return iota(shape[-1]) - iota(shape[-2])[:, None]


def in_blocks(x: Tensor, size: int) -> Tensor:
    """The last axis as `[blocks, size]`, with zeros at the end of the last block."""
    *lead, length = x.shape
    count = sizes.ceil_divide(length, size)
    return pad(x, [(0, count * size - length)]).reshape(lead, count, size)
