"""Reading at positions that are data. Every index is checked, wherever torch would raise."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import R, direct, rule, with_an_axis
from pullback.compiler.transforms.data_sizes import (
    Marked,
    after,
    as_number,
    count_of,
    expecting,
    positions,
    resized,
)
from pullback.ir import Size, Tensor, TensorType, sizes, types
from pullback.ir import primitives as p
from pullback.ir.errors import ShapeError, UnsupportedError
from pullback.ir.tensor import broadcast
from pullback.ops.indexing import wrapped
from pullback.ops.pointwise import with_gradient_of

SIZED_BY_DATA: dict[str, Callable[..., Any]] = {}
"""Rules that take no type, since it is they that tell the sizes of their results."""


def _sized_by_data(overloads: str) -> Callable[[R], R]:
    def register(function: R) -> R:
        @rule(overloads)
        def _(out: TensorType | Sequence[TensorType], *arguments: Any) -> Any:
            if isinstance(out, TensorType):
                return resized(function(*arguments), out.shape)
            pairs = zip(function(*arguments), out, strict=True)
            return [None if y is None else resized(y, type.shape) for y, type in pairs]

        SIZED_BY_DATA.update({f"aten::{name}": function for name in overloads.split()})
        return function

    return register


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in ("bool", "uint8")


def marks_of(index: Tensor, length: Size) -> Tensor | None:
    """The mask whose positions it holds, if that is of this length."""
    is_marked = isinstance(index.node.op, Marked) and index.node.inputs[0].shape == (length,)
    return Tensor(index.node.inputs[0]) if is_marked else None


def _unstretched(mask: Tensor) -> Tensor:
    """Without the last axes, if it is merely broadcast along them. It then marks whole rows."""
    while isinstance(mask.node.op, p.Broadcast):
        source, rank = Tensor(mask.node.inputs[0]), mask.ndim
        while rank and source.shape[rank - 1] == 1:
            rank -= 1
        if rank == mask.ndim:
            break
        mask = source.reshape(source.shape[:rank]).broadcast_to(mask.shape[:rank])
    return mask


class Picks:
    """numpy's advanced indexing, as rows of a table in which the indexed axes are merged."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        self._whole = x.shape
        self._run: Size | None = None
        """How many cells in a row each mark stands for, if the mask was broadcast."""
        self.checks: list[Tensor] = []
        """That each mask marks as many cells as there are other indices."""
        x, given = self._without_masks(x, indices)
        self.rows = ops.as_tensor(0)
        for axis, index in given.items():
            if marks_of(index, x.shape[axis]) is None:
                index = wrapped(index, x.shape[axis], f"axis {axis} of {x.type}")
            is_plain = len(given) == 1 and isinstance(index.node.op, Marked)
            self.rows = index if is_plain else self.rows * x.shape[axis] + index
        self._to_front = p.Transpose((*given, *(a for a in range(x.ndim) if a not in given)))
        self._shape = x.transpose(self._to_front.order).shape
        count = sizes.product(self._shape[: len(given)])
        self.table = x.transpose(self._to_front.order).reshape(count, self._shape[len(given) :])
        # Adjacent indices leave their axes in place, and scattered ones leave them in front.
        self._at = at = min(given) if max(given) - min(given) < len(given) else 0
        others = range(self.rows.ndim, self.rows.ndim + x.ndim - len(given))
        self._to_place = p.Transpose((*others[:at], *range(self.rows.ndim), *others[at:]))

    def _without_masks(
        self, x: Tensor, indices: Sequence[Tensor | None]
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """The axes under each mask become one, which its positions index."""
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        lengths = [y.shape[-1] for y in given.values() if y.ndim and not is_mask(y)]
        for axis, mask in given.items():
            if not is_mask(mask):
                continue
            under, rest = x.shape[axis : axis + mask.ndim], x.shape[axis + mask.ndim :]
            if under != mask.shape:
                raise ShapeError(f"expected a mask of shape {list(under)}, got {mask.type}")
            if len(given) == 1 and (rows := _unstretched(mask)).ndim < mask.ndim:
                self._run = run = sizes.product(under[rows.ndim :])
                mask, rest = rows, (run, *rest)
            x = x.reshape(x.shape[:axis], mask.size, rest)
            count = next(n for n in (*lengths, count_of(mask)) if n != 1)
            lengths.append(count)
            self.checks += expecting(count_of(mask), count, f"expected a mask of {count} marks")
            given[axis] = resized(positions(mask), (count,))
        return x, given

    def read(self) -> Tensor:
        """Rows of the table, with their axes in numpy's order."""
        y = ops.gather(after(self.table, self.checks), self.rows).transpose(self._to_place.order)
        if self._run is None:
            return y
        return y.reshape(y.shape[: self._at], self.rows.size * self._run, y.shape[self._at + 2 :])

    def in_front(self, values: Tensor) -> Tensor:
        """From the shape that `read` gives, to rows of the table."""
        shape = ops.gather(self.table, self.rows).transpose(self._to_place.order).shape
        return values.reshape(shape).transpose(self._to_place.inverse)

    def restored(self, table: Tensor) -> Tensor:
        moved = after(table, self.checks).reshape(self._shape).transpose(self._to_front.inverse)
        return moved.reshape(self._whole)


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


@_sized_by_data("index.Tensor _unsafe_index.Tensor")
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    if len(indices) == 2 and indices[0] is not None and indices[1] is not None:
        # One pick from each row, as in x[arange(n), last], leaves the rows apart.
        rows, columns = indices[0], indices[1]
        if rows.node.op == p.Iota(x.shape[0]) and columns.type == rows.type:
            return ops.gather(x, wrapped(columns, x.shape[1], f"axis 1 of {x.type}"), batch=1)
    return Picks(x, indices).read()


@_sized_by_data("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = broadcast(x, mask)
    return Picks(x, [mask]).read()


def _coordinates(x: Tensor) -> list[Tensor]:
    """Of the cells that are not zero."""
    found = positions(x)
    if x.ndim <= 1:
        return [found]
    axes = (ops.arange(n).reshape(n, [1] * (x.ndim - a - 1)) for a, n in enumerate(x.shape))
    return [ops.gather(axis.broadcast_to(x.shape).reshape(x.size), found) for axis in axes]


_sized_by_data("where nonzero_numpy")(_coordinates)


def last_of_equals(indices: Sequence[Tensor | None]) -> Tensor | None:
    """If they are coordinates from one `where`: whether no later pick has the same ones.

    The mask tells that along its other axes, so no example's picks are compared with another's.
    """
    given = [index.node for index in indices if index is not None]
    if [type(x.op) for x in (given[0], *given[0].inputs)] != [p.Gather, p.Reshape, Marked]:
        return None
    (grid,), found = given[0].inputs[0].inputs, Tensor(given[0].inputs[1])
    if (flat := marks_of(found, grid.type.count)) is None:
        return None
    mask = flat.reshape(grid.shape)
    coordinates = [x.node for x in _coordinates(mask)]
    if not set(given) <= set(coordinates):
        return None
    axes = [axis for axis, x in enumerate(coordinates) if x in given]
    order = p.Transpose((*axes, *(axis for axis in range(mask.ndim) if axis not in axes)))
    moved = mask.apply(order)
    rows = moved.reshape(moved.shape[: len(axes)], sizes.product(moved.shape[len(axes) :]))
    is_last = ops.cumsum(rows) == rows.sum(-1, keepdims=True)
    return ops.gather(
        is_last.reshape(moved.shape).transpose(order.inverse).reshape(flat.shape), found
    )


@_sized_by_data("nonzero argwhere")
def _nonzero(x: Tensor) -> Tensor:
    columns = _coordinates(x)
    return ops.stack(columns, 1) if x.ndim > 1 else columns[0][:, None][:, : x.ndim]


@_sized_by_data("bincount")
def _bincount(index: Tensor, weights: Tensor | None, least: Size) -> Tensor:
    """With a `minlength`, that is taken for the number of bins."""
    bins = least if least != 0 else sizes.maximum(as_number(index.max()) + 1, 0)
    terms = ops.ones(index.shape, "int64") if weights is None else weights
    terms = terms if weights is None or terms.type.is_float else terms.astype("float64")
    return ops.scatter_add(terms, ops.check_index(index, bins, "bincount"), bins)


@_sized_by_data("unique_consecutive")
def _runs(x: Tensor, has_inverse: bool, has_counts: bool, axis: int | None) -> list[Tensor | None]:
    # For a negative axis, torch's tracer gives even a vector's result two axes.
    if axis is not None and (x.ndim > 1 or axis < 0):
        raise UnsupportedError("along an axis")
    flat, order = ops.stop_gradient(x).reshape(x.size), ops.arange(x.size)
    starts = (order == 0) | (flat != ops.gather(flat, order - 1))
    runs = ops.cumsum(starts) - 1
    counts = ops.scatter_add(ops.ones_like(runs), runs, count_of(starts))
    values = ops.gather(flat, positions(starts))
    return [values, runs.reshape(x.shape) if has_inverse else None, counts if has_counts else None]


@_sized_by_data("_unique2")
def _unique(x: Tensor, _: bool, has_inverse: bool, has_counts: bool) -> list[Tensor | None]:
    order = ops.argsort(flat := x.reshape(x.size))
    values, runs, counts = _runs(ops.gather(flat, order), has_inverse, has_counts, None)
    inverse = None if runs is None else ops.scatter_add(runs, order, x.size).reshape(x.shape)
    return [values, inverse, counts]


@_sized_by_data("repeat_interleave.Tensor")
def _repeated(times: Tensor, length: Size | None) -> Tensor:
    """Each position so many times: that is how many runs have ended before."""
    times = ops.check(times, times >= 0, "repeat_interleave: expected no negative count")
    total = as_number(times.sum())
    length = total if length is None else length
    ends = after(ops.cumsum(times), expecting(total, length, f"expected {length} repeats in all"))
    return ops.cumsum(ops.scatter_add(ops.ones_like(ends), ends, length)).astype(times.dtype)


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
