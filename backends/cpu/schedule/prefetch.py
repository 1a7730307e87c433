"""Ask for memory well before a nest needs it.

The processor looks ahead only as far as its window of instructions reaches, so the more arithmetic
a loop has, the fewer of its loads are in flight.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from pullback.backends.cpu.loops import Nest, Prefetch, Tile
from pullback.backends.cpu.schedule.context import Context
from pullback.backends.runtime.workspace import CACHE_LINE
from pullback.ir import sizes
from pullback.ir.kernels import Buffer, scalars
from pullback.ir.kernels.axes import accesses
from pullback.ir.kernels.indexing import extent

# Vectors of each buffer that are on their way at any time.
_IN_FLIGHT = 24
# Steps of a micro-kernel that cover the latency of the outer caches.
_STEPS_AHEAD = 8


def prefetching(nest: Nest, context: Context) -> Nest:
    kernel, tile = nest.kernel, nest.tile
    # A transposing tile writes many short runs, whose prefetches would crowd out its loads.
    touched = kernel.loads if tile.across else accesses(kernel)
    far = dict.fromkeys(
        buffer
        for buffer in (access.buffer for access in touched if not scalars.data_in(access.index))
        if context.size(buffer.count) * buffer.dtype.itemsize >= context.machine.cache_bytes
    )
    if not (far and tile.lanes and context.config.prefetches):
        return nest
    # The innermost loop that is long enough to look ahead in.
    vectors = int(sizes.product(tile.unroll.values()))
    order = [*(a for a in kernel.axes if a not in kernel.reduced), *kernel.reduced]
    ahead = None
    for axis in reversed(order):
        if (trips := -(-context.extent(axis) // tile.count(axis))) > 1:
            ahead = Prefetch(tuple(far), axis, -(-_IN_FLIGHT // vectors) * tile.count(axis))
            vectors *= trips
            if vectors >= 2 * _IN_FLIGHT:
                break
    return dataclasses.replace(nest, prefetch=ahead)


def streaming(micro_kernel: Nest, in_place: Collection[Buffer], context: Context) -> Nest:
    """Prefetch the operands that no packing has brought near, if each step takes a new line."""
    kernel, tile = micro_kernel.kernel, micro_kernel.tile
    if not kernel.reduced or not context.config.prefetches:
        return micro_kernel
    depth = kernel.reduced[-1]
    if depth in tile.unroll or context.extent(depth) < 4 * _STEPS_AHEAD:
        return micro_kernel
    moving = dict.fromkeys(
        load.buffer
        for load in kernel.loads
        if load.buffer in in_place
        if abs(context.stride(load.index, depth)) * load.dtype.itemsize >= CACHE_LINE
    )
    # Two steps a pass halve the loop's own instructions.
    if extent(depth) % 2 == 0:
        tile = Tile(tile.lanes, {depth: 2, **tile.unroll})
    return Nest(kernel, tile, micro_kernel.joins, Prefetch(tuple(moving), depth, _STEPS_AHEAD))
