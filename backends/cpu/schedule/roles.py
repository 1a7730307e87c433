"""Which of a contraction's operands supplies vectors, along which axis, and what needs packing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pullback.backends.cpu.schedule import operands
from pullback.backends.cpu.schedule.context import Context
from pullback.backends.cpu.schedule.operands import Coordinate, Side
from pullback.ir import sizes
from pullback.ir.kernels import Contraction, Operand
from pullback.ir.kernels.axes import quotients_in, sizes_in
from pullback.ir.kernels.indexing import axes_in, extent
from pullback.ir.lazy import cached_property
from pullback.ir.sizes import Name

# Steps in depth this many bytes apart still use several sets of the cache, and share pages.
NEAR_BYTES = 512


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
    periods: Mapping[Name, int]
    """What indices divide an axis by, as a head's width does. Blocks that straddle that gather."""

    @cached_property
    def reads_in_place(self) -> bool:
        """Whether scalars can be broadcast straight from their source."""
        side = self.broadcast
        along = (*self.depth, *self.rows) if side.is_laid_out or self._is_near(side) else self.depth
        return side.is_plain and any(side.stride(axis) == 1 for axis in along)

    @property
    def packed_along(self) -> Name | None:
        """The axis that packed scalars have innermost. Along the depth they fill the fewest lines.

        A patch under a window is packed as it lies.
        """
        side = self.broadcast
        if any(len(c.steps) > 1 for c in side.coordinates):
            return None
        return next((c.name for c in reversed(side.coordinates) if c.name in self.depth), None)

    @property
    def has_panels(self) -> bool:
        """Whether the vectors can be packed by tiles. Under a window, those would overlap."""
        along = [c.steps for c in self.vectors.coordinates if self.column in c.steps]
        return along == [{self.column: 1}]

    def lies_in_panels(self, width: int) -> bool:
        """Whether the vectors already lie as well as packing would lay them."""
        side = self.vectors
        is_contiguous = side.is_plain and side.stride(self.column) == 1
        is_forwards = all(coordinate.stride > 0 for coordinate in side.coordinates)
        if not is_contiguous or not is_forwards or extent(self.column) % width != 0:
            return False
        return self._is_near(side) or (side.is_laid_out and extent(self.column) == width)

    def _is_near(self, side: Side) -> bool:
        step = min((side.stride(axis) for axis in self.depth), default=0)
        return 0 < step * side.value.dtype.itemsize <= NEAR_BYTES


def possible_roles(
    kernel: Contraction, scalar_operand: Operand, vector_operand: Operand, context: Context
) -> Iterator[Roles]:
    """Any axis of the result can run along the lanes, unless both operands depend on it."""
    strides = {axis: abs(context.stride(kernel.stores[0].index, axis)) for axis in kernel.axes}
    result = tuple(
        Coordinate(axis, {axis: 1}, strides[axis])
        for axis in sorted(kernel.axes, key=lambda axis: -strides[axis])
    )
    periods: dict[Name, int] = {}
    for quotient in (q for size in sizes_in(kernel) for q in quotients_in(size)):
        for axis in axes_in(quotient.dividend):
            if (
                isinstance(divisor := quotient.divisor, int)
                and sizes.slope(quotient.dividend, axis) == 1
            ):
                periods[axis] = math.gcd(periods.get(axis, 0), divisor)
    broadcast = operands.side_of(scalar_operand, kernel.summed, context)
    for column in (axis for axis in kernel.axes if axis not in broadcast.axes):
        vectors = operands.side_of(vector_operand, kernel.summed, context, lanes=column)
        rows = [axis for axis in kernel.axes if axis not in vectors.axes]
        others = [c.name for c in result if c.name != column and c.name not in rows]
        yield Roles(
            broadcast,
            vectors,
            column,
            tuple(sorted(rows, key=broadcast.stride, reverse=True)),
            tuple(others),
            tuple(sorted(kernel.summed, key=lambda a: (-vectors.stride(a), -broadcast.stride(a)))),
            result,
            periods,
        )
