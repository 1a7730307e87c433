"""Gathers, scatters and checks.

In the IR an index out of range touches nothing. In ONNX a negative one wraps around and a large
one is an error, so such indices are redirected first. That same error is how a check stops a run.
"""

from __future__ import annotations

from pullback import ops
from pullback.compiler.export.standard import standard
from pullback.ir import Node, Size, Tensor, full, iota, sizes, types
from pullback.ir import primitives as p
from pullback.ir.primitives.movement import put
from pullback.ir.types import INT32, INT64


def lower_indexed(node: Node) -> Node:
    match node.op, [Tensor(source) for source in node.inputs]:
        case p.Gather(batch), [table, index]:
            return _gather(table, index, batch).node
        case p.Scatter(batch, rows), [values, index]:
            # The batch axes merge into the rows. Strays land on a spare last row.
            rest, spare = values.shape[index.ndim :], sizes.product(index.shape[:batch]) * rows
            valid, row = _flat_rows(index, batch, rows)
            places = valid.select(row, spare).reshape(index.size, [1] * len(rest))
            combine = scatter if isinstance(node.op, p.ScatterAdd) else _scatter_max
            table = combine(values.reshape(index.size, rest), places, spare + 1)
            kept = p.Slice((0,) * table.ndim, (1,) * table.ndim, (spare, *rest))
            return table.apply(kept).reshape(node.shape).node
        case p.Check(message), [x, ok]:
            return _check(x, ok, message).node
    return node


def scatter(values: Tensor, index: Tensor, length: Size, axis: int = 0, how: str = "add") -> Tensor:
    """Combine `values` into `length` cells along `axis`. `index` broadcasts, and is in range.

    Never ScatterND: in onnxruntime its threads race on duplicate indices.
    """
    start = 0 if how == "add" else types.lowest(values.dtype)
    table = full(put(values.shape, axis, length), start, values.dtype)
    places = index.broadcast_to(values.shape)
    return standard("ScatterElements", table, places, values, axis=axis, reduction=how)


def _scatter_max(values: Tensor, index: Tensor, length: Size) -> Tensor:
    peaks = scatter(values, index, length, how="max")
    if not values.type.is_float:
        return peaks
    # The maximum may skip a NaN, and a sum never does.
    witness = scatter(abs(values), index, length)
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
    """`[x][0]`, by a 0 that is stored at cell 0 if all is ok. Cell 1 fails, in a node so named.

    A Gather out of range would not do: in OpenVINO it gives zeros.
    """
    failed = ((~ok).astype(INT32).max() > 0 if ok.ndim else ~ok).astype(INT64)
    cell = failed.reshape(1)
    zero = standard("ScatterElements", cell, cell, cell, title=message).reshape(())
    return standard("Gather", x.reshape(1, x.shape), zero, shape=x.shape)
