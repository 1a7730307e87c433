"""The tiles of a walk, and its time beside that of the kernels that it would replace.

The unit of time is a cycle of one processor.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from pullback.backends.gpu.hardware import (
    CACHE_BYTES,
    LAUNCH_TIME,
    MMA_BYTES,
    SHARED_BYTES,
    Context,
    Mma,
)
from pullback.backends.gpu.schedule import grid, staging
from pullback.backends.gpu.schedule.products import choose_mma
from pullback.ir import DType
from pullback.ir.kernels import Contraction, Kernel, Scalar, Walk
from pullback.ir.kernels.axes import accesses, all_axes
from pullback.ir.kernels.indexing import axes_in, extent
from pullback.ir.sizes import Name

_SIDE = 16
_ROWS, _COLUMNS = (128, 64, 32, 16), (64, 32, 16)
# Of a thread's 255, the rest go to addresses and to the pointwise work.
_REGISTERS = 172
_LARGEST_UNROLLED = 4096
# For a value of each column and the like.
_SPARE_SHARED_BYTES = 2048

# These add to the model in hardware.py. In one cycle a processor takes so many bytes of left
# factors without tensor cores, so many from memory, and so many other operations.
_FMA_BYTES, _MEMORY_BYTES = 256, 10
_OPERATIONS = 64
_STEP_TIME = 200


@dataclass(frozen=True)
class WalkTile:
    threads: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Operand:
    value: Scalar
    depth: Name
    dtype: DType
    """In shared memory."""

    @property
    def row_bytes(self) -> int:
        return padded(self.depth) * self.dtype.itemsize


class Operands:
    """What a walk's products read. Keys that two of them need are staged once."""

    def __init__(self, walk: Walk, context: Context) -> None:
        self.walk = walk
        factors = {x.held: [x.own, x.walked] for x in walk.scores}
        factors |= {x.held: [x.term, x.vector] for x in walk.totals if x.vector}
        self.mmas = {held: choose_mma(pair, context) for held, pair in factors.items()}
        # One product's terms must lie in the threads that hold another's sums.
        if not all(self.mmas.values()):
            self.mmas = dict.fromkeys(factors)
        names = sorted({x.name for x in self.mmas.values() if x})
        self.units = f"on tensor cores in {' and '.join(names)}" if names else "in registers"
        self.is_plain = not names

        dtypes = {held: (mma or held).dtype for held, mma in self.mmas.items()}
        self.of = {
            x.held: [Operand(side, x.depth, dtypes[x.held]) for side in (x.own, x.walked)]
            for x in walk.scores
        }
        self.own = list(dict.fromkeys(own for own, _ in self.of.values()))
        for x in walk.totals:
            if x.vector and x.width:
                self.of[x.held] = [Operand(x.vector, x.width, dtypes[x.held])]
        self.walked = list(dict.fromkeys(sides[-1] for sides in self.of.values()))


def padded(axis: Name) -> int:
    return -(-int(extent(axis)) // _SIDE) * _SIDE


def choose_tile(operands: Operands, context: Context) -> WalkTile | None:
    """Of the tiles that fit, the one that a simple model of the GPU finishes first."""
    counts = context.threads, context.threads // 2
    tiles = itertools.starmap(WalkTile, itertools.product(counts, _ROWS, _COLUMNS))
    fitting = (tile for tile in tiles if _fits(operands, tile, context))
    return min(fitting, key=lambda tile: _walk_time(operands, tile, context), default=None)


def time_of(step: Kernel | Walk, context: Context) -> float:
    """Infinite for a walk that fits no block."""
    if isinstance(step, Walk):
        tile = choose_tile(operands := Operands(step, context), context)
        return _walk_time(operands, tile, context) if tile else math.inf
    moved = (context.volume(axes_in(x.index)) * x.buffer.dtype.itemsize for x in accesses(step))
    each = grid.weight(step.roots) / _OPERATIONS
    if isinstance(step, Contraction):
        left, right = step.left.value, step.right.value
        each = _product_time(choose_mma([left, right], context), left.dtype)
    busy = max(context.volume(all_axes(step)) * each, sum(moved) / _MEMORY_BYTES)
    return LAUNCH_TIME + busy / context.gpu.processors


def _fits(operands: Operands, tile: WalkTile, context: Context) -> bool:
    walk, gpu = operands.walk, context.gpu
    # On tensor cores each warp has its own rows, so that no maximum passes between warps.
    if not operands.is_plain and tile.rows != tile.threads // gpu.warp * _SIDE:
        return False
    itemsize = max(held.dtype.itemsize for held in operands.of)
    points, vectors = tile.rows * tile.columns, [x for x in walk.totals if x.width]
    widths = [padded(x.width) for x in vectors if x.width]
    tiles = sum(x.row_bytes * tile.rows for x in operands.own)
    tiles += sum(x.row_bytes * tile.columns * 2 for x in operands.walked)
    results = tile.rows * max(widths, default=0) * itemsize
    mmas = (operands.mmas[x.held] for x in vectors)
    terms = sum(points * itemsize for x in mmas if not (x and x.has_sums_like_left))
    if max(tiles, results) + terms + _SPARE_SHARED_BYTES > gpu.shared_bytes:
        return False

    held = (tile.rows * sum(widths) + points * (len(walk.scores) + 1)) * itemsize
    for x in operands.walked:
        # An asynchronous copy takes an address, and any other also holds what it has fetched.
        is_async = staging.reading(x.value, x.dtype, [x.depth], context).is_chunk
        held += x.row_bytes * tile.columns * (1 if is_async else 6) // 2
    registers = held / 4 / tile.threads
    own_rows = tile.rows * (_SIDE if operands.is_plain else 4) / tile.threads
    registers += own_rows * len(walk.totals) * 2 * itemsize / 4
    if operands.is_plain:
        registers += 4 * (own_rows + max([tile.columns, *widths]) / _SIDE)
    code = points / tile.threads * grid.weight([x.term for x in walk.totals])
    return registers <= _REGISTERS and code <= _LARGEST_UNROLLED


def _walk_time(operands: Operands, tile: WalkTile, context: Context) -> float:
    walk, gpu = operands.walk, context.gpu
    blocks = context.volume(walk.axes[:-1]) * math.ceil(context.extent(walk.axes[-1]) / tile.rows)
    each = grid.weight([x.term for x in walk.totals]) / _OPERATIONS
    for held, sides in operands.of.items():
        each += padded(sides[0].depth) * _product_time(operands.mmas[held], held.dtype)
    # A column comes from the cache once, and from shared memory for each warp.
    column = sum(x.row_bytes for x in operands.walked) / CACHE_BYTES
    column += (
        sum(x[-1].row_bytes for x in operands.of.values())
        * tile.threads
        / gpu.warp
        / SHARED_BYTES
        / 2
    )
    step = _STEP_TIME + tile.columns * (tile.rows * each + column)
    steps = math.ceil(context.extent(walk.walked) / tile.columns) + 1
    return LAUNCH_TIME + math.ceil(blocks / gpu.processors) * steps * step


def _product_time(mma: Mma | None, dtype: DType) -> float:
    """Of one multiply-add."""
    return mma.dtype.itemsize / MMA_BYTES if mma else dtype.itemsize / _FMA_BYTES
