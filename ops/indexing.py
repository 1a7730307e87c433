"""Reading and writing at positions that are data, and checking such positions."""

from __future__ import annotations

from pullback.ir import Operand, Size, Tensor, as_tensor, iota, sizes, types
from pullback.ir import primitives as p
from pullback.ir.errors import ArgumentError, OutOfRangeError, PullbackError, ShapeError
from pullback.ops.halves import in_float32
from pullback.ops.movement import moveaxis, on_last_axis

__all__ = [
    "check",
    "check_index",
    "gather",
    "scatter_add",
    "scatter_max",
    "scatter_set",
    "take",
    "take_along_axis",
]


def gather(table: Operand, index: Operand, batch: int = 0, *, has_runs: bool = False) -> Tensor:
    """`table[b, index[b, p], r]`, with `batch` leading axes b. An index out of range reads zero.

    `has_runs` hints that equal indices stand together, which speeds up products with the rows.
    """
    return as_tensor(table).apply(p.Gather(batch, has_runs), as_tensor(index))


@in_float32
def scatter_add(values: Operand, index: Operand, rows: Size, batch: int = 0) -> Tensor:
    """The adjoint of `gather`, into a table of `rows` zeros. An index out of range adds nothing."""
    return as_tensor(values).apply(p.ScatterAdd(batch, types.as_size(rows)), as_tensor(index))


@in_float32
def scatter_max(values: Operand, index: Operand, rows: Size, batch: int = 0) -> Tensor:
    """As `scatter_add`, but the greatest value stays. An empty row has the dtype's lowest value."""
    return as_tensor(values).apply(p.ScatterMax(batch, types.as_size(rows)), as_tensor(index))


def scatter_set(table: Operand, values: Operand, index: Operand, batch: int = 0) -> Tensor:
    """`table` with `table[b, index[b, p], r] = values[b, p, r]`. Of equal indices the last wins.

    An index out of range writes nothing.
    """
    table, values, index = as_tensor(table), as_tensor(values), as_tensor(index)
    if values.type != (expected := gather(table, index, batch).type):
        raise ShapeError(f"scatter_set: expected values of type {expected}, got {values.type}")
    lead, count = index.shape[:batch], sizes.product(index.shape[batch:])
    rows, *rest = table.shape[batch:]
    writer = scatter_max(
        iota(count).broadcast_to((*lead, count)), index.reshape(lead, count), rows, batch
    )
    written = gather(values.reshape(lead, count, rest), writer, batch)
    return (writer >= 0).reshape(lead, rows, [1] * len(rest)).select(written, table)


def take(x: Operand, index: Operand, axis: int = 0) -> Tensor:
    """Replace `axis` by the axes of `index`. An index outside [0, size) raises when run."""
    x = as_tensor(x)
    length = x.shape[types.normalize_axis(axis, x.ndim)]
    return gather_across(x, check_index(index, length, "take"), axis)


def take_along_axis(x: Operand, index: Operand, axis: int) -> Tensor:
    """Pick along `axis`, with other indices for each row. An index outside [0, size) raises."""
    length = moveaxis(x, axis, -1).shape[-1]
    return gather_along(x, check_index(index, length, "take_along_axis"), axis)


def gather_across(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """`take`, unchecked."""
    at, count = types.normalize_axis(axis, x.ndim), index.ndim
    picked = gather(moveaxis(x, at, 0), index)
    return picked.transpose(range(count, count + at), range(count), range(count + at, picked.ndim))


def gather_along(x: Operand, index: Tensor, axis: int) -> Tensor:
    """`take_along_axis`, unchecked."""
    return on_last_axis(lambda y: gather(y, moveaxis(index, axis, -1), y.ndim - 1), x, axis)


def check(
    x: Operand, ok: Operand, message: str, error: type[PullbackError] = ArgumentError
) -> Tensor:
    """x itself. Unless all is ok, a run that uses it raises `error` and changes nothing."""
    x = as_tensor(x)
    return x.apply(p.Check(message, error), as_tensor(ok).broadcast_to(x.shape))


def check_index(index: Operand, size: Size, user: str) -> Tensor:
    """`index`, checked to lie in [0, size). `user` names who asks, for the error."""
    index = as_tensor(index)
    wide = index.astype("int64")
    message = f"{user}: expected an index in [0, {size})"
    return check(index, (wide >= 0) & (wide < size), message, OutOfRangeError)


def wrapped(index: Tensor, length: Size, user: str) -> Tensor:
    """Checked, and with negative indices counted from the end."""
    index = index.astype("int64")
    message = f"{user}: expected an index in [{-length}, {length})"
    index = check(index, (index >= -length) & (index < length), message, OutOfRangeError)
    return (index < 0).select(index + length, index)
