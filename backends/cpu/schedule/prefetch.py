"""Ask for memory well before a nest needs it.

The processor looks ahead only as far as its window of instructions reaches, so the more arithmetic
a loop has, the fewer of its loads are in flight.
"""

from __future__ import annotations

import dataclasses

from pullback.backends.cpu.loops import Nest, Prefetch
from pullback.backends.cpu.schedule.context import Context
from pullback.ir import sizes
from pullback.ir.kernels import Buffer, Scalar, scalars
from pullback.ir.kernels.axes import accesses
from pullback.ir.sizes import Name

# Vectors of each buffer that are on their way at any time.
_IN_FLIGHT = 24
# In tiles.
_LONG_ROW = 256
# Steps of a micro-kernel, or gathered rows, that cover the latency of the outer caches.
_STEPS_AHEAD = 8


def is_far(buffer: Buffer, context: Context) -> bool:
    return context.size(buffer.nbytes) >= context.machine.cache_bytes


def prefetching(nest: Nest, context: Context) -> Nest:
    kernel, tile = nest.kernel, nest.tile
    # A transposing tile writes many short runs, whose prefetches would crowd out its loads.
    touched = kernel.loads if tile.across else accesses(kernel)
    picking = _picking_axis(nest)
    far = dict.fromkeys(
        buffer
        for buffer in (x.buffer for x in touched if picking or not scalars.data_in(x.index))
        if is_far(buffer, context)
    )
    if not (far and tile.lanes and context.config.prefetches):
        return nest
    if picking and any(scalars.data_in(x.index) for x in touched if x.buffer in far):
        return dataclasses.replace(nest, prefetch=Prefetch(tuple(far), picking, _STEPS_AHEAD))
    # The innermost loop that is long enough to look ahead in.
    vectors = int(sizes.product(tile.unroll.values()))
    ahead = None
    for axis in reversed(nest.order):
        if (trips := -(-context.extent(axis) // tile.count(axis))) > 1:
            ahead = Prefetch(tuple(far), axis, -(-_IN_FLIGHT // vectors) * tile.count(axis))
            vectors *= trips
            # Past the end of a short row lie the other rows of the same tile.
            is_short = axis in tile.lanes and trips < _LONG_ROW and tile.unroll.keys() - {axis}
            if vectors >= 2 * _IN_FLIGHT and not is_short:
                break
    return dataclasses.replace(nest, prefetch=ahead)


def _picking_axis(nest: Nest) -> Name | None:
    """The innermost loop that picks whole rows by data, whose places no processor can guess.

    Several rows for one tile are a sampler's taps, which tend to lie near the last ones.
    """
    kernel, tile = nest.kernel, nest.tile
    picks = {a for x in accesses(kernel) for key in scalars.data_in(x.index) for a in key.names}
    if not picks.isdisjoint([*tile.lanes, *tile.unroll, *kernel.reduced]):
        return None
    return next((axis for axis in reversed(kernel.axes) if axis in picks), None)


def streaming(micro_kernel: Nest, vectors: Scalar, context: Context) -> Nest:
    """Prefetch vectors that are read in place, since no packing has brought them near."""
    depth = micro_kernel.kernel.reduced[-1:]
    far = tuple(x.buffer for x in scalars.loads_in([vectors]) if is_far(x.buffer, context))
    if (
        not (far and depth and context.config.prefetches)
        or context.extent(*depth) < 4 * _STEPS_AHEAD
    ):
        return micro_kernel
    return dataclasses.replace(micro_kernel, prefetch=Prefetch(far, depth[0], _STEPS_AHEAD))
