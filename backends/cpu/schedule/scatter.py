"""Scatters, free of races and of atomics: a task owns a region of the table.

It owns a block of the axes along which indices never collide, such as examples or parts of a row.
Where those give fewer tasks than there are threads, the table's rows are dealt out too: every task
walks all the indices, and skips the rows of the others. Each cell gets its terms in the same
order whoever owns it, so the thread count changes no bit of the result.
"""

from __future__ import annotations

import dataclasses

from pullback.backends.common import axes as ax
from pullback.backends.cpu.loops import THREADS, ScheduledKernel
from pullback.backends.cpu.schedule import tiles
from pullback.backends.cpu.schedule.context import Context
from pullback.backends.cpu.schedule.maps import blocks_of, in_blocks
from pullback.ir import Size, sizes
from pullback.ir.kernels import MapReduce, Scatter, scalars
from pullback.ir.sizes import Name

# The table is dealt out in stripes of this many elements, which repeat with this period. Indices
# that stay in one part of the table then still reach every thread.
_STRIPE = 512
_PERIOD = 64
# A task takes whole rows, whose elements share the work on their index, up to this length.
_LONGEST_PIECE = 4096


def schedule_scatter(kernel: Scatter, context: Context) -> list[ScheduledKernel]:
    picks = {name for key in scalars.data_in(kernel.stores[0].index) for name in key.names}
    kernel = _with_long_rows(kernel, picks)
    (store,) = kernel.stores
    owned = sorted(
        kernel.free,
        key=lambda axis: (axis not in picks, -abs(context.stride(store.index, axis))),
    )
    row = [axis for axis in owned if axis not in picks]
    outer = (*(axis for axis in owned if axis in picks), *kernel.colliding)
    plain = MapReduce((*outer, *row), (dataclasses.replace(store, combine=None),))
    tile = tiles.choose_tile(plain, context, serial=kernel.colliding)
    # In an outer product, the vectors stay in registers while the loop over the scalars runs.
    vectors = [load for load in kernel.loads if load.names.issuperset(tile.lanes)]
    order = (*outer, *sorted(row, key=lambda axis: not any(axis in x.names for x in vectors)))
    plain = MapReduce(order, plain.stores)
    piece = min(context.volume(row), _LONGEST_PIECE)
    task = context.config.points_per_task
    points = max(task // context.volume(kernel.colliding), piece)
    blocks = blocks_of(owned, tile, points, context)
    blocks |= {axis: ax.cut(axis, None) for axis in kernel.colliding}
    whole = in_blocks(plain, tile, blocks, context, store.combine)
    if context.volume(kernel.axes) < 4 * task or not picks:
        return [whole]

    owners = sizes.minimum(THREADS // sizes.maximum(whole.tasks, 1), _PERIOD)
    is_shared = sizes.minimum(sizes.maximum(owners - 1, 0), 1)
    owner = Name("%owner", owners * is_shared)
    stripe = stripe_of(store.index, context.volume(row)) % _PERIOD
    first, stop = ((owner.size + n) * _PERIOD // owners for n in (0, 1))
    when = scalars.conditions([*store.when, stripe - first, stop - 1 - stripe])
    dealt = MapReduce(order, (dataclasses.replace(plain.stores[0], when=when),))
    shared = in_blocks(dealt, tile, blocks, context, store.combine)
    # Only one of the two has any tasks.
    return [
        dataclasses.replace(whole, grid=(Name("%alone", 1 - is_shared), *whole.grid)),
        dataclasses.replace(shared, grid=(owner, *shared.grid), summary=f"dealt, {shared.summary}"),
    ]


def _with_long_rows(kernel: Scatter, picks: set[Name]) -> Scatter:
    """With those of a row's axes merged that every access walks as one."""
    others = [axis for axis in kernel.axes if axis in picks or axis in kernel.colliding]
    row = MapReduce(tuple(axis for axis in kernel.axes if axis not in others), kernel.stores)
    row = ax.coalesced(row, lanes=1)
    return dataclasses.replace(kernel, axes=(*others, *row.axes), stores=row.stores)


def stripe_of(index: Size, row_length: int) -> Size:
    rows_per_stripe = 1 << (_STRIPE // row_length).bit_length()
    return scalars.Data(scalars.data_in(index)[0]).size // rows_per_stripe
