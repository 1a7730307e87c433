"""Scatters, in two forms: with atomics, and in order.

Atomics add floats in whatever order the threads arrive. For the same bits on every run, each
element of the table instead belongs to one thread, which walks all indices that might name it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from pullback.backends.common import axes as ax
from pullback.backends.gpu import threads
from pullback.backends.gpu.hardware import Context
from pullback.backends.gpu.schedule import grid
from pullback.backends.gpu.schedule.reductions import Accumulators
from pullback.backends.gpu.threads import Assign, Body, Loop, ThreadProgram, when
from pullback.ir import Size, sizes
from pullback.ir.kernels import MapReduce, Scatter, scalars
from pullback.ir.kernels.indexing import volume
from pullback.ir.sizes import Name
from pullback.ir.types import is_float

# A sum this short is taken by one thread, which then needs only one atomic.
_MOST_TERMS = 256
# A prime number of owners share the rows evenly, whatever their stride.
_OWNERS = (1, 7, 31, 127)


def schedule_scatter(kernel: Scatter, context: Context) -> list[ThreadProgram]:
    order = ax.in_memory_order(MapReduce(kernel.axes, kernel.stores), context).axes
    kernel = dataclasses.replace(kernel, axes=order)
    needed = {threads.atomic_function(s.combine, s.buffer.dtype) for s in kernel.stores}
    has_atomics = needed <= set(context.gpu.atomics)
    if not any(store.combine for store in kernel.stores):
        # Points that overwrite one element agree on its value, so their order does not matter.
        overwrite = Assign(kernel.stores, has_atomics)
        return [grid.over_threads("scatter", "overwriting", order, context, overwrite)]
    if not has_atomics or not all(store.combine for store in kernel.stores):
        return [_in_order(kernel, context)]
    if all(not is_float(store.buffer.dtype) for store in kernel.stores):
        return [_with_atomics(kernel, context)]
    return [
        dataclasses.replace(_with_atomics(kernel, context), is_deterministic=False),
        dataclasses.replace(_in_order(kernel, context), is_deterministic=True),
    ]


def _with_atomics(kernel: Scatter, context: Context) -> ThreadProgram:
    placing = {
        name for s in kernel.stores for i in (s.index, *s.when) for name in sizes.names_in(i)
    }
    summed = [axis for axis in kernel.colliding if axis not in placing]
    if not sizes.at_most(volume(summed), _MOST_TERMS):
        summed = []
    spread = [axis for axis in kernel.axes if axis not in summed]
    sums = Accumulators(kernel.stores, summed)
    finish = Assign(tuple(store for _, store in sums.totals), is_atomic=True)
    body = sums.start, *_nested(summed, (sums.fold,)), finish
    return grid.over_threads("scatter", "atomics", spread, context, *body)


def _in_order(kernel: Scatter, context: Context) -> ThreadProgram:
    """Few free axes would mean few threads, so the rows are dealt out among several owners."""
    free, (store, *others) = kernel.free, kernel.stores
    room = min(context.gpu.capacity // context.volume(free), context.volume(kernel.colliding))
    count = 1 if others else max(n for n in _OWNERS if n <= max(room, 1))
    owner = Name("%owner", count)
    update: Body = (Assign(kernel.stores),)
    if count > 1:
        is_own = scalars.in_range(_row(store.index, kernel.colliding) % count - owner.size, 1)
        update = (when(store.when, when(is_own, *update)),)
    summary, body = f"in order, {count} owners of the rows", _nested(kernel.colliding, update)
    return grid.over_threads("scatter", summary, [owner, *free], context, *body)


def _row(index: Size, colliding: Sequence[Name]) -> Size:
    """The part of `index` in which colliding points can differ."""
    return sizes.total(
        x for x in sizes.addends(index) if not sizes.names_in(x).isdisjoint(colliding)
    )


def _nested(axes: Sequence[Name], body: Body) -> Body:
    for axis in reversed(axes):
        body = (Loop(axis, body),)
    return body
