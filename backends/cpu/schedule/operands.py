"""A contraction's operands, and how a block of one is packed into a thread's scratch memory.

Packing evaluates the operand's whole expression: padding, layout, and any fused pointwise work.
Under a window it fetches the patch of the image once, not once per tap.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pullback.backends.common import axes as ax
from pullback.backends.cpu.loops import Nest
from pullback.backends.cpu.schedule import tiles
from pullback.backends.cpu.schedule.context import Context
from pullback.backends.cpu.schedule.prefetch import prefetching
from pullback.backends.runtime.workspace import CACHE_LINE, round_up
from pullback.ir import DType, Size, sizes
from pullback.ir.kernels import Buffer, Load, MapReduce, Operand, Scalar, Store, scalars
from pullback.ir.kernels.indexing import axes_in
from pullback.ir.kernels.scalars import Conditions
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

    @cached_property
    def operations(self) -> int:
        return sum(isinstance(x, scalars.Apply) for x in scalars.subexpressions([self.value]))

    @cached_property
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
    source = _largest_load(value, context)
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
    panel: int | None = None,
) -> Packed:
    """Pack a block of `side`, with its coordinates in `order`, outermost first.

    With `panel`, the last coordinate is cut into panels of that width, each of which lies in one
    piece. Zeros fill up the last.
    """
    dtype = side.value.dtype
    reaches = [c.reach(capacities) for c in order]
    pitches, count = dense_pitches([*reaches[:-1], panel] if panel else reaches, dtype)
    # Packing writes to all panels in turn, so they must not share their cache sets.
    apart = count | CACHE_LINE // dtype.itemsize
    buffer = Buffer(name, dtype, apart * -(-reaches[-1] // panel) if panel else count)

    def index(offsets: Sequence[Size]) -> Size:
        start: Size = 0
        if panel:
            start, offsets = offsets[-1] // panel * apart, [*offsets[:-1], offsets[-1] % panel]
        return start + sizes.total(x * pitch for x, pitch in zip(offsets, pitches, strict=True))

    origins = {axis: block.origin for axis, block in blocks.items()}
    last = {axis: block.length - 1 for axis, block in blocks.items()}
    axes: list[Name] = []

    def counter(length: Size) -> Size:
        if length == 1:
            return 0
        axes.append(Name(f"%{name}{len(axes)}", length))
        return axes[-1].size

    offsets: list[Size] = []
    inside: dict[Name, Conditions] = {}
    for coordinate in order:
        length = coordinate.at(last) + 1
        if panel and coordinate is order[-1]:
            offsets.append(counter(sizes.ceil_divide(length, panel)) * panel + counter(panel))
            inside[coordinate.name] = scalars.conditions([length - 1 - offsets[-1]])
        elif coordinate.stride >= 0:
            offsets.append(counter(length))
        else:
            # Walk the source forwards, so that a flipped operand is still read in vectors.
            offsets.append(length - 1 - counter(length))
    places = {c.name: c.at(origins) + at for c, at in zip(order, offsets, strict=True)}
    value = scalars.MaskedSubstitution(places, inside).scalar(side.value)
    fill = _filling(MapReduce(tuple(axes), (Store(buffer, index(offsets), value),)), context)
    within = {axis: block.offset for axis, block in blocks.items()}
    return Packed(buffer, fill, Load(buffer, index([c.at(within) for c in order]), ()))


def _filling(kernel: MapReduce, context: Context) -> Nest:
    """In the order of the source, which is further away than the scratch memory."""
    kernel = tiles.normalized(kernel, context)
    if (source := _largest_load(kernel.stores[0].value, context)) is not None:
        axes = sorted(kernel.axes, key=lambda a: -abs(context.stride(source.index, a) or math.inf))
        kernel = dataclasses.replace(kernel, axes=tuple(axes))
    return prefetching(Nest(kernel, tiles.choose_tile(kernel, context)), context)


def _largest_load(value: Scalar, context: Context) -> Load | None:
    return max(scalars.loads_in([value]), key=lambda x: context.size(x.buffer.count), default=None)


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
