"""A nest's axes in terms of its tile: `axis = (trip · unroll + copy) · lanes + lane`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from pullback.backends.cpu.lanes import Lanes
from pullback.backends.cpu.loops import Nest
from pullback.backends.runtime.workspace import CACHE_LINE
from pullback.ir import Size, sizes
from pullback.ir.kernels import Buffer, MapReduce, Store, scalars
from pullback.ir.kernels.axes import accesses
from pullback.ir.kernels.indexing import extent
from pullback.ir.sizes import Name

Point: TypeAlias = tuple[tuple[Name, int], ...]
"""A value for each copy's name."""

# The processor itself fetches the rest of a longer row.
_ROW_LINES = 8


class TiledAxes:
    """An axis has a trip, a copy or a lane only if that takes several values."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        kernel, tile = nest.kernel, nest.tile
        self.reduced = kernel.reduced
        self.lane_names = {a: Name(a.text + "v", n) for a, n in tile.lanes.items() if n > 1}
        self.lanes = Lanes(tuple(self.lane_names.values()))
        self.copies = {a: Name(a.text + "u", n) for a, n in tile.unroll.items() if n > 1}
        self.trips: dict[Name, Name] = {}
        self.in_bounds: dict[Name, scalars.Conditions] = {}
        positions: dict[Name, Size] = {}
        for axis in kernel.axes:
            # An extent may depend on an outer axis that the tile leaves alone.
            length, step = sizes.substitute(extent(axis), positions), tile.count(axis)
            if (count := sizes.ceil_divide(length, step)) != 1:
                self.trips[axis] = Name(axis.text + "t", count)
            trip, copy, lane = (
                names[axis].size if axis in names else 0
                for names in (self.trips, self.copies, self.lane_names)
            )
            at = positions[axis] = trip * step + copy * tile.lanes.get(axis, 1) + lane
            self.in_bounds[axis] = scalars.conditions([length - 1 - at]) if step > 1 else ()
        self.tiled = scalars.MaskedSubstitution(positions, self.in_bounds)
        self.points = self.points_of(list(self.copies))

    def points_of(self, axes: Sequence[Name]) -> list[Point]:
        names = [self.copies[axis] for axis in axes]
        ranges = [range(self.nest.tile.unroll[axis]) for axis in axes]
        return [tuple(zip(names, point, strict=True)) for point in itertools.product(*ranges)]

    def loops_of(self, axes: Iterable[Name]) -> list[Name]:
        return [self.trips[axis] for axis in axes if axis in self.trips]

    def lines_ahead(self, stores: Sequence[Store]) -> list[tuple[Buffer, Size]]:
        """An element of each cache line to prefetch: a later tile touches it, and this one not."""
        if (ahead := self.nest.prefetch) is None or ahead.axis not in self.trips:
            return []
        trip = self.trips[ahead.axis]
        later = {trip: trip.size + ahead.distance // self.nest.tile.count(ahead.axis)}
        touched = [
            (access.buffer, sizes.substitute(access.index, dict(point)))
            for access in accesses(MapReduce((), tuple(stores)))
            if access.buffer in ahead.buffers and not scalars.data_in(access.index)
            for point in self.points
        ]
        own = set(self._lines(touched))
        wanted = self._lines((buffer, sizes.substitute(at, later)) for buffer, at in touched)
        return [line for line in dict.fromkeys(wanted) if line not in own]

    def later(self, trip: Name) -> scalars.Substitution:
        """The trip to prefetch rows for. It must exist, since their numbers are read."""
        steps = self.nest.prefetch.distance if self.nest.prefetch else 0
        return scalars.Substitution({trip: sizes.minimum(trip.size + steps, extent(trip) - 1)})

    def rows_ahead(
        self, stores: Sequence[Store], trip: Name, inner: Sequence[Name]
    ) -> list[tuple[Buffer, Size]]:
        """The first cache lines of the rows that a later trip picks, for its inner loops."""
        if (ahead := self.nest.prefetch) is None or self.trips.get(ahead.axis) != trip:
            return []
        counts = [n if isinstance(n := extent(x), int) else 1 for x in inner]
        firsts = itertools.islice(itertools.product(*map(range, counts)), 2 * _ROW_LINES)
        tiles = [
            scalars.Substitution(dict([*zip(inner, trips, strict=True), *point]))
            for trips, point in itertools.product(firsts, self.points)
        ]
        lines: list[tuple[Buffer, Size]] = []
        for access in accesses(MapReduce((), tuple(stores))):
            picks = {name for key in scalars.data_in(access.index) for name in key.names}
            if access.buffer in ahead.buffers and trip in picks and picks.isdisjoint(inner):
                index = self.later(trip).size(access.index)
                row = self._lines((access.buffer, tile.size(index)) for tile in tiles)
                lines += list(dict.fromkeys(row))[:_ROW_LINES]
        return lines

    def _lines(self, places: Iterable[tuple[Buffer, Size]]) -> Iterator[tuple[Buffer, Size]]:
        for buffer, index in places:
            spread, per_line = self.lanes.spread(index), CACHE_LINE // buffer.dtype.itemsize
            if spread.varying == 0:
                start = spread.base - sizes.terms_of(spread.base).get((), 0) % per_line
                for line in dict.fromkeys(offset // per_line for offset in spread.offsets):
                    yield buffer, start + line * per_line
