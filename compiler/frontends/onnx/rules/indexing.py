"""Reading and writing at positions that are data. Every index is checked, and may be negative."""

from __future__ import annotations

from pullback import ops
from pullback.compiler.frontends.onnx.rules.agreement import resized, shaped
from pullback.compiler.frontends.onnx.rules.table import only, rule
from pullback.compiler.passes.simplify import splat_value
from pullback.ir import Size, Tensor, iota, sizes, types
from pullback.ir.errors import OutOfRangeError, UnsupportedError
from pullback.ir.primitives.movement import put
from pullback.ir.types import INT64
from pullback.ops.indexing import gather_across, gather_along, wrapped
from pullback.ops.reduction import reverse_order


@rule("Gather")
def _gather(x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    axis = types.normalize_axis(axis, x.ndim)
    before, (length, *after) = x.shape[:axis], x.shape[axis:]
    if isinstance(length, int) and index.size == 1 and (at := splat_value(index.node)) is not None:
        return x[(*[slice(None)] * axis, int(at))].reshape(before, index.shape, after)
    return gather_across(x, wrapped(index, length, "Gather"), axis)


@rule("GatherElements")
def _gather_elements(x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    # On the other axes, the index may be shorter than the table.
    axis = types.normalize_axis(axis, x.ndim)
    x = x[tuple(slice(None if a == axis else size) for a, size in enumerate(index.shape))]
    x = shaped(x, put(index.shape, axis, x.shape[axis]))
    return gather_along(x, wrapped(index, x.shape[axis], "GatherElements"), axis)


@rule("GatherND")
def _gather_nd(x: Tensor, index: Tensor, *, batch_dims: int = 0) -> Tensor:
    x = shaped(x, index.shape[:batch_dims] + x.shape[batch_dims:])
    return ops.gather(*_merged(x, index, batch_dims, "GatherND"), batch_dims)


def _merged(x: Tensor, index: Tensor, batch: int, user: str) -> tuple[Tensor, Tensor]:
    """x with the axes that `index` addresses merged into one, and the positions on that axis."""
    end = batch + int(index.shape[-1])
    flat = ops.zeros(index.shape[:-1], INT64)
    for column, length in enumerate(x.shape[batch:end]):
        flat = flat * length + wrapped(index[..., column], length, user)
    return x.reshape(x.shape[:batch], sizes.product(x.shape[batch:end]), x.shape[end:]), flat


@rule("ScatterND")
def _scatter_nd(x: Tensor, index: Tensor, values: Tensor, *, reduction: str = "none") -> Tensor:
    table, flat = _merged(x, index, 0, "ScatterND")
    values = shaped(values, flat.shape + table.shape[1:])
    return _scatter(table, values, flat, 0, reduction).reshape(x.shape)


@rule("ScatterElements Scatter")
def _scatter_elements(
    x: Tensor, index: Tensor, values: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    axis = types.normalize_axis(axis, x.ndim)
    at = wrapped(shaped(index, values.shape), x.shape[axis], "ScatterElements")
    # Where the index is shorter than the table, it is continued with one that writes nothing.
    widths = [(0, 0 if a == axis else x.shape[a] - size) for a, size in enumerate(at.shape)]
    rows, values, at = (
        ops.moveaxis(y, axis, -1) for y in (x, ops.pad(values, widths), ops.pad(at, widths, -1))
    )
    return ops.moveaxis(_scatter(rows, values, at, x.ndim - 1, reduction), -1, axis)


def _scatter(table: Tensor, values: Tensor, index: Tensor, batch: int, reduction: str) -> Tensor:
    rows = table.shape[batch]
    match reduction:
        case "none":
            return ops.scatter_set(table, values, index, batch)
        case "add":
            return table + ops.scatter_add(values, index, rows, batch)
        case "max":
            return ops.maximum(table, ops.scatter_max(values, index, rows, batch))
        case "min":
            opposites = reverse_order(table), reverse_order(values)
            return reverse_order(_scatter(*opposites, index, batch, "max"))
    raise UnsupportedError(f"with the reduction {reduction}")


@rule("OneHot", known="depth", settings="values")
def _one_hot(index: Tensor, depth: Size | list[Size], values: Tensor, *, axis: int) -> Tensor:
    count = only(depth)
    count = int(count) if isinstance(count, float) else count
    at = index.astype(INT64)
    is_hot = ops.where(at < 0, at + count, at)[..., None] == iota(count)
    return ops.moveaxis(ops.where(is_hot, values[1], values[0]), -1, axis)


@rule("TopK", known="k")
def _top_k(x: Tensor, k: object, *, axis: int, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    rows = ops.moveaxis(x, axis, -1)
    order = resized(ops.argsort(rows, -1, bool(largest))[..., : only(k)], -1, only(k))
    return [ops.moveaxis(y, -1, axis) for y in (ops.gather(rows, order, x.ndim - 1), order)]


@rule("ReverseSequence")
def _reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    order = (batch_axis, time_axis, *range(2, x.ndim))
    return reversed_within(x.transpose(order), lengths).transpose(order)


def reversed_within(x: Tensor, lengths: Tensor) -> Tensor:
    """`[batch, time, …]`, with the first `lengths[b]` steps of each row in reverse order."""
    steps, ends = iota(x.shape[1]), resized(lengths, 0, x.shape[0]).astype(INT64)[:, None]
    message = f"expected a sequence length in [0, {x.shape[1]}]"
    ends = ops.check(ends, (ends >= 0) & (ends <= x.shape[1]), message, OutOfRangeError)
    return ops.gather(x, ops.where(steps < ends, ends - 1 - steps, steps), 1)
