"""Maps and reductions: cut the loops into tasks, each a run of neighbouring memory.

A long reduction is a tree. Each task reduces one short stretch into a partial result, and a second
kernel reduces those. The tree's shape follows from the geometry alone, so results are accurate,
and the same on any number of threads.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from pullback.backends.common import axes as ax
from pullback.backends.cpu.loops import Nest, ScheduledKernel, Tile
from pullback.backends.cpu.schedule import small_operands, tiles
from pullback.backends.cpu.schedule.context import Context
from pullback.backends.cpu.schedule.prefetch import prefetching
from pullback.backends.runtime.workspace import round_up
from pullback.ir.kernels import Buffer, Load, MapReduce
from pullback.ir.kernels.indexing import dense_index, extent, volume
from pullback.ir.sizes import Name

# How many terms one accumulator takes before it is handed to the next level of the tree.
_TERMS_PER_SUM = 256
# A reducing task spans at least this many results, so that it reads whole rows.
_RESULTS_PER_TASK = 256
# A task takes fewer points if each has more operations than this, by up to that factor.
_LIGHT_POINT, _HEAVIEST = 16, 8


def schedule_map_reduce(
    kernel: MapReduce, context: Context, level: int = 0
) -> list[ScheduledKernel]:
    kernel = tiles.normalized(kernel, context)
    tile = tiles.choose_tile(kernel, context, movable=small_operands.small_loads(kernel, context))
    copies, kernel = small_operands.laid_out(kernel, tile, context)
    before = [scheduled for copy in copies for scheduled in schedule_map_reduce(copy, context)]
    return [*before, *_kernels(kernel, tile, context, level)]


def _kernels(kernel: MapReduce, tile: Tile, context: Context, level: int) -> list[ScheduledKernel]:
    reduced = kernel.reduced
    kept = [axis for axis in kernel.axes if axis not in reduced]
    most_terms = _TERMS_PER_SUM * (tile.width if set(tile.lanes) <= set(reduced) else 1)
    terms = context.volume(reduced)
    # The first level cuts even a typically short sum if nothing bounds its length.
    is_tree = terms > 2 * most_terms or (level == 0 and not isinstance(volume(reduced), int))
    weight = min(max(tiles.operations(kernel) // _LIGHT_POINT, 1), _HEAVIEST)
    results = context.config.points_per_task // (min(terms, most_terms) * weight)
    if reduced and tile.lanes and set(tile.lanes) <= set(kept):
        results = max(results, _RESULTS_PER_TASK * _unrolled_whole(kept, tile))
    blocks = blocks_of(kept, tile, results, context)
    if not is_tree:
        return [
            in_blocks(
                kernel, tile, blocks | {axis: ax.cut(axis, None) for axis in reduced}, context
            )
        ]
    blocks |= blocks_of(reduced, tile, most_terms, context)
    first, second = _in_two_levels(kernel, tile, blocks)
    return [
        in_blocks(first, tile, blocks, context),
        *schedule_map_reduce(second, context, level + 1),
    ]


def blocks_of(
    axes: Sequence[Name], tile: Tile, points: int, context: Context
) -> dict[Name, ax.Block]:
    """Blocks of whole tiles and about `points` points, filled from the innermost axis outwards."""
    blocks = {}
    room = points
    for axis in axes:
        room //= tile.count(axis)
    for axis in reversed(axes):
        step = tile.count(axis)
        available = -(-context.extent(axis) // step)
        if isinstance(extent(axis), int):
            taken = (
                available if available <= room * 3 // 2 else _even_share(available, max(room, 1))
            )
        else:
            taken = max(room, 1)
        blocks[axis] = ax.cut(axis, taken * step)
        room //= min(taken, available)
    return blocks


def _even_share(count: int, most: int) -> int:
    """A divisor of `count` not far below `most`, or else the share that leaves the least over."""
    divisors = [d for d in range(most, most // 2, -1) if count % d == 0]
    return divisors[0] if divisors else -(-count // (round_up(count, most) // most))


def _unrolled_whole(axes: Sequence[Name], tile: Tile) -> int:
    whole = [a for a in axes if a not in tile.lanes and tile.count(a) == extent(a)]
    return int(volume(whole))


def in_blocks(
    kernel: MapReduce,
    tile: Tile,
    blocks: Mapping[Name, ax.Block],
    context: Context,
    joins: str | None = None,
) -> ScheduledKernel:
    def moved(counts: Mapping[Name, int]) -> dict[Name, int]:
        return {blocks[axis].inner or axis: count for axis, count in counts.items()}

    local = kernel.reindexed(ax.inner_axes(blocks, kernel.axes), ax.within(blocks))
    across = blocks[tile.across].inner if tile.across else None
    body = Nest(local, Tile(moved(tile.lanes), moved(tile.unroll), across), joins)
    body = dataclasses.replace(body, sweeps=tiles.sweeps(kernel, tile, context))
    return ScheduledKernel(
        ax.outer_axes(blocks, kernel.axes), (prefetching(body, context),), f"tiles of {tile}"
    )


def _in_two_levels(
    kernel: MapReduce, tile: Tile, blocks: Mapping[Name, ax.Block]
) -> tuple[MapReduce, MapReduce]:
    """The kernel with its reductions redirected to one row per block, and the sum of the rows."""
    kept = [axis for axis in kernel.kept if axis not in tile.lanes]
    kept += [axis for axis in tile.lanes if axis not in kernel.reduced]
    cuts = ax.outer_axes(blocks, kernel.reduced)
    part = Name("%part" + "".join(a.text[1:] for a in cuts), volume(cuts))
    column = dense_index(kept)
    row = dense_index(cuts)
    first, second = [], []
    for store in kernel.stores:
        if store.combine is None:
            first.append(store)
            continue
        partial = Buffer(f"{store.buffer}.partial", store.buffer.dtype, volume([part, *kept]))
        first.append(dataclasses.replace(store, buffer=partial, index=row * volume(kept) + column))
        term = Load(partial, part.size * volume(kept) + column, ())
        second.append(dataclasses.replace(store, value=term))
    return MapReduce(kernel.axes, tuple(first)), MapReduce((part, *kept), tuple(second))
