"""Let scheduled kernels that differ only in their extents and strides share their code.

    reduce c < 192 over k < 16*batch            reduce a0 < 32*p0 over a1 < p1
        sum[c] += partial[c + 192*k]     ->         b1[a0] += b0[a0 + p2*a1]

A network has the same few maps and reductions for each count of channels. What shapes the innermost
loop stays constant: its tile, short strides, the lanes' strides, and that tiles divide an extent.
The schedule is already made, so no bit of a result changes.
"""

from __future__ import annotations

import dataclasses

from pullback.backends.cpu.loops import Nest, Prefetch, ScheduledKernel, Tile
from pullback.ir import Size, sizes
from pullback.ir.kernels import Buffer, Load, MapReduce, Scalar, scalars
from pullback.ir.kernels.axes import accesses, sizes_in
from pullback.ir.kernels.indexing import axes_in, extent
from pullback.ir.sizes import Name

# A shorter stride may let neighbouring accesses share a vector or a cache line.
_LONG_STRIDE = 16
# LLVM may unroll a shorter innermost loop whole, and keep its small operands in registers.
_LONG_LOOP = 8


def generalized(scheduled: ScheduledKernel) -> tuple[ScheduledKernel, dict[str, Size]] | None:
    """With parameters for its sizes, and their values. It takes its buffers in the same order."""
    match scheduled.body:
        case [Nest() as nest] if not scheduled.scratch and _is_affine(nest, scheduled.grid):
            abstraction = _Abstraction(scheduled, nest)
            return abstraction.scheduled, abstraction.values
    return None


def _is_affine(nest: Nest, grid: tuple[Name, ...]) -> bool:
    """Without masks, gathers or divisions, whose code depends on what is known about the sizes."""
    kernel, tile = nest.kernel, nest.tile
    if nest.finish or nest.fetches:
        return False
    everything = [*sizes_in(kernel), *map(extent, kernel.axes)]
    if not {*tile.lanes, *tile.unroll}.union(*map(axes_in, everything)) <= {*grid, *kernel.axes}:
        return False
    if any(access.when for access in accesses(kernel)) or any(map(scalars.data_in, everything)):
        return False
    if any(isinstance(x, scalars.Holds) for x in scalars.subexpressions(kernel.roots)):
        return False
    strides = [(x, sizes.slope(size, x)) for size in sizes_in(kernel) for x in axes_in(size)]
    return all(
        isinstance(stride, int) or not (stride is None or axes_in(stride) or axis in tile.lanes)
        for axis, stride in strides
    )


class _Abstraction:
    def __init__(self, scheduled: ScheduledKernel, nest: Nest) -> None:
        self.values: dict[str, Size] = {}
        self._parameters: dict[tuple[str, Size], Size] = {}
        self._axes: dict[Name, Name] = {}
        kernel, tile, ahead = nest.kernel, nest.tile, nest.prefetch
        # Each unrolled access would need a register for its address, which a small kernel can bear.
        self._fixed = {*tile.lanes, *tile.unroll} if scheduled.grid else {*tile.lanes}
        loops = [x for x in nest.order if extent(x) != tile.count(x)]
        for axis in (*scheduled.grid, *kernel.axes):
            is_hot = bool(scheduled.grid) and axis in loops[-1:]
            length = self._extent(extent(axis), tile.count(axis), _LONG_LOOP if is_hot else 1)
            self._axes[axis] = Name(f"%a{len(self._axes)}", length)
        count = Name("%count").size
        buffers = {x: Buffer(f"b{i}", x.dtype, count) for i, x in enumerate(scheduled.buffers)}

        def renamed(x: Scalar) -> Scalar:
            return Load(buffers[x.buffer], x.index, ()) if isinstance(x, Load) else x

        stores = kernel.rewritten(scalars.Rewriter(self._size, renamed)).stores
        kernel = MapReduce(
            tuple(self._axes[axis] for axis in kernel.axes),
            tuple(dataclasses.replace(x, buffer=buffers[x.buffer]) for x in stores),
        )
        lanes, unroll = (
            {self._axes[a]: n for a, n in x.items()} for x in (tile.lanes, tile.unroll)
        )
        tile = Tile(lanes, unroll, tile.across and self._axes[tile.across])
        if ahead is not None:
            fetched = tuple(buffers[buffer] for buffer in ahead.buffers)
            ahead = Prefetch(fetched, self._axes[ahead.axis], ahead.distance)
        nest = dataclasses.replace(nest, kernel=kernel, tile=tile, prefetch=ahead)
        self.scheduled = ScheduledKernel(
            tuple(self._axes[x] for x in scheduled.grid), (nest,), scheduled.summary
        )
        assert self.scheduled.buffers == list(buffers.values())

    def _extent(self, length: Size, per_trip: int, most_fixed: int) -> Size:
        if axes_in(length):
            return self._size(length, is_free=per_trip == most_fixed == 1)
        if isinstance(length, int) and (length <= most_fixed * per_trip or length % per_trip):
            return length
        unit = per_trip if length % per_trip == 0 else 1
        return unit * self._parameter(f"extent {len(self._axes)}", length // unit)

    def _size(self, size: Size, is_free: bool = False) -> Size:
        """An index keeps its constant, so that unrolled accesses differ only by a displacement.

        A free size, such as the extent min(n − 17·block, 17) of an outer loop, keeps no number.
        """
        total: Size = 0 if is_free else sizes.terms_of(size).get((), 0)
        start = size - total
        for monomial, coefficient in sizes.terms_of(size).items():
            if moving := [atom for atom in monomial if axes_in(atom.size)]:
                stride = coefficient * sizes.product(x.size for x in monomial if x not in moving)
                start -= stride * sizes.product(atom.size for atom in moving)
                if is_free or not self._is_fixed(stride, moving):
                    stride = self._parameter("stride", stride)
                total += stride * sizes.product(self._atom(atom, is_free) for atom in moving)
        return total if start == 0 else total + self._parameter("start", start)

    def _is_fixed(self, stride: Size, atoms: list[sizes.Atom]) -> bool:
        return isinstance(stride, int) and (stride < _LONG_STRIDE or bool(self._fixed & {*atoms}))

    def _atom(self, atom: sizes.Atom, is_free: bool) -> Size:
        if isinstance(atom, Name):
            return self._axes[atom].size
        return atom.map_sizes(lambda part: self._size(part, is_free))

    def _parameter(self, role: str, value: Size) -> Size:
        """A name is never negative, so a value that may be takes two."""
        if not sizes.at_most(0, value):
            above, below = (self._parameter(role, sizes.maximum(x, 0)) for x in (value, -value))
            return above - below
        if (role, value) not in self._parameters:
            self.values[name := f"%p{len(self.values)}"] = value
            self._parameters[role, value] = Name(name).size
        return self._parameters[role, value]
