"""Lay a map's small operands out for its lanes.

A depthwise filter is stored tap by tap within each channel, while the vectors run along channels.
Copying so small an operand first costs next to nothing, and turns its gathers into plain loads.
"""

from __future__ import annotations

from collections import defaultdict

from pullback.backends.cpu.loops import Tile
from pullback.backends.cpu.schedule.context import Context
from pullback.ir import Size, sizes
from pullback.ir.kernels import Buffer, Load, MapReduce, Store, scalars
from pullback.ir.kernels.axes import redirected
from pullback.ir.kernels.indexing import axes_in, dense_index, volume
from pullback.ir.sizes import Name

# An operand is small if the kernel reads each of its elements this many times.
_REUSE = 32


def small_loads(kernel: MapReduce, context: Context) -> list[Load]:
    points = context.volume(kernel.axes)
    return [
        load
        for load in kernel.loads
        if not load.when and not scalars.data_in(load.index) and load.buffer not in kernel.writes
        if _REUSE * context.volume(axes_in(load.index)) <= points
    ]


def laid_out(kernel: MapReduce, tile: Tile, context: Context) -> tuple[list[MapReduce], MapReduce]:
    """The copies to make first, and the kernel that reads them."""
    groups: dict[tuple[Buffer, Size], dict[int, Load]] = defaultdict(dict)
    for load in small_loads(kernel, context):
        offset = sizes.terms_of(load.index).get((), 0)
        groups[load.buffer, load.index - offset][offset] = load
    copies: list[MapReduce] = []
    places: dict[Load | Store, tuple[Buffer, Size]] = {}
    for (buffer, index), loads in groups.items():
        lanes = [axis for axis in tile.lanes if axis in axes_in(index)]
        dense = dense_index(lanes)
        if all(sizes.slope(index, axis) == sizes.slope(dense, axis) for axis in lanes):
            continue
        others = [axis for axis in kernel.axes if axis in axes_in(index) and axis not in lanes]
        # Loads that differ by a constant, such as unrolled taps, share a copy with an axis for it.
        runs = [range(min(loads), max(loads) + 1)]
        if len(runs[0]) > 4 * len(loads):
            runs = [range(offset, offset + 1) for offset in loads]
        for run in runs:
            step = Name("%offset", len(run))
            axes = (step, *others, *lanes)
            copy = Buffer(f"{buffer}.lanes{len(copies)}", buffer.dtype, volume(axes))
            at = dense_index(axes)
            element = Load(buffer, index + run.start + step.size, ())
            copies.append(MapReduce(axes, (Store(copy, at, element),)))
            for offset in loads.keys() & run:
                places[loads[offset]] = copy, sizes.substitute(at, {step: offset - run.start})
    return copies, redirected(kernel, places)
