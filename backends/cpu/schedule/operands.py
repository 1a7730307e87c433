"""A contraction's operands, and how a block of one is packed into a thread's scratch memory.

Packing evaluates the operand's whole expression: padding, layout, and any fused pointwise work.
Under a window it fetches the patch of the image once, not once per tap.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pullback.backends.common import axes as ax
from pullback.backends.cpu.loops import Nest
from pullback.backends.cpu.schedule import tiles
from pullback.backends.cpu.schedule.context import Context
from pullback.backends.runtime.workspace import CACHE_LINE, round_up
from pullback.ir import DType, Size, sizes
from pullback.ir.kernels import Buffer, Load, MapReduce, Operand, Scalar, Store, scalars
from pullback.ir.kernels.indexing import axes_in, extent
from pullback.ir.lazy import cached_property
from pullback.ir.sizes import Name

# Rows whose distance is a multiple of this many bytes crowd into the same few cache sets.
_CONFLICT_BYTES = 512


@dataclass(frozen=True)
class Coordinate:
    """A name that the operand's value depends on: an axis, or a position under a window."""

    name: Name
    steps: Mapping[Name, int]
    """It equals Σ step · axis."""
    stride: float
    """In the memory that the operand is read from."""

    def at(self, values: Mapping[Name, Size]) -> Size:
        return sizes.total(values[axis] * step for axis, step in self.steps.items())

    def reach(self, lengths: Mapping[Name, int]) -> int:
        return 1 + sum((lengths[axis] - 1) * step for axis, step in self.steps.items())


@dataclass(frozen=True)
class Side:
    value: Scalar
    coordinates: tuple[Coordinate, ...]
    """In the source's order, outermost first."""
    is_laid_out: bool

    @cached_property
    def axes(self) -> set[Name]:
        return {axis for coordinate in self.coordinates for axis in coordinate.steps}

    @property
    def is_plain(self) -> bool:
        """Whether it is a strided view of memory, which could be read in place."""
        value = self.value
        if not isinstance(value, Load) or value.when or value.children:
            return False
        return all(sizes.slope(value.index, c.name) is not None for c in self.coordinates)

    def stride(self, axis: Name) -> float:
        return sum(abs(c.stride) * c.steps.get(axis, 0) for c in self.coordinates)

    def in_place(self, blocks: Mapping[Name, ax.Block]) -> Scalar:
        """The value at a point of the block, straight from the source."""
        where = ax.within(blocks)
        values = {coordinate.name: coordinate.at(where) for coordinate in self.coordinates}
        return scalars.Substitution(values).scalar(self.value)


def side_of(
    operand: Operand, summed: Sequence[Name], context: Context, lanes: Name | None = None
) -> Side:
    """With `lanes`, that axis gets a coordinate in which it takes steps of one."""
    value = operand.value
    steps: dict[Name, dict[Name, int]] = {}
    for name, index in operand.positions:
        linear = {
            axis: int(sizes.slope(index, axis) or 0) for axis in sorted(axes_in(index), key=str)
        }
        if lanes is not None and linear.get(lanes, 1) != 1:
            value = scalars.Substitution({name: index}).scalar(value)
        else:
            steps[name] = linear
    used = {name for name in value.names if name.extent is not None}
    steps = {name: steps.get(name, {name: 1}) for name in sorted(used, key=str)}
    if lanes is not None and not any(lanes in linear for linear in steps.values()):
        steps[lanes] = {lanes: 1}
    source = max(
        scalars.loads_in([value]), key=lambda x: context.size(x.buffer.count), default=None
    )
    coordinates = [
        Coordinate(name, linear, context.stride(source.index, name) if source else 0)
        for name, linear in steps.items()
    ]
    coordinates.sort(key=lambda c: -abs(c.stride or math.inf))
    return Side(value, tuple(coordinates), operand.is_laid_out(summed))


@dataclass(frozen=True)
class Packed:
    buffer: Buffer
    fill: Nest
    value: Scalar
    """The operand at a point of the block."""


def pack(
    name: str,
    side: Side,
    order: Sequence[Coordinate],
    blocks: Mapping[Name, ax.Block],
    capacities: Mapping[Name, int],
    context: Context,
) -> Packed:
    """Pack a block of `side`, with its coordinates in `order`, outermost first."""
    dtype = side.value.dtype
    pitches, count = dense_pitches([c.reach(capacities) for c in order], dtype)
    buffer = Buffer(name, dtype, count)
    origins = {axis: block.origin for axis, block in blocks.items()}
    offsets = {axis: block.offset for axis, block in blocks.items()}
    last = {axis: block.length - 1 for axis, block in blocks.items()}
    axes: list[Name] = []
    values = {}
    target: Size = 0
    for coordinate, pitch in zip(order, pitches, strict=True):
        local: Size = 0
        if coordinate.at(last) != 0:
            axes.append(Name(f"%{name}{len(axes)}", coordinate.at(last) + 1))
            # Walk the source forwards, so that a flipped operand is still read in vectors.
            local = (
                axes[-1].size if coordinate.stride >= 0 else extent(axes[-1]) - 1 - axes[-1].size
            )
        values[coordinate.name] = coordinate.at(origins) + local
        target += local * pitch
    value = scalars.Substitution(values).scalar(side.value)
    fill = tiles.nest(MapReduce(tuple(axes), (Store(buffer, target, value),)), context)
    index = sizes.total(c.at(offsets) * pitch for c, pitch in zip(order, pitches, strict=True))
    return Packed(buffer, fill, Load(buffer, index, ()))


def dense_pitches(lengths: Sequence[int], dtype: DType) -> tuple[list[int], int]:
    """Strides and total size for a scratch block. Rows that would collide in cache get a gap."""
    line = CACHE_LINE // dtype.itemsize
    pitches, count = [], 1
    for position, length in enumerate(reversed(lengths)):
        pitches.append(count)
        count *= length
        if position == 0 and count * dtype.itemsize % _CONFLICT_BYTES == 0:
            count += line
    return pitches[::-1], round_up(count, line)
