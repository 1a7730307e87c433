"""A table that counts the look-ups of each row, and says which rows are cached.

An entry holds a row (−1 if it is free), its count, and its slot in the cache (−1 if it has none).
With an entry for every row, a row's entry is its number. Otherwise it is one of a few from the
row's hash on, and a row that finds none of them free goes uncounted.
"""

from __future__ import annotations

from pullback.ir import Tensor
from pullback.ir.types import FLOAT64
from pullback.ops.indexing import gather, scatter_add, scatter_max
from pullback.ops.movement import arange, ones_like
from pullback.ops.pointwise import abs, maximum, sqrt, where
from pullback.ops.scan import cumsum
from pullback.ops.sorting import argsort

PROBES = 16
# A prime near 2³² / φ, which spreads runs of rows evenly.
HASH_MULTIPLIER = 2654435761


def count_rows(
    owners: Tensor, counts: Tensor, slots: Tensor, rows: Tensor, total: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The new owners and counts, and the slot of each of `rows`, which are below `total`."""
    size = int(owners.shape[0])
    entry = rows
    if size < total:
        probes = (rows[:, None] % 2**31 * HASH_MULTIPLIER + arange(PROBES)) % size
        found = gather(owners, probes)
        own = where(found == rows[:, None], probes, -1).max(1)
        first_free = PROBES - where(found < 0, PROBES - arange(PROBES), 0).max(1)
        free = where(first_free < PROBES, gather(probes, first_free, batch=1), -1)
        entry = where(own >= 0, own, free)
        # Of the new rows that pick one entry, the highest gets it.
        entry = where(gather(scatter_max(rows, entry, size), entry) == rows, entry, -1)
    return (
        maximum(owners, scatter_max(rows, entry, size)),
        counts + scatter_add(ones_like(rows), entry, size),
        where(entry < 0, -1, gather(slots, entry)).astype(rows.dtype),
    )


def adagrad_by_hit(
    table: Tensor, squares: Tensor, grads: Tensor, slots: Tensor, lr: Tensor, eps: Tensor
) -> tuple[Tensor, Tensor]:
    """For each hit in turn, s += mean(u²) and then w −= lr·u / (√s + eps), with one s a row."""
    size, added = int(table.shape[0]), (grads * grads).mean(1)
    # Sorted by slot, a hit's share of s is a running sum, less that sum at its slot's first hit.
    order = argsort(slots + 1, bound=size + 1)
    ordered = gather(slots, order)
    terms = gather(where(abs(added) < float("inf"), added, 0), order).astype(FLOAT64)
    running = cumsum(terms)
    so_far = running + gather(scatter_max(terms - running, ordered, size), ordered)
    own = scatter_add(maximum(so_far, terms).astype(added.dtype), order, added.shape[0])
    steps = grads * (lr / (sqrt(gather(squares, slots) + own) + eps))[:, None]
    return table - scatter_add(steps, slots, size), squares + scatter_add(added, slots, size)
