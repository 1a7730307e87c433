"""A contraction's micro-kernel: one block of sums, a register tile at a time.

    for each tile of rows:
        for each tile of columns:
            tile = Σ broadcast · vectors, over the block's depth

A tile's scalars thus stay in the level-1 cache, while the vectors stream from level 2. It computes
whole tiles, and needs no masks: spare columns land in the scratch blocks' padding, and spare rows
repeat the last row.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from pullback.backends.common import axes as ax
from pullback.backends.cpu.loops import Nest, Tile
from pullback.backends.cpu.machine import Machine
from pullback.backends.cpu.schedule import shares
from pullback.backends.cpu.schedule.blocking import Blocking
from pullback.backends.cpu.schedule.regions import Region
from pullback.backends.cpu.schedule.roles import Roles
from pullback.backends.runtime.workspace import round_up
from pullback.ir import Size, sizes
from pullback.ir.kernels import MapReduce, Scalar, Store, scalars
from pullback.ir.kernels.indexing import extent, flat_index, unflatten, volume
from pullback.ir.sizes import Name

# An innermost depth loop this short, such as a row of taps, is unrolled.
_UNROLLED_DEPTH = 7
# The fewest steps in depth between two turns of fetching, and the lines that a turn may ask for.
_STRETCH = 64
_BURST = 8
# With more sums than this in a tile, the loop's own instructions hardly count.
_FEW_SUMS = 12


def micro_kernel(
    term: Scalar,
    into: Store,
    roles: Roles,
    blocking: Blocking,
    blocks: Mapping[Name, ax.Block],
    has_terms: Size,
    regions: Sequence[Region],
    machine: Machine,
) -> Nest:
    """`into` reads the sum of the terms as `Product`. Meanwhile it fetches the `regions`.

    If `has_terms` is 0 and not 1, the sum is empty.
    """
    rows, width, height = ax.inner_axes(blocks, roles.rows), blocking.width, blocking.tile_rows
    row = Name("%row", sizes.ceil_divide(volume(rows), height) * height)
    column = Name("%column", sizes.ceil_divide(blocks[roles.column].length, width) * width)
    last = volume(rows) - 1
    hidden: dict[Name, Size] = {}
    if rows and any(len(c.steps) > 1 for c in roles.broadcast.coordinates):
        # Under a window, rows share scalars. LLVM would keep those, and spill sums to make room.
        name = Name("%last", volume(rows))
        last, hidden = name.size, {name: last}
    digits = unflatten(sizes.minimum(row.size, last), list(map(extent, rows)))
    values: dict[Name, Size] = dict(zip(rows, digits, strict=True))
    (columns,) = ax.inner_axes(blocks, [roles.column])
    values[columns] = column.size
    batch = [axis for axis in roles.others if axis in roles.broadcast.axes]
    panels = [axis for axis in roles.others if axis not in batch]
    kept = [
        *ax.inner_axes(blocks, batch),
        *[row][: len(rows)],
        *ax.inner_axes(blocks, panels),
        column,
    ]
    unroll = {row: height} if rows else {}
    unroll[column] = blocking.tile_vectors
    longest = {block.inner: blocking.lengths[axis] for axis, block in blocks.items()}
    longest |= {row: math.prod(map(longest.__getitem__, rows)), column: longest[columns]}

    depth, taps = list(ax.inner_axes(blocks, roles.depth)), []
    if depth and isinstance(count := extent(depth[-1]), int) and count <= _UNROLLED_DEPTH:
        taps = [depth.pop()]
        if machine.hoists_loads:
            # Unrolled, all its loads would be held at once. So LLVM must not know its length.
            hidden[unknown := Name("%taps", count + 1)] = count
            values[taps[0]] = (tap := Name("%tap", unknown.size)).size
            taps = [tap]
        else:
            unroll = {taps[0]: count, **unroll}
    tile_count = math.prod(longest[axis] for axis in kept) / (height * width)
    lines = sum(region.lines for region in regions) / tile_count
    steps = math.prod(longest[axis] for axis in depth)
    length = round_up(int(steps * _BURST / max(lines, 1)) + 1, _STRETCH)
    if depth and regions and longest[depth[-1]] >= 2 * length:
        stretch = shares.cut(inner := depth.pop(), length)
        depth += filter(None, [stretch.outer, stretch.inner])
        values[inner] = stretch.origin + stretch.offset
        longest[stretch.outer] = -(-longest[inner] // length)

    is_even = bool(depth) and not taps and extent(depth[-1]) % 2 == 0
    if is_even and not machine.hoists_loads and height * blocking.tile_vectors <= _FEW_SUMS:
        # Two steps a pass halve the loop's own instructions.
        unroll = {depth[-1]: 2, **unroll}

    tile, turning = Tile({column: blocking.lanes}, unroll), [*kept, *depth[:-1]]
    turns = [-(-longest[axis] // tile.count(axis)) for axis in turning]
    turn = flat_index([axis.size // tile.count(axis) for axis in turning], turns)
    once = [Name("%once", has_terms)] if has_terms != 1 else []
    here = scalars.Substitution(values)
    adding = Store(into.buffer, into.index, term, "add").rewritten(here)
    return Nest(
        MapReduce((*kept, *once, *depth, *taps), (adding,)),
        tile,
        finish=None if isinstance(into.value, scalars.Product) else here.scalar(into.value),
        fetches=tuple(region.fetch(turn, math.prod(turns)) for region in regions),
        hidden=hidden,
    )
