"""Spell out a nest's prefetches, which stand in its innermost loop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pullback.backends.common.arena import CACHE_LINE
from pullback.backends.cpu.codegen.tiling import Tiling
from pullback.backends.cpu.codegen.vectors import Scope, Vectorizer
from pullback.ir import Size, sizes
from pullback.ir.kernels import Buffer, MapReduce, Store, scalars
from pullback.ir.kernels.axes import accesses


def look_ahead(scope: Scope, tiling: Tiling, stores: Sequence[Store]) -> None:
    """Ask for each cache line that a later tile touches, and this one does not."""
    if (ahead := tiling.nest.prefetch) is None or ahead.axis not in tiling.trips:
        return
    trip, v = tiling.trips[ahead.axis], Vectorizer(scope)
    later = {trip: trip.size + ahead.distance // tiling.nest.tile.count(ahead.axis)}
    indices = [
        (access.buffer, sizes.substitute(access.index, dict(point)))
        for access in accesses(MapReduce((), tuple(stores)))
        if access.buffer in ahead.buffers and not scalars.data_in(access.index)
        for point in tiling.points
    ]
    own = {line for buffer, index in indices for line in _lines(tiling, buffer, index)}
    wanted = (line for b, i in indices for line in _lines(tiling, b, sizes.substitute(i, later)))
    for buffer, index in dict.fromkeys(line for line in wanted if line not in own):
        scope.builder.prefetch(scope.pointers[buffer], v.size(index))


def _lines(tiling: Tiling, buffer: Buffer, index: Size) -> Iterator[tuple[Buffer, Size]]:
    spread, per_line = tiling.lanes.spread(index), _per_line(buffer)
    start = spread.base - sizes.terms_of(spread.base).get((), 0) % per_line
    if spread.varying == 0:
        for line in dict.fromkeys(offset // per_line for offset in spread.offsets):
            yield buffer, start + line * per_line


def _per_line(buffer: Buffer) -> int:
    return CACHE_LINE // buffer.dtype.itemsize
