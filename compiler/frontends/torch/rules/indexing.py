"""Reading at positions that are data. Every index is checked, wherever torch would raise."""

from __future__ import annotations

from collections.abc import Sequence

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import direct, rule, with_an_axis
from pullback.ir import Size, Tensor, TensorType, sizes, types
from pullback.ir import primitives as p
from pullback.ir.errors import UnsupportedError
from pullback.ops.indexing import wrapped
from pullback.ops.pointwise import with_gradient_of


class Picks:
    """numpy's advanced indexing, as rows of a table in which the indexed axes are merged."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype in ("bool", "uint8") for index in given.values()):
            raise UnsupportedError("with a mask, which makes a size depend on data")
        self.rows = ops.as_tensor(0)
        for axis, index in given.items():
            user = f"axis {axis} of {x.type}"
            self.rows = self.rows * x.shape[axis] + wrapped(index, x.shape[axis], user)
        self._to_front = p.Transpose((*given, *(a for a in range(x.ndim) if a not in given)))
        self._shape = x.transpose(self._to_front.order).shape
        count = sizes.product(self._shape[: len(given)])
        self.table = x.transpose(self._to_front.order).reshape(count, self._shape[len(given) :])
        # Adjacent indices leave their axes in place, and scattered ones leave them in front.
        at = min(given) if max(given) - min(given) < len(given) else 0
        others = range(self.rows.ndim, self.rows.ndim + x.ndim - len(given))
        self._to_place = p.Transpose((*others[:at], *range(self.rows.ndim), *others[at:]))

    def arranged(self, picked: Tensor) -> Tensor:
        """Rows of the table, with their axes in numpy's order."""
        return picked.transpose(self._to_place.order)

    def in_front(self, values: Tensor) -> Tensor:
        """The inverse of `arranged`."""
        return values.transpose(self._to_place.inverse)

    def restored(self, table: Tensor) -> Tensor:
        return table.reshape(self._shape).transpose(self._to_front.inverse)


def looked_up(table: Tensor, index: Tensor, by_frequency: bool, sparse: bool, user: str) -> Tensor:
    if sparse:
        raise UnsupportedError("with sparse=True")
    rows = ops.gather(table, ops.check_index(index, table.shape[0], user))
    if not by_frequency:
        return rows
    counts = ops.scatter_add(ops.ones(index.shape, rows.dtype), index, table.shape[0])
    return with_gradient_of(rows, rows / ops.gather(counts, index)[..., None])


@rule("index_select")
def _index_select(out: TensorType, x: Tensor, axis: int, index: Tensor) -> Tensor:
    return ops.take(with_an_axis(x), index, axis).reshape(out.shape)


direct("take", lambda x, index: ops.gather(x.reshape(x.size), wrapped(index, x.size, "take")))


@rule("gather")
def _gather(out: TensorType, x: Tensor, axis: int, index: Tensor, sparse_grad: bool) -> Tensor:
    if out.count == 0:
        return x.reshape(x.size)[:0].reshape(out.shape)
    # On the other axes, the index may be shorter than the table.
    x, index = with_an_axis(x), with_an_axis(index)
    axis = types.normalize_axis(axis, x.ndim)
    reach = [slice(None if a == axis else size) for a, size in enumerate(index.shape)]
    return ops.take_along_axis(x[tuple(reach)], index, axis).reshape(out.shape)


@rule("index.Tensor _unsafe_index.Tensor")
def _index(out: TensorType, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    if len(indices) == 2 and indices[0] is not None and indices[1] is not None:
        # One pick from each row, as in x[arange(n), last], leaves the rows apart.
        rows, columns = indices[0], indices[1]
        if rows.node.op == p.Iota(x.shape[0]) and columns.type == rows.type:
            return ops.gather(x, wrapped(columns, x.shape[1], f"axis 1 of {x.type}"), batch=1)
    picks = Picks(x, indices)
    return picks.arranged(ops.gather(picks.table, picks.rows))


@rule("embedding")
def _embedding(
    out: TensorType, table: Tensor, index: Tensor, padding: int, by_frequency: bool, sparse: bool
) -> Tensor:
    rows = looked_up(table, index, by_frequency, sparse, "embedding")
    if padding < 0:
        return rows
    return ops.where((index == padding)[..., None], ops.stop_gradient(rows), rows)


@rule("one_hot")
def _one_hot(out: TensorType, index: Tensor, classes: Size) -> Tensor:
    checked = ops.check_index(index, classes, "one_hot")
    return (checked[..., None] == ops.arange(classes)).astype(out.dtype)
