"""Constants, shapes, and the operators that rearrange elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback import ops
from pullback.compiler.frontends.onnx.reading import dtype_of
from pullback.compiler.frontends.onnx.rules.agreement import aligned, resized, shaped, simplest
from pullback.compiler.frontends.onnx.rules.site import Site
from pullback.compiler.frontends.onnx.rules.table import rule
from pullback.compiler.passes.simplify import splat_value
from pullback.ir import Array, Operand, Size, Tensor, as_tensor, full, iota, sizes, types
from pullback.ir import primitives as p
from pullback.ir.errors import ArgumentError, UnsupportedError
from pullback.ir.primitives.movement import put
from pullback.ir.types import FLOAT32, INT64
from pullback.ops.movement import diagonal_numbers, tile

# No axis is this long, so a bound beyond it means "to the end", whatever a named size turns out.
_ENDLESS = 2**31 - 1


@rule("Constant")
def _constant(**attributes: Any) -> Tensor:
    ((name, value),) = attributes.items()
    if name not in ("value", "value_int", "value_ints", "value_float", "value_floats"):
        raise UnsupportedError(f"with the attribute {name}")
    return as_tensor(value, None if name == "value" else INT64 if "int" in name else FLOAT32)


@rule("ConstantOfShape", known="shape")
def _constant_of_shape(shape: list[Size], *, value: Array | None = None) -> Tensor:
    return full(shape, 0.0 if value is None else value.reshape(()))


@rule("Range")
def _range(
    start: Tensor, limit: Tensor, step: Tensor, *, stash_type: int = 1, site: Site
) -> Tensor:
    start, limit, step = (x.reshape(()) for x in (start, limit, step))
    first, last, stride = (site.known(x, "length") for x in (start, limit, step))
    if isinstance(last - first, float) or isinstance(stride, float):
        count: Size = math.ceil((last - first) / stride)
    else:
        count = -((first - last) // stride)
    return ops.arange(sizes.maximum(count, 0), start.dtype) * step + start


@rule("EyeLike")
def _eye_like(x: Tensor, *, k: int, dtype: int | None = None) -> Tensor:
    return (diagonal_numbers(x.shape) == k).astype(x.dtype if dtype is None else dtype_of(dtype))


@rule("Trilu")
def _trilu(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    offsets = diagonal_numbers(x.shape) - (0 if k is None else k.reshape(()))
    return ops.where(offsets >= 0 if upper else offsets <= 0, x, ops.zeros((), x.dtype))


@rule("Shape")
def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    listed = [as_tensor(size) for size in x.shape[start:end]]
    return ops.stack(listed) if listed else ops.zeros(0, INT64)


@rule("Size")
def _size(x: Tensor) -> Tensor:
    return as_tensor(x.size)


@rule("Reshape", known="shape")
def _reshape(x: Tensor, shape: list[Size], *, allowzero: int = 0) -> Tensor:
    new = [x.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(shape)]
    if -1 in new:
        new[new.index(-1)] = sizes.floor_divide(x.size, sizes.product(n for n in new if n != -1))
    if not isinstance(x.size - sizes.product(new), int):
        x = resized(x.reshape(x.size), 0, sizes.product(new))
    return x.reshape(new)


@rule("Flatten")
def _flatten(x: Tensor, *, axis: int) -> Tensor:
    return x.reshape(sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:]))


@rule("Squeeze", known="axes")
def _squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    if not axes:
        # Without axes, the rank would depend on whether a named size is 1.
        axes = [axis for axis, size in enumerate(x.shape) if int(size) == 1]
    dropped = types.normalize_axes(axes, x.ndim)
    x = shaped(x, [1 if axis in dropped else size for axis, size in enumerate(x.shape)])
    return x.reshape(size for axis, size in enumerate(x.shape) if axis not in dropped)


@rule("Unsqueeze", known="axes")
def _unsqueeze(x: Tensor, axes: list[int] | int) -> Tensor:
    for axis in sorted(types.normalize_axes(axes, x.ndim + np.size(axes))):
        x = ops.expand_dims(x, axis)
    return x


@rule("Transpose")
def _transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return ops.transpose(x, perm)


@rule("Expand", known="shape")
def _expand(x: Tensor, shape: list[Size]) -> Tensor:
    x, like = aligned(x, ops.zeros(shape))
    return x.broadcast_to(types.broadcast_shapes(x.shape, like.shape))


@rule("Tile", since=6, known="repeats")
def _tile(x: Tensor, repeats: list[Size]) -> Tensor:
    return tile(x, [count for count, _ in zip(repeats, x.shape, strict=True)])


@rule("Concat")
def _concat(*pieces: Tensor, axis: int = 1) -> Tensor:
    axis = types.normalize_axis(axis, pieces[0].ndim)
    common = tuple(map(simplest, zip(*(x.shape for x in pieces), strict=True)))
    return ops.concat([shaped(x, put(common, axis, x.shape[axis])) for x in pieces], axis)


@rule("Split", known="split")
def _split(
    x: Tensor, split: list[Size] | None = None, *, axis: int, num_outputs: int = 0, site: Site
) -> list[Tensor]:
    axis, count = types.normalize_axis(axis, x.ndim), len(site.node.output)
    if not split:
        part = sizes.ceil_divide(x.shape[axis], count)
        split = [*[part] * (count - 1), x.shape[axis] - part * (count - 1)]
    x = resized(x, axis, sizes.total(split))
    places = p.Concat(axis).places([put(x.shape, axis, size) for size in split])
    return [x.apply(place) for place in places]


@rule("Slice", known="starts ends axes steps")
def _slice(
    x: Tensor,
    starts: list[Size],
    ends: list[Size],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    listed = types.normalize_axes(axes or range(len(starts)), x.ndim)
    firsts: tuple[Size, ...] = (0,) * x.ndim
    strides, shape = [1] * x.ndim, x.shape
    for axis, start, end, step in zip(listed, starts, ends, steps or [1] * len(ends), strict=True):
        length = x.shape[axis]
        first, stop = _position(start, length), _position(end, length)
        if step < 0:
            # Unlike Python, ONNX starts at element 0 when the start lies before it.
            first, stop = length - 1 - sizes.maximum(first, 0), length - 1 - stop
            x = ops.flip(x, axis)
        first, stop = sizes.maximum(first, 0), sizes.minimum(stop, length)
        count = sizes.maximum(sizes.ceil_divide(stop - first, abs(step)), 0)
        firsts, strides[axis], shape = put(firsts, axis, first), abs(step), put(shape, axis, count)
    return x if shape == x.shape else x.apply(p.Slice(firsts, tuple(strides), shape))


def _position(bound: Size, length: Size) -> Size:
    if isinstance(bound, int) and abs(bound) >= _ENDLESS:
        return length if bound > 0 else -1
    return sizes.from_start(bound, length)


@rule("Pad", since=2, known="pads axes", settings="value")
def _pad(
    x: Tensor,
    pads: list[Size],
    value: Operand | None = None,
    axes: list[int] | None = None,
    *,
    mode: str,
) -> Tensor:
    listed = types.normalize_axes(axes, x.ndim)
    given = dict(zip(listed, pairs_of(pads), strict=True))
    widths = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    if mode != "constant":
        for axis, (before, after) in enumerate(widths):
            x = x if before == after == 0 else _continued(x, axis, before, after, mode)
        return x
    value = as_tensor(0 if value is None else value, x.dtype)
    if (fill := splat_value(value.node)) is not None:
        return ops.pad(x, widths, fill or 0)
    return ops.where(ops.pad(full(x.shape, True), widths), ops.pad(x, widths), value.reshape(()))


def pairs_of(pads: Sequence[Size]) -> list[tuple[Size, Size]]:
    """ONNX lists every axis's width before, and then every axis's width after."""
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def _continued(x: Tensor, axis: int, before: Size, after: Size, mode: str) -> Tensor:
    # What negative widths crop takes no part.
    crops = sizes.minimum(before, 0), sizes.minimum(after, 0)
    rows = ops.moveaxis(ops.pad(ops.moveaxis(x, axis, -1), [crops]), -1, 0)
    length = rows.shape[0]
    at = iota(x.shape[axis] + before + after) - sizes.maximum(before, 0)
    match mode:
        case "edge":
            at = ops.clip(at, 0, length - 1)
        case "wrap":
            at %= length
        case "reflect":
            at = length - 1 - abs(at % sizes.maximum(2 * length - 2, 1) - (length - 1))
        case _:
            raise ArgumentError(f"expected the mode constant, edge, reflect or wrap, got {mode}")
    return ops.moveaxis(ops.gather(rows, at), 0, axis)


@rule("DepthToSpace")
def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), block = x.shape, (blocksize, blocksize)
    depth = channels // blocksize**2
    if mode == "DCR":
        x = x.reshape(batch, block, depth, height, width).transpose(0, 3, 1, 2, 4, 5)
    x = x.reshape(batch, depth, block, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, depth, height * blocksize, width * blocksize)


@rule("SpaceToDepth")
def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    x = shaped(x, (batch, channels, rows * blocksize, columns * blocksize))
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, channels * blocksize**2, rows, columns)
