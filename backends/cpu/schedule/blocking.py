"""Choose a contraction's register tile and cache blocks, by a model of its cycles.

A task packs a block of the vectors, and multiplies its share of the blocks of rows by it. Larger
blocks and shares pack each element fewer times; smaller ones fit the cache and leave fewer cores
idle at the end. Nothing is timed, so the same geometry always gets the same schedule.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pullback.backends.cpu.schedule.context import Context
from pullback.backends.cpu.schedule.operands import Coordinate, Side
from pullback.backends.cpu.schedule.roles import NEAR_BYTES, Roles
from pullback.backends.runtime.workspace import CACHE_LINE, round_up
from pullback.ir.kernels.indexing import extent
from pullback.ir.kernels.strips import LEVELS
from pullback.ir.sizes import Name

# Cycles for a cache line: to copy it, to transpose it, and to have it come from beyond level 2.
_COPY = 6.0
_TRANSPOSE = 10.0
_SPILL = 3.0
# The share of that which is left for scalars that are read in place.
_IN_PLACE = 0.3
# To start on a new run of memory, on a register tile, and on a block.
_NEW_RUN = 40.0
_NEW_TILE = 25.0
_NEW_BLOCK = 200.0
# For one operation on a vector.
_OPERATION = 0.5
# Level 2 cannot quite feed a line of scalars a step besides the vectors, if level 1 lacks both.
_LEVEL_ONE_BYTES = 30 * 1024
_FROM_LEVEL_TWO = 1.2
# Scalars that lie along the depth take only a few bytes a step from there.
_DEEP_TILE = 1.03
# A task's sums may be this many times as large as the level-2 cache.
_MOST_SUMS = 2
_SHARES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 1024, 4096)
# Each row of a tile needs an address register.
_TALLEST_TILE = 8
# Tiles of other widths than the usual one ask more of the caches.
_ODD_TILE = 1.06
# A batch of one may later be large, and a tile of four rows takes no longer than one row's latency.
_SHORTEST_NAMED = 8
_PARTS = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Blocking:
    lengths: Mapping[Name, int]
    parts: int
    """Tasks that share one block of the result, each summing over a stretch of the depth."""
    share: int
    """The most blocks of rows in one task."""
    tasks: int | None
    """Their typical number, if threads share them."""
    tile_rows: int
    tile_vectors: int
    lanes: int
    cycles: float

    @property
    def width(self) -> int:
        return self.tile_vectors * self.lanes


class Model:
    def __init__(self, roles: Roles, context: Context, is_shared: bool = True) -> None:
        """`is_shared` says whether several threads will share the blocks."""
        self.roles, self.context, self._is_shared = roles, context, is_shared
        dtype = roles.vectors.value.dtype
        self.itemsize, self.full_lanes = dtype.itemsize, context.machine.lanes(dtype)
        self.results = (*roles.others, *roles.rows, roles.column)
        self.extents = {axis: context.extent(axis) for axis in (*self.results, *roles.depth)}
        for side in (roles.rows, (roles.column,)):
            if named := [axis for axis in side if not isinstance(extent(axis), int)]:
                self.extents[named[0]] *= -(-_SHORTEST_NAMED // context.volume(side))
        columns = self.extents[roles.column]
        self.lanes = self.full_lanes
        if isinstance(extent(roles.column), int):
            self.lanes = min(self.lanes, 1 << (columns - 1).bit_length())
        widest = max(context.machine.widest_tile - context.config.narrowing, 1)
        # With AVX2, a tile of 4×3 just fits. It is for columns that 6×2 would pad.
        widths = [*range(widest, 0, -1), *([3] if context.machine.level == 3 else [])]
        rows = math.prod(self.extents[axis] for axis in roles.rows)

        def cycles(vectors: int) -> float:
            step = self._best_rows(rows, vectors)[1] * (1 if vectors == widest else _ODD_TILE)
            return round_up(columns, vectors * self.lanes) / vectors * step

        self.tile_vectors = min(widths, key=cycles)
        self._is_in_panels = roles.lies_in_panels(self.tile_vectors * self.lanes)
        fits = context.volume(roles.vectors.axes) * self.itemsize <= context.machine.cache_bytes
        self._are_vectors_at_hand = self._is_in_panels and fits
        self._along = None if roles.reads_in_place else roles.packed_along
        self._step_bytes = self._crowding()
        # Threads mostly take whole strips alone, and then a kernel's tasks run in turn.
        is_in_strip = any(start.text in context.typical_sizes for start, _ in LEVELS)
        has_team = is_shared and context.machine.has_threads
        self._idling = 0 if not has_team else 0.3 if is_in_strip else 1
        self._ladders = {axis: self._ladder(axis) for axis in self.extents}
        self._whole = {
            c.name: c.reach(self.extents)
            for c in (*roles.broadcast.coordinates, *roles.vectors.coordinates, *roles.result)
        }

    def _crowding(self) -> int:
        """If each step in depth takes a new line of scalars, the level-1 cache that it claims."""
        roles, side = self.roles, self.roles.broadcast
        step = int(min(map(side.stride, roles.depth), default=0)) * self.itemsize
        if not roles.reads_in_place or not CACHE_LINE <= step <= NEAR_BYTES:
            return 0
        # At an even distance, the lines reach only some of its sets.
        return max(math.gcd(step, 4096), min(step, NEAR_BYTES // 2))

    def rough_cycles(self) -> float:
        """With no regard for the cache or for idle cores: no blocking takes fewer."""
        whole = {axis: ladder[0] for axis, ladder in self._ladders.items()}
        return self._priced(whole, 1, 1, ideal=True).cycles

    def best(self) -> Blocking:
        """Walk downhill from one block for everything, moving one or two lengths at a time."""
        axes = list(self.extents)
        # With no vectors to keep near, each block of rows can be a task.
        shares = _SHARES[-1:] if self._are_vectors_at_hand else _SHARES
        ladders = [*self._ladders.values(), shares, _PARTS if self._is_shared else (1,)]
        priced: dict[tuple[int, ...], Blocking] = {}

        def price(rungs: tuple[int, ...]) -> float:
            if rungs not in priced:
                *lengths, count, parts = (
                    ladder[r] for ladder, r in zip(ladders, rungs, strict=True)
                )
                priced[rungs] = self._priced(dict(zip(axes, lengths, strict=True)), count, parts)
            return priced[rungs].cycles

        def moves(rungs: tuple[int, ...], steps: Sequence[int]) -> Iterator[tuple[int, ...]]:
            for (i, rung), step in itertools.product(enumerate(rungs), steps):
                if 0 <= rung + step < len(ladders[i]):
                    yield (*rungs[:i], rung + step, *rungs[i + 1 :])

        here = (0,) * len(ladders)
        while True:
            step = min([here, *moves(here, (-2, -1, 1, 2))], key=price)
            if step == here:
                trades = [trade for move in moves(here, (1,)) for trade in moves(move, (-1, 1))]
                step = min([here, *trades], key=price)
            if step == here:
                return priced[here]
            here = step

    def _ladder(self, axis: Name) -> list[int]:
        """Block lengths worth trying, longest first: divisors, and halvings to fill the gaps."""
        whole, unit = self.extents[axis], 1
        if axis == self.roles.column:
            unit = self.tile_vectors * self.lanes
            whole = round_up(whole, unit)
        elif axis in self.roles.rows:
            # Whole tiles of the micro-kernel, and of a nest that transposes.
            unit = math.lcm(self._tallest(self.tile_vectors), self.full_lanes)
            unit = unit if whole > 2 * unit else 1
        elif axis in self.roles.depth and whole > 8 * self.full_lanes:
            unit = self.full_lanes
        period, least = self.roles.periods.get(axis, 1), unit if axis == self.roles.column else 1
        if period > 1 and whole % math.lcm(period, least) == 0:
            aligned = (d for d in _divisors(whole) if math.gcd(d, period) in (d, period))
            return [length for length in aligned if length % least == 0]
        ladder = [-(-whole // unit)]
        divisors = _divisors(ladder[0])
        while (last := ladder[-1]) > 1:
            near = [d for d in divisors if last // 3 < d <= last * 4 // 5]
            ladder.append(max(near, default=-(-last // 2)))
        return [min(length * unit, whole) for length in ladder]

    def _best_rows(self, rows: int, vectors: int) -> tuple[int, float]:
        """The tile height for a block of `rows`, and the cycles of one step in depth over it."""

        def cycles(height: int) -> float:
            # Two multiply-adds and two loads a cycle, four cycles of latency, and a little loop.
            step = max(height * vectors / 2, (height + vectors) * 0.6, 4.5) + 0.3
            return -(-rows // height) * step

        height = min(range(min(self._tallest(vectors), rows), 0, -1), key=cycles)
        return height, cycles(height)

    def _tallest(self, vectors: int) -> int:
        return min(self.context.machine.tallest_tile(vectors), _TALLEST_TILE)

    def _priced(
        self, lengths: dict[Name, int], shares: int, parts: int, ideal: bool = False
    ) -> Blocking:
        roles, cache = self.roles, self.context.machine.cache_bytes / self.itemsize

        def size(axes: Sequence[Name]) -> int:
            return math.prod(lengths[axis] for axis in axes)

        def count(axes: Sequence[Name]) -> int:
            return math.prod(-(-self.extents[axis] // lengths[axis]) for axis in axes)

        def worth(axes: Sequence[Name]) -> float:
            """In whole blocks. A short last one costs only as much as it holds."""
            return math.prod(self._ladders[axis][0] / lengths[axis] for axis in axes)

        share = -(-count(roles.rows) // shares)
        shares, steps = -(-count(roles.rows) // share), -(-count(roles.depth) // parts)
        tasks = count((*roles.others, roles.column)) * shares * parts
        rows, panels = size(roles.rows), lengths[roles.column] // (self.tile_vectors * self.lanes)
        height, step = self._best_rows(rows, self.tile_vectors)
        if not ideal:
            own = [axis for axis in self.results if axis not in roles.broadcast.axes]
            step *= self._slowdown(height, size(own), size(roles.depth))
        entering = -(-rows // height) * (_NEW_TILE + height * self.tile_vectors)
        block = size(roles.others) * panels * (step * size(roles.depth) + entering)
        broadcast, scalars_cost = self._packing(roles.broadcast, lengths, self._along)
        vectors, vectors_cost = self._packing(roles.vectors, lengths, roles.column)
        sums, sums_cost = self._transfer(roles.result, lengths, roles.column)
        block += scalars_cost * (_IN_PLACE if roles.reads_in_place else 1)
        if self._is_in_panels:
            vectors_cost *= 0 if self._are_vectors_at_hand else 0.2
        block += vectors_cost * shares / worth(roles.rows)
        waiting = share * sums / cache if steps > 1 else 0
        if waiting > 0.25:
            block += sums * self.itemsize / CACHE_LINE * _SPILL
        finishing = sums_cost * (1 if parts == 1 else 3 * parts)
        cycles = worth(self.results) * (worth(roles.depth) * block + finishing)
        if not isinstance(extent(roles.column), int):
            # At other sizes than the typical one, half a tile is spare on average.
            cycles *= 1 + self.tile_vectors * self.lanes / 2 / self.extents[roles.column]
        cycles += count(self.results) * steps * parts * _NEW_BLOCK
        if not ideal:
            filled = (broadcast + vectors + sums) / cache / self.context.config.cache_share
            cycles *= max(filled, 1) ** 0.5 * max(waiting / _MOST_SUMS, 1)
            # A pair of cores loses part of a task at the end, and more cores need more blocks.
            busy = tasks * min(count(roles.depth) / parts, 1)
            cycles *= 1 + self._idling * ((1 if tasks % 2 else 0.5) + 0.5 / share) / busy
            # A launch for the parts, and loops for the shares, have to be compiled too.
            cycles *= 1 + 0.03 * (parts > 1) + 0.002 * (share > 1)
        tile = height, self.tile_vectors, self.lanes
        return Blocking(lengths, parts, share, tasks if self._is_shared else None, *tile, cycles)

    def _slowdown(self, height: int, columns: int, depth: int) -> float:
        """Of a step in depth, where a tile's scalars do not stay in the level-1 cache."""
        if self._step_bytes:
            claimed = depth * (self._step_bytes + columns * self.itemsize)
            return _FROM_LEVEL_TWO if claimed > _LEVEL_ONE_BYTES else 1
        return _DEEP_TILE if height * depth * self.itemsize > _LEVEL_ONE_BYTES * 2 / 3 else 1

    def _packing(
        self, side: Side, lengths: Mapping[Name, int], lanes: Name | None
    ) -> tuple[int, float]:
        elements, cycles = self._transfer(side.coordinates, lengths, lanes)
        return elements, cycles + elements / self.full_lanes * side.operations * _OPERATION

    def _transfer(
        self, coordinates: Sequence[Coordinate], lengths: Mapping[Name, int], lanes: Name | None
    ) -> tuple[int, float]:
        """A block's elements, and the cycles to move them between memory and scratch."""
        elements = run = 1
        is_unbroken = True
        for coordinate in reversed(coordinates):
            reach = coordinate.reach(lengths)
            elements *= reach
            run *= reach if is_unbroken else 1
            is_unbroken &= reach >= self._whole[coordinate.name]
        is_turned = lanes is not None and lanes not in coordinates[-1].steps
        per_line = _TRANSPOSE if is_turned else _COPY
        return elements, elements * (per_line * self.itemsize / CACHE_LINE + _NEW_RUN / run)


def _divisors(count: int) -> list[int]:
    """The largest first."""
    small = [d for d in range(1, math.isqrt(count) + 1) if count % d == 0]
    return sorted({*small, *(count // d for d in small)}, reverse=True)
