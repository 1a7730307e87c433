"""Maps: neighbouring threads take neighbouring elements, so that a warp's accesses coalesce.

Where a load runs across the stores, no order suits both. A square tile is then read along the
load into shared memory, and read back along the stores.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from pullback.backends.gpu.hardware import Context
from pullback.backends.gpu.schedule import grid
from pullback.backends.gpu.threads import Assign, Barrier, Loop, Shared, ThreadProgram, at, unrolled
from pullback.ir import Size, sizes
from pullback.ir.kernels import Load, MapReduce, Scalar, Store, scalars
from pullback.ir.kernels.indexing import axes_in, extent
from pullback.ir.sizes import Name

# Several points for each thread keep more loads in flight.
_MOST_POINTS = 4
_LARGEST_UNROLLED = 128
_TILE = 32
# With this pitch, a tile's column is spread over all banks of shared memory.
_PITCH = _TILE + 1


def schedule_map(kernel: MapReduce, context: Context) -> ThreadProgram:
    stores = tuple(dataclasses.replace(store, combine=None) for store in kernel.stores)
    kernel = grid.normalized(MapReduce(kernel.axes, stores), context)
    if transposing := _transposing(kernel, context):
        return transposing
    spare = context.volume(kernel.axes) / context.gpu.capacity
    each = grid.power_of_two(spare, _LARGEST_UNROLLED / grid.weight(kernel.roots), _MOST_POINTS)
    summary = f"{each} for each thread"
    return grid.over_threads("map", summary, kernel.axes, context, Assign(kernel.stores), each=each)


def _transposing(kernel: MapReduce, context: Context) -> ThreadProgram | None:
    along = _contiguous_axis(kernel.stores[0].index, kernel.axes, context)
    crossing = {
        load: axis
        for load in kernel.loads
        if not load.children and along in axes_in(load.index)
        if (axis := _contiguous_axis(load.index, kernel.axes, context)) not in (None, along)
    }
    across = next(iter(crossing.values()), None)
    if along is None or across is None:
        return None
    room = context.gpu.shared_bytes // (_TILE * _PITCH * 8)
    staged = [load for load, axis in crossing.items() if axis == across][:room]
    tiles = {x: Shared(f"tile{i}", x.dtype, _TILE * _PITCH) for i, x in enumerate(staged)}
    corners = {a: Name(f"{a.text}o", sizes.ceil_divide(extent(a), _TILE)) for a in (across, along)}
    outer = [*(axis for axis in kernel.axes if axis not in corners), *corners.values()]
    turn, thread = Name("%turn", _TILE * _TILE // context.threads), context.thread
    row, column = (turn.size * context.threads + thread) // _TILE, thread % _TILE

    def sweep(slow: Name, fast: Name, stores: Sequence[Store]) -> Loop:
        inner = at([fast], corners[fast].size * _TILE + column, Assign(tuple(stores)))
        return unrolled(turn, at([slow], corners[slow].size * _TILE + row, inner))

    turned: dict[Scalar, Scalar] = {x: Load(t, column * _PITCH + row, ()) for x, t in tiles.items()}
    rewriter = scalars.Rewriter(on_scalar=lambda scalar: turned.get(scalar, scalar))
    stash = sweep(along, across, [Store(t, row * _PITCH + column, x) for x, t in tiles.items()])
    finish = sweep(across, along, kernel.rewritten(rewriter).stores)
    summary = f"transposing tiles of {_TILE}×{_TILE}"
    return grid.over_blocks("transpose", summary, outer, stash, Barrier(), finish)


def _contiguous_axis(index: Size, axes: Sequence[Name], context: Context) -> Name | None:
    """The axis that walks neighbouring elements, if it is long enough to fill half a tile."""
    found = (a for a in axes if abs(context.stride(index, a)) == 1)
    return next((axis for axis in found if 2 * context.extent(axis) >= _TILE), None)
