"""Writing at positions that are data, and embedding bags. Of equal indices, the last one wins."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from pullback import ops
from pullback.compiler.frontends.torch.aliasing import Storage, View
from pullback.compiler.frontends.torch.rules.indexing import (
    Picks,
    last_of_equals,
    looked_up,
    marks_of,
)
from pullback.compiler.frontends.torch.rules.table import RULES, direct, rule, with_an_axis
from pullback.compiler.transforms.data_sizes import data_in, expecting, resized
from pullback.ir import Composite, Operand, Tensor, TensorType, as_tensor, sizes, types
from pullback.ir.errors import UnsupportedError
from pullback.ops.embedding import bag_of_each, first_in_bag
from pullback.ops.indexing import wrapped
from pullback.ops.pointwise import with_gradient_of


@Composite
def _placed(values: Tensor, index: Tensor, table: Tensor, batch: int) -> Tensor:
    return ops.scatter_set(table, values, index, batch)


@_placed.backward
def _to_every_writer(
    grad: Tensor, values: Tensor, index: Tensor, table: Tensor, batch: int
) -> tuple[Tensor, None, Tensor]:
    """torch gives the gradient to each value with that index, overwritten or not."""
    kept = ops.scatter_set(grad, ops.zeros_like(values), index, batch)
    return ops.gather(grad, index, batch), None, kept


def _combined(table: Tensor, values: Tensor, index: Tensor, how: str, batch: int = 0) -> Tensor:
    if how != "set" and table.dtype == bool:
        return _combined(table.astype("int64"), values.astype("int64"), index, how, batch) > 0
    if how != "set":
        return table + ops.scatter_add(values, index, table.shape[batch], batch)
    if (mask := marks_of(index, table.shape[batch])) is None:
        return _placed(values, index, table, batch)
    numbers = values.astype("uint8") if values.dtype == bool else values
    return _by_rows(mask, ops.scatter_add(numbers, index, mask.size).astype(table.dtype), table)


def _by_rows(condition: Tensor, a: Tensor, b: Operand) -> Tensor:
    return ops.where(condition.reshape(condition.shape, [1] * (a.ndim - 1)), a, b)


@rule("index_put _unsafe_index_put")
def _index_put(
    out: TensorType, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, adds: bool
) -> Tensor:
    mask, values = indices[-1], values.astype(x.dtype)
    if mask is not None and mask.dtype == bool and all(i is None for i in indices[:-1]):
        rest = x.shape[len(indices) - 1 + mask.ndim :]
        if values.size == 1 or (values.ndim <= len(rest) and not data_in(*values.shape)):
            new = values.reshape() if values.size == 1 else values
            return ops.where(mask.reshape(mask.shape, [1] * len(rest)), x + new if adds else new, x)
    picks = Picks(x, indices)
    picked = picks.read().shape
    given = (*[1] * len(picked), *values.shape)[-len(picked) :] if picked else ()
    fitting = [1 if got == 1 else count for got, count in zip(given, picked, strict=True)]
    for got, count in zip(given, fitting, strict=True):
        picks.checks += expecting(count, got, f"index_put: expected {got} places for the values")
    rows = picks.in_front(resized(values.reshape(given), fitting).broadcast_to(picked))
    if adds or x.dtype == bool or (wins := last_of_equals(indices)) is None:
        return picks.restored(_combined(picks.table, rows, picks.rows, "add" if adds else "set"))
    rows, length = with_gradient_of(_by_rows(wins, rows, 0), rows), picks.table.shape[0]
    sums, hits = (ops.scatter_add(y, picks.rows, length) for y in (rows, ops.ones(wins.shape)))
    return picks.restored(_by_rows(hits > 0, sums, picks.table))


@rule("put")
def _put(out: TensorType, x: Tensor, index: Tensor, values: Tensor, adds: bool) -> Tensor:
    rows = wrapped(index.reshape(index.size), x.size, "put")
    flat = _combined(x.reshape(x.size), values.reshape(rows.shape), rows, "add" if adds else "set")
    return flat.reshape(x.shape)


def _rows(x: Tensor, axis: int, index: Tensor, values: Operand, how: str) -> Tensor:
    """Whole slices across `axis`."""
    table = ops.moveaxis(with_an_axis(x), axis, 0)
    rows = ops.check_index(with_an_axis(index), table.shape[0], f"index_{how}")
    values = as_tensor(values, x.dtype)
    values = ops.moveaxis(values, axis, 0) if values.ndim else values
    table = _combined(table, values.broadcast_to((*rows.shape, *table.shape[1:])), rows, how)
    return ops.moveaxis(table, 0, axis).reshape(x.shape)


direct("index_add", lambda x, axis, index, y, alpha: _rows(x, axis, index, y * alpha, "add"))
direct("index_copy", functools.partial(_rows, how="set"))


@rule("index_fill.int_Scalar index_fill.int_Tensor")
def _index_fill(out: TensorType, x: Tensor, axis: int, index: Tensor, value: Operand) -> Tensor:
    length, axis = with_an_axis(x).shape[axis], types.normalize_axis(axis, max(x.ndim, 1))
    hits = ops.scatter_add(ops.ones(index.shape), wrapped(index, length, "index_fill"), length)
    is_filled = (hits > 0).reshape(x.shape[axis : axis + 1], [1] * (x.ndim - axis - 1))
    return ops.where(is_filled, as_tensor(value, x.dtype), x)


@rule("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def _scatter(
    out: TensorType,
    x: Tensor,
    axis: int,
    index: Tensor,
    source: Operand,
    how: str = "set",
    include_self: bool = True,
) -> Tensor:
    if index.size == 0:
        return x
    x, index, source = with_an_axis(x), with_an_axis(index), as_tensor(source, x.dtype)
    axis = types.normalize_axis(axis, x.ndim)
    # The source may be larger than the index, and the index smaller than the table.
    reach = tuple(map(slice, index.shape))
    source = source[reach] if source.ndim else source.broadcast_to(index.shape)
    spare = [(0, 0 if a == axis else n - index.shape[a]) for a, n in enumerate(x.shape)]
    rows = ops.pad(ops.check_index(index, x.shape[axis], "scatter"), spare, -1)
    table, values, rows = (ops.moveaxis(t, axis, -1) for t in (x, ops.pad(source, spare), rows))
    result = _reduced(table, values, rows, how, include_self)
    return ops.moveaxis(result, -1, axis).reshape(out.shape)


def _reduced(table: Tensor, values: Tensor, rows: Tensor, how: str, include_self: bool) -> Tensor:
    length, batch = table.shape[-1], table.ndim - 1
    if how in ("set", "add", "sum") and include_self:
        return _combined(table, values, rows, how, batch)
    if how not in ("sum", "mean", "amax", "amin") or not table.type.is_float:
        raise UnsupportedError(f"with reduce={how!r} on {table.dtype}")
    if include_self:
        own = ops.arange(length).broadcast_to(table.shape)
        values, rows = ops.concat([table, values], -1), ops.concat([own, rows], -1)
    counts = ops.scatter_add(ops.ones_like(values), rows, length, batch)
    if how in ("amax", "amin"):
        sign = 1 if how == "amax" else -1
        result = sign * ops.scatter_max(sign * values, rows, length, batch)
    else:
        result = ops.scatter_add(values, rows, length, batch)
    result = result / ops.maximum(counts, 1) if how == "mean" else result
    return ops.where(counts == 0, table, result)


rule("scatter_add")(functools.partial(_scatter, how="add"))


@rule("index_reduce")
def _index_reduce(
    out: TensorType, x: Tensor, axis: int, index: Tensor, source: Tensor, *options: Any
) -> Tensor:
    rows = ops.moveaxis(with_an_axis(source), axis, -1)
    return _scatter(
        out, x, axis, ops.moveaxis(index.broadcast_to(rows.shape), -1, axis), source, *options
    )


def _through_a_view(name: str, view: str) -> None:
    @rule(f"{name}_scatter")
    def _(out: TensorType, x: Tensor, values: Tensor, *place: Any) -> Tensor:
        copy, move = Storage(x), RULES[f"aten::{view}"]
        part = View(copy, lambda base: move(values.type, base, *place), detaches=False)
        part.write(values.astype(x.dtype))
        return copy.read()


_through_a_view("slice", "slice.Tensor")
_through_a_view("select", "select.int")
_through_a_view("diagonal", "diagonal")


@rule("max_unpool2d max_unpool3d")
def _max_unpool(out: TensorType, x: Tensor, index: Tensor, size: list[int], *_: object) -> Tensor:
    planes, cells = sizes.product(x.shape[: -len(size)]), sizes.product(x.shape[-len(size) :])
    rows = ops.check_index(index.reshape(planes, cells), sizes.product(size), "max_unpool")
    values, blank = x.reshape(rows.shape), ops.zeros((planes, sizes.product(size)), x.dtype)
    return _placed(values, rows, blank, 1).reshape(out.shape)


@rule("masked_scatter")
def _masked_scatter(out: TensorType, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    picks = Picks(x.broadcast_to(out.shape), [mask.broadcast_to(out.shape)])
    if picks.read().size == source.size:
        return picks.restored(_combined(picks.table, picks.in_front(source), picks.rows, "set"))
    flags = mask.broadcast_to(out.shape).reshape(out.count)
    taken = ops.cumsum(flags)
    taken = ops.check(
        taken, taken <= source.size, f"masked_scatter: expected at most {source.size} marks"
    )
    values = ops.gather(source.reshape(source.size), taken - 1).reshape(out.shape)
    return ops.where(mask, values, x)


@rule("embedding_bag embedding_bag.padding_idx")
def _embedding_bag(
    outs: Sequence[TensorType],
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    includes_last: bool,
    padding: int | None = None,
) -> list[Tensor | None]:
    """`mode` numbers sum, mean and max."""
    rows, count = looked_up(table, index, by_frequency, sparse, "embedding_bag"), outs[0].shape[0]
    bags = bag_of_each(offsets, index.shape[0], "embedding_bag")
    if padding is not None:
        is_padding = index == padding % table.shape[0]
        bags = ops.where(is_padding, -1, bags)
        if weights is not None:
            # Each factor would spoil the other's gradient of zero, if it is not finite.
            rows = ops.where(is_padding[:, None], 0, rows)
            weights = ops.where(is_padding, 0, weights)
    if mode == 2:
        # The first of the greatest gets all of the gradient.
        wins = rows == ops.gather(ops.scatter_max(rows, bags, count), bags)
        rows = ops.where(first_in_bag(wins | ops.isnan(rows), bags, count), rows, 0)
    sums = ops.scatter_add(rows if weights is None else rows * weights[:, None], bags, count)
    if mode == 1:
        lengths = ops.scatter_add(ops.ones(index.shape, sums.dtype), bags, count)
        sums = sums / ops.maximum(lengths, 1)[:, None]
    return [sums, None, None, None]
