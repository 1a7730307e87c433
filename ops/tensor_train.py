"""Tensor-train embedding tables, which are never built.

Write a row's number in digits (i₁, …, i_d) and a column's in digits (j₁, …, j_d). Then

    table[i, j] = G₁[i₁, :, j₁, :] · G₂[i₂, :, j₂, :] ⋯ G_d[i_d, :, j_d, :]

so a row is a product of one gathered slice from each core.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from pullback.ir import Composite, Size, Tensor, full
from pullback.ir import primitives as p
from pullback.ops.embedding import bag_of_each
from pullback.ops.indexing import check_index, gather, scatter_add
from pullback.ops.movement import arange, pad, stack
from pullback.ops.pointwise import maximum, where
from pullback.ops.sorting import argsort

# Look-ups are sorted once the largest core has this many elements, and so outgrows the cache.
_LARGE_CORE = 1 << 17


@dataclass(frozen=True)
class TensorTrain:
    """Core k is `[tables, p[k], ranks[k] · q[k] · ranks[k + 1]]`."""

    tables: int
    rows: int
    p: tuple[int, ...]
    q: tuple[int, ...]
    ranks: tuple[int, ...]
    """With the 1 at each end."""

    def slice_shape(self, core: int) -> tuple[int, int, int]:
        return self.ranks[core], self.q[core], self.ranks[core + 1]

    def core_shape(self, core: int) -> tuple[int, int, int]:
        return self.tables, self.p[core], math.prod(self.slice_shape(core))

    @property
    def large_core(self) -> int | None:
        """The largest, if it outgrows the cache."""
        counts = [math.prod(self.core_shape(core)) for core in range(len(self.p))]
        return counts.index(max(counts)) if max(counts) >= _LARGE_CORE else None

    def slice_of(self, core: int, row: Tensor, table: Tensor | int) -> Tensor:
        """Which of a core's `tables · p` slices a row reads."""
        # Vectors can divide 32 bits, but not 64.
        narrow = row.astype("int32") if math.prod(self.p) < 1 << 31 else row
        digit = narrow // math.prod(self.p[core + 1 :]) % self.p[core]
        return table * self.p[core] + digit.astype("int64")


def tt_rows(
    train: TensorTrain,
    cores: Sequence[Tensor],
    rows: Tensor,
    tables: Tensor | int = 0,
    sorted_by: int | None = None,
) -> Tensor:
    """`[look-ups, ∏q]`. A negative row reads zeros.

    `sorted_by` hints at a core whose slices the rows read in order.
    """

    def product(first: int, stop: int) -> Tensor:
        """Of the slices of these cores, as `[look-ups, rank, columns, rank]`."""
        if stop == first + 1:
            index = where(rows < 0, -1, train.slice_of(first, rows, tables))
            slices = cores[first].reshape(-1, train.slice_shape(first))
            return gather(slices, index, has_runs=first == sorted_by)
        _, split = _cheapest_split(train, first, stop)
        left, right = product(first, split), product(split, stop)
        joined = left.apply(p.Contract("laim", "lmjb", "laijb"), right)
        return joined.reshape(left.shape[:2], left.shape[2] * right.shape[2], right.shape[3])

    return product(0, len(cores)).reshape(rows.shape, math.prod(train.q))


@functools.cache
def _cheapest_split(train: TensorTrain, first: int, stop: int) -> tuple[int, int]:
    """The multiplications for one row, and the core before which the last product is taken."""
    outer = train.ranks[first] * math.prod(train.q[first:stop]) * train.ranks[stop]

    def cost(split: int) -> int:
        sides = _cheapest_split(train, first, split), _cheapest_split(train, split, stop)
        return sides[0][0] + sides[1][0] + outer * train.ranks[split]

    split = min(range(stop - 1, first, -1), key=cost, default=first)
    return (cost(split) if split > first else 0), split


@Composite
def route(
    train: TensorTrain, indices: Tensor, offsets: Tensor, slots: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each look-up as (row, bag, position in `indices`), and whether it hits the cache.

    With `slots`, a hit has its slot in place of its row. Hits come last and keep their order. The
    others are ordered by their slice of the largest core, which so stays close at hand.
    """
    count = indices.shape[0]
    bags = bag_of_each(offsets, count, "tensor-train bag", includes_last=True)
    core = train.large_core
    slices = 1 if core is None else train.tables * train.p[core]
    key = train.slice_of(core or 0, indices, _table_of(train, bags, offsets)) % slices
    is_hit = full(count, False) if slots is None else slots >= 0
    order = arange(count)
    if _sorted_by(train, count) is not None or slots is not None:
        order = argsort(where(is_hit, slices, key), bound=slices + 1)
    rows = indices if slots is None else where(is_hit, slots, indices)
    return stack([gather(rows, order), gather(bags, order), order], -1), gather(is_hit, order)


def checked_rows(train: TensorTrain, indices: Tensor) -> Tensor:
    return check_index(indices.astype("int64"), train.rows, "tensor-train bag")


def pool(
    train: TensorTrain,
    cores: Sequence[Tensor],
    cache: Tensor | None,
    misses: Tensor,
    hits: Tensor | None,
    offsets: Tensor,
    weights: Tensor | None,
    mode: str,
) -> Tensor:
    """`[bags, ∏q]`, from look-ups as `route` gives them. Those with a negative row add nothing."""

    def summed(rows: Tensor, look_ups: Tensor) -> Tensor:
        if weights is not None:
            rows = rows * gather(weights, look_ups[:, 2])[:, None]
        bags = where(look_ups[:, 0] < 0, -1, look_ups[:, 1])
        return scatter_add(rows, bags, offsets.shape[0] - 1)

    tables = _table_of(train, misses[:, 1], offsets)
    sorted_by = _sorted_by(train, misses.shape[0])
    sums = summed(tt_rows(train, cores, misses[:, 0], tables, sorted_by), misses)
    if cache is not None and hits is not None:
        sums = sums + summed(gather(cache, hits[:, 0]), hits)
    if mode == "mean":
        lengths = pad(offsets, [(-1, 0)]) - pad(offsets, [(0, -1)])
        sums = sums / maximum(lengths, 1).astype(sums.dtype).reshape(sums.shape[0], 1)
    return sums


def _sorted_by(train: TensorTrain, count: Size) -> int | None:
    # A private step traces a fixed count, and has to see that examples stay apart.
    return None if isinstance(count, int) else train.large_core


def _table_of(train: TensorTrain, bags: Tensor, offsets: Tensor) -> Tensor | int:
    return 0 if train.tables == 1 else bags // ((offsets.shape[0] - 1) // train.tables)
