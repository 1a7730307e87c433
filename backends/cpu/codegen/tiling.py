"""A nest's axes in terms of its tile: `axis = (trip · unroll + copy) · lanes + lane`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from pullback.backends.cpu.lanes import Lanes
from pullback.backends.cpu.loops import Nest
from pullback.ir import Size, sizes
from pullback.ir.kernels import scalars
from pullback.ir.kernels.indexing import extent
from pullback.ir.sizes import Name

Point: TypeAlias = tuple[tuple[Name, int], ...]
"""A value for each copy's name."""


class Tiling:
    """An axis has a trip, a copy or a lane only if that takes several values."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        kernel, tile = nest.kernel, nest.tile
        self.reduced = kernel.reduced
        self.kept = [axis for axis in kernel.axes if axis not in kernel.reduced]
        self.lane_names = {a: Name(a.text + "v", n) for a, n in tile.lanes.items() if n > 1}
        self.lanes = Lanes(list(self.lane_names.values()))
        self.copies = {a: Name(a.text + "u", n) for a, n in tile.unroll.items() if n > 1}
        counts = {axis: sizes.ceil_divide(extent(axis), tile.count(axis)) for axis in kernel.axes}
        self.trips = {a: Name(a.text + "t", n) for a, n in counts.items() if n != 1}
        positions: dict[Name, Size] = {}
        for axis in kernel.axes:
            trip, copy, lane = (
                names[axis].size if axis in names else 0
                for names in (self.trips, self.copies, self.lane_names)
            )
            positions[axis] = trip * tile.count(axis) + copy * tile.lanes.get(axis, 1) + lane
        self.in_bounds = {
            axis: scalars.conditions([extent(axis) - 1 - positions[axis]] * (tile.count(axis) > 1))
            for axis in kernel.axes
        }
        self.tiled = scalars.MaskedSubstitution(positions, self.in_bounds)
        self.points = self.points_of(list(self.copies))

    def points_of(self, axes: Sequence[Name]) -> list[Point]:
        names = [self.copies[axis] for axis in axes]
        ranges = [range(self.nest.tile.unroll[axis]) for axis in axes]
        return [tuple(zip(names, point, strict=True)) for point in itertools.product(*ranges)]

    def loops_of(self, axes: Iterable[Name]) -> list[Name]:
        return [self.trips[axis] for axis in axes if axis in self.trips]
