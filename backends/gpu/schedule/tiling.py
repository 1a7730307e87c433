"""See a contraction as a batch of matrix products, and choose the tile that they are cut into."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pullback.backends.gpu.hardware import Context
from pullback.backends.gpu.schedule import grid
from pullback.backends.gpu.threads import CHUNK
from pullback.ir.kernels import Contraction, Scalar, scalars
from pullback.ir.kernels.indexing import volume
from pullback.ir.sizes import Name

PARTS = tuple(1 << i for i in range(8))

_COUNTS = (8, 4, 2, 1)
_UNBOUNDED_PARTS = 8
# What a thread can keep in registers without spilling: accumulators, and the loads of an operand.
_ACCUMULATOR_BYTES = 256
_LOADS_IN_FLIGHT = 32
_LARGEST_EPILOGUE = 2048

# The unit of time is one multiply-add by every thread of a block, for each term of a step.
_FETCH_TIME = 2
_MEMORY_LATENCY = 10
_LAUNCH_TIME = 64
_PARTIAL_SUMS_PER_UNIT = 8192


@dataclass(frozen=True)
class Side:
    """An operand, and the axes that the other one lacks."""

    value: Scalar
    axes: tuple[Name, ...]
    is_sum_contiguous: bool


@dataclass(frozen=True)
class Matrices:
    """In each group of axes, the one with the smallest stride is last."""

    batch: tuple[Name, ...]
    rows: Side
    columns: Side
    """The side along which the result is contiguous."""
    summed: tuple[Name, ...]

    @property
    def axes(self) -> tuple[Name, ...]:
        return *self.batch, *self.rows.axes, *self.columns.axes

    def volumes(self, context: Context) -> list[int]:
        """How many matrices, rows, columns and terms there typically are."""
        return [*map(context.volume, (self.batch, self.rows.axes, self.columns.axes, self.summed))]


@dataclass(frozen=True)
class BlockTile:
    """A block is a square of threads, and takes as many terms at a time as the square is wide."""

    side: int
    rows: int
    """For each thread, as is `columns`."""
    columns: int
    parts: int
    """The blocks that share one sum."""

    def __str__(self) -> str:
        tile = f"{self.side * self.rows}×{self.side * self.columns}"
        split = f", the sum in {self.parts} parts" if self.parts > 1 else ""
        return f"tiles of {tile}, {self.rows}×{self.columns} in registers{split}"


def read_stride(value: Scalar, axis: Name, context: Context) -> float:
    """In the largest buffer that the value reads. Infinite if that does not move."""
    loads = scalars.loads_in([value])
    largest = max(loads, key=lambda load: context.size(load.buffer.count), default=None)
    return (largest and abs(context.stride(largest.index, axis))) or math.inf


def as_matrices(kernel: Contraction, context: Context) -> Matrices:
    left, right = kernel.left.expanded, kernel.right.expanded

    def read(value: Scalar, axis: Name) -> float:
        return read_stride(value, axis, context)

    def written_stride(axis: Name) -> float:
        return abs(context.stride(kernel.stores[0].index, axis)) or math.inf

    def reach(value: Scalar) -> int:
        return context.volume(axis for axis in kernel.axes if axis in value.names)

    def side(value: Scalar, axes: Iterable[Name]) -> Side:
        def strides(axis: Name) -> list[float]:
            return sorted([read(value, axis), written_stride(axis)])

        own = sorted(axes, key=strides, reverse=True)
        nearest = [read(value, g[-1]) if g else math.inf for g in (summed, own)]
        return Side(value, tuple(own), nearest[0] < nearest[1])

    large, small = sorted((left, right), key=reach, reverse=True)
    summed = sorted(kernel.summed, key=lambda a: (read(large, a), read(small, a)), reverse=True)
    batch = [axis for axis in kernel.axes if (axis in left.names) == (axis in right.names)]
    rows, columns = sorted(
        (
            side(x, (a for a in kernel.axes if a in x.names and a not in batch))
            for x in (left, right)
        ),
        key=lambda side: -min(map(written_stride, side.axes), default=math.inf),
    )
    return Matrices(tuple(batch), rows, columns, tuple(summed))


def may_split(matrices: Matrices, tiles: int, parts: int, context: Context) -> bool:
    """Each part of a sum takes a copy of the result, which must then be small."""
    is_bounded = isinstance(volume(matrices.axes), int) or parts <= _UNBOUNDED_PARTS
    return parts == 1 or (tiles < 2 * context.gpu.processors and is_bounded)


def choose_tile(matrices: Matrices, epilogue: Sequence[Scalar], context: Context) -> BlockTile:
    """Of the tiles that fit, the one that a simple model of the GPU finishes first."""
    side, itemsize = math.isqrt(context.threads), matrices.rows.value.dtype.itemsize
    sides = matrices.rows, matrices.columns
    loads = [max(len(scalars.loads_in([s.value])), 1) for s in sides]
    heights, widths = ([n for n in _COUNTS if n == 1 or n * k <= _LOADS_IN_FLIGHT] for k in loads)
    most = min(_ACCUMULATOR_BYTES // itemsize, max(_LARGEST_EPILOGUE // grid.weight(epilogue), 1))
    batch, m, n, k = matrices.volumes(context)

    def tiles(t: BlockTile) -> int:
        return batch * math.ceil(m / (side * t.rows)) * math.ceil(n / (side * t.columns))

    def fits(t: BlockTile) -> bool:
        shared = 2 * side * (side * (t.rows + t.columns) * itemsize + 2 * CHUNK)
        is_lean = may_split(matrices, tiles(t), t.parts, context)
        return is_lean and t.rows * t.columns <= most and shared <= context.gpu.shared_bytes

    def time(t: BlockTile) -> float:
        waves = math.ceil(tiles(t) * t.parts / context.gpu.processors)
        step = t.rows * t.columns + _FETCH_TIME * (t.rows * loads[0] + t.columns * loads[1])
        # Filling the pipeline and the epilogue take about a step each.
        steps = math.ceil(k / (side * t.parts)) + 2
        second_kernel = _LAUNCH_TIME + t.parts * batch * m * n / _PARTIAL_SUMS_PER_UNIT
        product = steps * max(waves * step, _MEMORY_LATENCY + step)
        return product + second_kernel if t.parts > 1 else product

    choices = (BlockTile(side, *choice) for choice in itertools.product(heights, widths, PARTS))
    return min(filter(fits, choices), key=time)
