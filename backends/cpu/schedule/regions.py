"""Fetch the next block of a contraction while the micro-kernel multiplies this one.

Packing and epilogues are short of arithmetic, and the micro-kernel of memory traffic. So it asks
for their cache lines, a few at a time: a burst would hold up the loads that it needs itself.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from pullback.backends.cpu.loops import Fetch
from pullback.backends.cpu.schedule.context import Context
from pullback.backends.cpu.schedule.prefetch import is_far
from pullback.backends.runtime.workspace import CACHE_LINE
from pullback.ir import Size, sizes
from pullback.ir.kernels import Buffer, Load, Store, scalars
from pullback.ir.kernels.indexing import axes_in, unflatten
from pullback.ir.kernels.scalars import Conditions
from pullback.ir.sizes import Name


@dataclass(frozen=True)
class Region:
    """The cache lines of one block of a buffer, as a grid."""

    buffer: Buffer
    start: Size
    counts: tuple[int, ...]
    strides: tuple[Size, ...]
    when: Conditions = ()
    call: tuple[Size, int] = (0, 1)
    """The micro-kernel's calls that share the fetching: which of how many this is."""

    @property
    def lines(self) -> float:
        """For each call."""
        return math.prod(self.counts) / self.call[1]

    def fetch(self, turn: Size, turns: int) -> Fetch:
        """The lines for one of a call's turns."""
        (call, calls), count = self.call, math.prod(self.counts)
        line = Name("%line", -(-count // (calls * turns)))
        first = (call * turns + turn) * count // (calls * turns)
        digits = unflatten(first + line.size, self.counts)
        offset = sizes.total(x * stride for x, stride in zip(digits, self.strides, strict=True))
        return Fetch(self.buffer, self.start + offset, line, self.when)


def region_of(
    access: Load | Store,
    origins: Mapping[Name, Size],
    lengths: Mapping[Name, int],
    context: Context,
) -> Region | None:
    """What it touches as each name runs from its origin. None if that is near, or irregular."""
    index, line = access.index, CACHE_LINE // access.buffer.dtype.itemsize
    if not is_far(access.buffer, context) or scalars.data_in(index):
        return None
    moving = [name for name, count in lengths.items() if count > 1 and context.stride(index, name)]
    run = 1
    counts: list[int] = []
    strides: list[Size] = []
    for name in sorted(moving, key=lambda name: context.stride(index, name)):
        stride = sizes.slope(index, name)
        if stride is None or axes_in(stride) or context.size(stride) < 0:
            return None
        if not counts and isinstance(stride, int) and stride < run + line:
            run += (lengths[name] - 1) * stride
        else:
            counts, strides = [lengths[name], *counts], [stride, *strides]
    start = sizes.substitute(index, origins)
    if any(x % line != 0 for x in (start, *strides)):
        run += line - 1
    return Region(access.buffer, start, (*counts, -(-run // line)), (*strides, line))
