"""Gathers, scatters and checks.

In the IR an index out of range touches nothing. In ONNX a negative one wraps around and a large
one is an error, so such indices are redirected first. That same error is how a check stops a run.
"""

from __future__ import annotations

from collections.abc import Callable

from pullback import ops
from pullback.compiler.export.standard import Standard, standard
from pullback.ir import Node, Size, Tensor, full, iota, sizes, types
from pullback.ir import primitives as p
from pullback.ir.primitives.movement import put
from pullback.ir.types import INT32, INT64


def lower_indexed(node: Node) -> Node:
    match node.op, [Tensor(source) for source in node.inputs]:
        case p.Gather(batch), [table, index]:
            return _gather(table, index, batch).node
        case p.Scatter(batch, rows), [values, index]:
            combine = add_at if isinstance(node.op, p.ScatterAdd) else _max_at
            return _scatter(combine, values, index, batch, rows).reshape(node.shape).node
        case p.Check(message), [x, ok]:
            return _check(x, ok, message).node
    return node


def add_at(values: Tensor, index: Tensor, length: Size, axis: int) -> Tensor:
    """Add `values` into `length` zeros along `axis`. `index` broadcasts, and is in range.

    Never ScatterND: in onnxruntime its threads race on duplicate indices.
    """
    zeros = full(put(values.shape, axis, length), 0, values.dtype)
    places = index.broadcast_to(values.shape)
    return standard("ScatterElements", zeros, places, values, axis=axis, reduction="add")


def _max_at(values: Tensor, index: Tensor, length: Size, axis: int) -> Tensor:
    floor = full(put(values.shape, axis, length), types.lowest(values.dtype), values.dtype)
    places = index.broadcast_to(values.shape)
    peaks = standard("ScatterElements", floor, places, values, axis=axis, reduction="max")
    if not values.type.is_float:
        return peaks
    # The maximum may skip a NaN, and a sum never does.
    witness = add_at(abs(values), index, length, axis)
    return ops.isnan(witness).select(witness, peaks)


def _gather(table: Tensor, index: Tensor, batch: int) -> Tensor:
    rest = table.shape[batch + 1 :]
    valid, row = _flat_rows(index, batch, table.shape[batch])
    flat = table.reshape(sizes.product(table.shape[: batch + 1]), rest)
    if not sizes.at_most(1, flat.shape[0]):
        # Even a table that turns out empty needs a row 0 to redirect to.
        flat = ops.pad(flat, [(0, 1), *[(0, 0)] * len(rest)])
    values = standard("Gather", flat, valid.select(row, 0), shape=index.shape + rest)
    return valid.reshape(index.shape, [1] * len(rest)).select(values, full((), 0, table.dtype))


def _scatter(
    combine: Callable[..., Tensor], values: Tensor, index: Tensor, batch: int, rows: Size
) -> Tensor:
    """The table, with its batch axes merged into the rows. Strays land on a spare last row."""
    rest = values.shape[index.ndim :]
    spare = sizes.product(index.shape[:batch]) * rows
    valid, row = _flat_rows(index, batch, rows)
    places = valid.select(row, spare).reshape(index.size, [1] * len(rest))
    return combine(values.reshape(index.size, rest), places, spare + 1, axis=0)[:spare]


def _flat_rows(index: Tensor, batch: int, rows: Size) -> tuple[Tensor, Tensor]:
    """Which indices are in range, and their rows once the batch axes are merged into the rows."""
    # An unsigned index too large for int64 turns negative, and so stays out of range.
    row = index.astype(INT64)
    valid = (row >= 0) & (row < rows)
    if batch:
        tables = index.shape[:batch]
        row += (iota(sizes.product(tables)) * rows).reshape(tables, [1] * (index.ndim - batch))
    return valid, row


def _check(x: Tensor, ok: Tensor, message: str) -> Tensor:
    """`[x][0]` if all is ok, and otherwise `[x][1]`, which fails in a node named `message`."""
    failed = ((~ok).astype(INT32).max() > 0).astype(INT64)
    return x.reshape(1, x.shape).apply(Standard("Gather", x.type, title=message), failed)
