"""Reading and writing at positions that are data, and checking such positions."""

from __future__ import annotations

from pullback.ir import Operand, Size, Tensor, as_tensor, iota, sizes, types
from pullback.ir import primitives as p
from pullback.ir.errors import ArgumentError, OutOfRangeError, PullbackError, ShapeError
from pullback.ops.movement import moveaxis


def gather(table: Operand, index: Operand, batch: int = 0, *, has_runs: bool = False) -> Tensor:
    """`table[b, index[b, p], r]`, with `batch` leading axes b. An index out of range reads zero.

    `has_runs` hints that equal indices stand together, which speeds up products with the rows.
    """
    return as_tensor(table).apply(p.Gather(batch, has_runs), as_tensor(index))


def scatter_add(values: Operand, index: Operand, rows: Size, batch: int = 0) -> Tensor:
    """The adjoint of `gather`, into a table of `rows` zeros. An index out of range adds nothing."""
    return as_tensor(values).apply(p.ScatterAdd(batch, rows), as_tensor(index))


def scatter_max(values: Operand, index: Operand, rows: Size, batch: int = 0) -> Tensor:
    """As `scatter_add`, but the greatest value stays. An empty row has the dtype's lowest value."""
    return as_tensor(values).apply(p.ScatterMax(batch, rows), as_tensor(index))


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
    x, index = as_tensor(x), as_tensor(index)
    at = types.normalize_axis(axis, x.ndim)
    picked = gather(moveaxis(x, at, 0), check_index(index, x.shape[at], "take"))
    axes = list(range(picked.ndim))
    picks, rest = axes[: index.ndim], axes[index.ndim :]
    return picked.transpose(rest[:at], picks, rest[at:])


def take_along_axis(x: Operand, index: Operand, axis: int) -> Tensor:
    """Pick along `axis`, with other indices for each row. An index outside [0, size) raises."""
    rows = moveaxis(x, axis, -1)
    checked = check_index(index, rows.shape[-1], "take_along_axis")
    return moveaxis(gather(rows, moveaxis(checked, axis, -1), rows.ndim - 1), -1, axis)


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
