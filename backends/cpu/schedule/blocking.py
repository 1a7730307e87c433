"""Choose a contraction's register tile and cache blocks, by a model of its cycles.

A task packs one block of each operand, multiplies them into a block of sums, and runs the epilogue
on it. Larger blocks pack each element fewer times; smaller ones fit the cache and leave fewer cores
idle at the end. Nothing is timed, so the same geometry always gets the same schedule.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pullback.backends.cpu.schedule.context import Context
from pullback.backends.cpu.schedule.operands import Coordinate, Side
from pullback.backends.runtime.workspace import round_up
from pullback.ir.kernels.indexing import extent
from pullback.ir.sizes import Name

# Cycles: per vector copied, per vector transposed, to start on a new run of memory, and to enter
# and leave the micro-kernel.
_COPY = 3.0
_TRANSPOSE = 6.0
_NEW_RUN = 30.0
_NEW_TILE = 40.0
# Each row of a tile needs an address register.
_TALLEST_TILE = 8
_PARTS = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Roles:
    """The axes of `sums[row, column] += broadcast[row, depth] * vectors[depth, column]`."""

    broadcast: Side
    vectors: Side
    column: Name
    rows: tuple[Name, ...]
    others: tuple[Name, ...]
    """Axes of the result that are simply looped over: groups, say."""
    depth: tuple[Name, ...]
    result: tuple[Coordinate, ...]
    """The result's axes, in the order that the epilogue stores them."""

    @property
    def reads_in_place(self) -> bool:
        """Whether scalars can be broadcast straight from their source."""
        side = self.broadcast
        along = (*self.depth, *self.rows) if side.is_laid_out else self.depth
        return side.is_plain and any(side.stride(axis) == 1 for axis in along)

    def is_one_panel(self, width: int) -> bool:
        """Whether the vectors already lie as well as packing would lay them."""
        side = self.vectors
        is_contiguous = side.is_plain and side.stride(self.column) == 1
        is_forwards = all(coordinate.stride > 0 for coordinate in side.coordinates)
        return is_contiguous and is_forwards and side.is_laid_out and extent(self.column) == width


@dataclass(frozen=True)
class Blocking:
    lengths: Mapping[Name, int]
    parts: int
    """Tasks that share one block of the result, each summing over a stretch of the depth."""
    tile_rows: int
    tile_vectors: int
    lanes: int
    cycles: float


class Model:
    def __init__(self, roles: Roles, context: Context, is_shared: bool = True) -> None:
        """`is_shared` says whether several threads will share the blocks."""
        self.roles, self.context, self._is_shared = roles, context, is_shared
        dtype = roles.vectors.value.dtype
        self.itemsize, self.full_lanes = dtype.itemsize, context.machine.lanes(dtype)
        self.results = (*roles.others, *roles.rows, roles.column)
        self.extents = {axis: context.extent(axis) for axis in (*self.results, *roles.depth)}
        columns = self.extents[roles.column]
        self.lanes = self.full_lanes
        if isinstance(extent(roles.column), int):
            self.lanes = min(self.lanes, 1 << (columns - 1).bit_length())
        widest = max(context.machine.widest_tile - context.config.narrowing, 1)
        rows = math.prod(self.extents[axis] for axis in roles.rows)
        self.tile_vectors = min(
            range(widest, 0, -1),
            key=lambda v: round_up(columns, v * self.lanes) / v * self._best_rows(rows, v)[1],
        )
        self._is_one_panel = roles.is_one_panel(self.tile_vectors * self.lanes)
        self._whole = {
            c.name: c.reach(self.extents)
            for c in (*roles.broadcast.coordinates, *roles.vectors.coordinates, *roles.result)
        }

    def rough_cycles(self) -> float:
        """With no regard for the cache: enough to choose between roles."""
        return self._priced(self._whole_lengths(), 1, ideal=True).cycles

    def best(self) -> Blocking:
        """Walk downhill from one block for everything, moving one or two lengths at a time."""
        axes = list(self.extents)
        ladders = [*(self._ladder(axis) for axis in axes), _PARTS if self._is_shared else (1,)]
        priced: dict[tuple[int, ...], Blocking] = {}

        def price(rungs: tuple[int, ...]) -> float:
            if rungs not in priced:
                *lengths, parts = (ladder[r] for ladder, r in zip(ladders, rungs, strict=True))
                priced[rungs] = self._priced(dict(zip(axes, lengths, strict=True)), parts)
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

    def _whole_lengths(self) -> dict[Name, int]:
        return {axis: self._ladder(axis)[0] for axis in self.extents}

    def _ladder(self, axis: Name) -> list[int]:
        """Block lengths worth trying, longest first: divisors, and halvings to fill the gaps."""
        unit = self.tile_vectors * self.lanes if axis == self.roles.column else 1
        count = -(-self.extents[axis] // unit)
        small = [d for d in range(1, math.isqrt(count) + 1) if count % d == 0]
        divisors = {*small, *(count // d for d in small)}
        ladder = [count]
        while (last := ladder[-1]) > 1:
            near = [d for d in divisors if last // 3 < d <= last * 4 // 5]
            ladder.append(max(near, default=-(-last // 2)))
        return [length * unit for length in ladder]

    def _best_rows(self, rows: int, vectors: int) -> tuple[int, float]:
        """The tile height for a block of `rows`, and the cycles of one step in depth over it."""

        def cycles(height: int) -> float:
            # Two multiply-adds and two loads a cycle, four cycles of latency, and a little loop.
            step = max(height * vectors / 2, (height + vectors) * 0.6, 4) + 0.3
            return -(-rows // height) * step

        tallest = min((self.context.machine.registers - vectors - 2) // vectors, _TALLEST_TILE)
        height = min(range(min(tallest, rows), 0, -1), key=cycles)
        return height, cycles(height)

    def _priced(self, lengths: dict[Name, int], parts: int, ideal: bool = False) -> Blocking:
        roles = self.roles

        def size(axes: Sequence[Name]) -> int:
            return math.prod(lengths[axis] for axis in axes)

        def count(axes: Sequence[Name]) -> int:
            return math.prod(-(-self.extents[axis] // lengths[axis]) for axis in axes)

        rows, panels = size(roles.rows), lengths[roles.column] // (self.tile_vectors * self.lanes)
        height, step = self._best_rows(rows, self.tile_vectors)
        entering = -(-rows // height) * (_NEW_TILE + 2 * height * self.tile_vectors)
        block = size(roles.others) * panels * (step * size(roles.depth) + entering)
        broadcast, scalars_cost = self._transfer(roles.broadcast.coordinates, lengths, None)
        vectors, vectors_cost = self._transfer(roles.vectors.coordinates, lengths, roles.column)
        sums, sums_cost = self._transfer(roles.result, lengths, roles.column)
        block += vectors_cost * (0.2 if self._is_one_panel else 1)
        block += scalars_cost * (0.5 if roles.reads_in_place else 1)

        steps = -(-count(roles.depth) // parts)
        tasks = count(self.results) * parts
        cycles = tasks * (steps * block + sums_cost * (1 if parts == 1 else 3))
        if not ideal:
            filled = (broadcast + vectors + sums) * self.itemsize / self.context.machine.cache_bytes
            cycles *= max(filled / self.context.config.cache_share, 1) ** 0.5
            # On average, half a task's time is lost on each of a few cores at the end.
            cycles *= 1 + self._is_shared / tasks
        return Blocking(lengths, parts, height, self.tile_vectors, self.lanes, cycles)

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
        per_vector = _TRANSPOSE if is_turned else _COPY
        return elements, elements * (per_vector / self.full_lanes + _NEW_RUN / run)
