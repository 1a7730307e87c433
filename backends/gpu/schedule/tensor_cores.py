"""A contraction's matrix product on tensor cores, fed through a ring of tiles in shared memory.

    start the copies for the first steps
    for each step:
        wait for its copies; barrier
        sums += left tile × right tile
        start the copies for a later step, into the stage that the last one has freed
    for each band of rows:
        sums -> shared memory; barrier
        epilogue, along the rows

An operand with a load hook is only one step ahead, and waits in registers. The epilogue goes
through shared memory because a lane holds only pairs of neighbours, which would not coalesce.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from pullback.backends.gpu import threads
from pullback.backends.gpu.hardware import (
    CACHE_BYTES,
    LAUNCH_TIME,
    MMA_BYTES,
    SHARED_BYTES,
    Context,
    Mma,
)
from pullback.backends.gpu.schedule import grid, staging, tiling
from pullback.backends.gpu.schedule.products import TensorSums
from pullback.backends.gpu.schedule.tiles import Tile
from pullback.backends.gpu.schedule.tiling import Matrices, Side
from pullback.backends.gpu.threads import Barrier, Body, Loop, ThreadProgram, at, unrolled
from pullback.ir import Size, sizes
from pullback.ir.kernels import Store, scalars
from pullback.ir.kernels.indexing import extent, volume
from pullback.ir.sizes import Name
from pullback.ir.types import FLOAT32

THINNEST = 8
"""With fewer rows, columns or terms, most of each instruction would multiply zeros."""

_WARP_SIDES = (64, 32, 16)
_STAGES = 4
# The operands' tiles are of no more use when the results need theirs.
_MULTIPLYING, _FINISHING = 1, 2

# These add to the model in hardware.py.
_PASS_BYTES = 16  # a cycle, of what is only partly in the cache
_MEMORY_LATENCY = 600
# How much longer than an asynchronous copy each load of a hook takes.
_WIDE_LOAD, _SCALAR_LOAD = 2, 6


@dataclass(frozen=True)
class WarpTiles:
    mma: Mma
    rows: int
    """Of the block, as are `columns` and the `terms` of a step."""
    columns: int
    terms: int
    across: int
    """The warps that stand side by side."""
    stages: int
    parts: int
    """The blocks that share one sum."""

    def __str__(self) -> str:
        split = f", the sum in {self.parts} parts" if self.parts > 1 else ""
        tiles = f"tiles of {self.rows}×{self.columns}×{self.terms}"
        return f"{tiles} on tensor cores in {self.mma.name}{split}"


def is_thick(matrices: Matrices, context: Context) -> bool:
    groups = matrices.rows.axes, matrices.columns.axes, matrices.summed
    return min(map(context.volume, groups)) >= THINNEST


def choose_tile(matrices: Matrices, mma: Mma, context: Context) -> WarpTiles:
    times = _times(matrices, mma, context)
    return min(times, key=times.__getitem__)


def least_time(matrices: Matrices, mma: Mma, context: Context) -> float:
    return min(_times(matrices, mma, context).values())


def pass_time(traffic: int, context: Context) -> float:
    """Of a launch that only moves so many bytes."""
    return LAUNCH_TIME + traffic / (_PASS_BYTES * context.gpu.processors)


def _times(matrices: Matrices, mma: Mma, context: Context) -> dict[WarpTiles, float]:
    """Each tile that fits, and when a simple model of the GPU has finished with it."""
    gpu, itemsize, sides = context.gpu, mma.dtype.itemsize, (matrices.rows, matrices.columns)
    warps, (batch, m, n, k) = context.threads // gpu.warp, matrices.volumes(context)
    efforts = [_effort(side, matrices.summed, mma, context) for side in sides]
    is_async = efforts == [1, 1]

    def candidate(across: int, height: int, width: int, parts: int) -> WarpTiles:
        rows, columns = warps // across * height, across * width
        # Small tiles take longer steps, to have as much work between two barriers.
        terms = (128 if rows + columns <= 128 and k * itemsize > 64 else 64) // itemsize
        stages = min(math.ceil(k / (terms * parts)) + 1, _STAGES)
        return WarpTiles(mma, rows, columns, terms, across, stages, parts)

    def tiles(t: WarpTiles) -> int:
        return batch * math.ceil(m / t.rows) * math.ceil(n / t.columns)

    def fits(t: WarpTiles) -> bool:
        shared = t.stages * (t.rows + t.columns) * t.terms * itemsize
        # Hooks need registers too.
        has_registers = t.rows * t.columns <= context.threads * (128 if is_async else 64)
        is_lean = tiling.may_split(matrices, tiles(t), t.parts, context)
        return shared <= gpu.shared_bytes and has_registers and is_lean

    def time(t: WarpTiles) -> float:
        reads = t.rows * t.across + t.columns * warps // t.across
        fetches = t.rows * efforts[0] + t.columns * efforts[1]
        per_byte = t.rows * t.columns / MMA_BYTES
        per_byte += (reads / SHARED_BYTES + fetches / CACHE_BYTES) / 2  # partly hidden
        step, steps = per_byte * t.terms * itemsize, math.ceil(k / (t.terms * t.parts))
        epilogue = t.rows * t.columns * FLOAT32.itemsize / CACHE_BYTES
        waves = math.ceil(tiles(t) * t.parts / gpu.processors)
        latency = steps * _MEMORY_LATENCY / (t.stages - 1 if is_async else 1)
        product = max(waves * steps * step, latency) + waves * epilogue
        partial_sums = 2 * t.parts * batch * m * n * FLOAT32.itemsize
        return product + pass_time(partial_sums, context) if t.parts > 1 else product

    arrangements = [1 << i for i in range(warps.bit_length())]
    choices = itertools.product(arrangements, _WARP_SIDES, _WARP_SIDES, tiling.PARTS)
    return {t: time(t) for t in itertools.starmap(candidate, choices) if fits(t)}


def _effort(side: Side, summed: Sequence[Name], mma: Mma, context: Context) -> int:
    contiguous = summed if side.is_sum_contiguous else side.axes
    run = staging.reading(side.value, mma.dtype, contiguous, context)
    if run.is_chunk:
        return 1
    moving = [x for x in scalars.loads_in(run.values) if run.length == 1 or run.element in x.names]
    return max(sum(_WIDE_LOAD if run.is_wide(x) else _SCALAR_LOAD for x in moving), _WIDE_LOAD)


class _Operand:
    """One side's tiles, which lie as the operand does in memory."""

    def __init__(
        self,
        name: str,
        side: Side,
        points: int,
        summed: Sequence[Name],
        t: WarpTiles,
        context: Context,
    ) -> None:
        self.number = Name(f"%{name}_tile", sizes.ceil_divide(volume(side.axes), points))
        self.first = self.number.size * points
        self._terms, self._order = t.terms, 1 if side.is_sum_contiguous else -1
        is_async = _effort(side, summed, t.mma, context) == 1
        self.lead = t.stages - 1 if is_async else 1
        """How many steps ahead of the multiplication it is fetched."""
        rows, columns = (points, t.terms)[:: self._order]
        tile = Tile(f"{name}_tiles", t.mma.dtype, rows, columns, self.lead + 1, _MULTIPLYING)
        row_axes, column_axes = (side.axes, summed)[:: self._order]
        self.feed = staging.Feed(tile, side.value, row_axes, column_axes, context)

    def place(self, step: Size, first_step: Size) -> tuple[Size, Size, Size]:
        """A step's corner in the operand, and its stage."""
        row, column = (self.first, (first_step + step) * self._terms)[:: self._order]
        return row, column, step % self.feed.tile.stages

    def tile(self, step: Size) -> Tile:
        """As points × terms."""
        tile = self.feed.tile.stage(step % self.feed.tile.stages)
        return tile if self._order == 1 else tile.T


def product(
    matrices: Matrices, tile: WarpTiles, part: Name, stores: Sequence[Store], context: Context
) -> ThreadProgram:
    summed = matrices.summed
    rows = _Operand("row", matrices.rows, tile.rows, summed, tile, context)
    columns = _Operand("column", matrices.columns, tile.columns, summed, tile, context)
    sums = TensorSums("sums", tile.mma, tile.rows, tile.columns, context, tile.across)
    step = Name("%step", sizes.ceil_divide(volume(summed), tile.terms * tile.parts))
    ahead, early = Name("%ahead", extent(step)), Name("%early", tile.stages - 1)
    first, copied = part.size * extent(step), [x for x in (rows, columns) if x.feed.is_async]
    hooked = {x.feed: x.place(ahead.size, first) for x in (rows, columns) if x not in copied}
    fetches = [s for feed, place in hooked.items() for s in feed.start(*place)]
    finishes = [s for feed, place in hooked.items() for s in feed.finish(*place)]

    def copy(number: Size) -> Body:
        """With a mask and not a branch, so that the assembler can spread it among the products."""
        exists = [extent(step) - 1 - number]
        copies = [s for x in copied for s in x.feed.start(*x.place(number, first), exists)]
        return (*copies, *staging.commit(context)) if copied else ()

    def wait(pending: int) -> Body:
        return staging.wait(context, pending) if copied else ()

    pipeline = (
        *wait(tile.stages - 2),
        Barrier(),
        at([ahead], step.size + 1, *fetches),
        *sums.add_product(rows.tile(step.size), columns.tile(step.size).T),
        *copy(step.size + tile.stages - 1),
        at([ahead], step.size + 1, *finishes),
    )
    prologue = unrolled(early, *copy(early.size)), at([ahead], 0, *fetches, *finishes)
    room = rows.feed.tile.nbytes + columns.feed.tile.nbytes
    body = (
        sums.update(scalars.literal(0, FLOAT32)),
        threads.when([volume(summed) - 1], *prologue, Loop(step, pipeline), *wait(0)),
        _epilogue(sums, stores, matrices, (rows.first, columns.first), room, context),
    )
    # Blocks that run together share the larger operand, and find the smaller one in the cache.
    numbers = sorted((rows.number, columns.number), key=context.extent, reverse=True)
    return grid.over_blocks("contraction", str(tile), (part, *matrices.batch, *numbers), *body)


def _epilogue(
    sums: TensorSums,
    stores: Sequence[Store],
    matrices: Matrices,
    corner: tuple[Size, Size],
    room: int,
    context: Context,
) -> threads.Statement:
    fitting = grid.power_of_two(room / (sums.columns * FLOAT32.itemsize), sums.rows)
    results = Tile("results", FLOAT32, max(fitting, sums.band), sums.columns, phase=_FINISHING)
    band = Name("%band", sums.rows // results.rows)
    first, axes = band.size * results.rows, (matrices.rows.axes, matrices.columns.axes)
    finish = staging.drain(results, stores, *axes, (corner[0] + first, corner[1]), context)
    return Loop(band, (Barrier(), sums.store(results, sums.own, first), Barrier(), finish))
