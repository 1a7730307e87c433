"""Spell out a nest's prefetches, which stand in its innermost loop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pullback.backends.common.arena import CACHE_LINE
from pullback.backends.cpu.codegen.tiling import Tiling
from pullback.backends.cpu.codegen.vectors import Scope, Vectorizer
from pullback.ir import Size, sizes
from pullback.ir.kernels import Buffer, Errand, MapReduce, Store, scalars
from pullback.ir.kernels.axes import accesses
from pullback.ir.kernels.indexing import extent, flat_index, volume
from pullback.ir.sizes import Name

# A core can wait for only about ten lines, and its own loads need most of those places.
_LINES_AT_ONCE = 2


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
        yield from ((buffer, start + offset // per_line * per_line) for offset in spread.offsets)


def run_errands(scope: Scope, tiling: Tiling) -> None:
    """Spread the errands evenly over the loops that do not change them."""
    if not (errands := _errands_of_a_tile(tiling)):
        return
    moving = {name for errand in errands for name in sizes.names_in(errand.start)}
    loops = [
        trip
        for trip in tiling.loops_of([*tiling.kept, *tiling.reduced])
        if trip not in moving and isinstance(extent(trip), int) and extent(trip) != 0
    ]
    passes = int(volume(loops))
    lines = sum(-(-errand.count // _per_line(errand.buffer)) for errand in errands)
    # The passes from one request to the next, as a power of two.
    period = 1 << max(min(passes * _LINES_AT_ONCE // lines, passes).bit_length() - 1, 0)
    number = flat_index([trip.size for trip in loops], list(map(extent, loops)))
    b = scope.builder
    with b.block() as requests:
        v = Vectorizer(scope)
        for errand in errands:
            share = -(-errand.count // -(-passes // period))
            first = errand.start + number // period * share
            for offset in range(0, share, _per_line(errand.buffer)):
                at = v.size(first + offset)
                b.prefetch(scope.pointers[errand.buffer], at, errand.level, errand.is_contended)
    is_due = scalars.holds(scalars.conditions([-(number % period)]))
    b.branch(Vectorizer(scope).value(is_due), requests)


def _errands_of_a_tile(tiling: Tiling) -> list[Errand]:
    first_lane: dict[Name, Size] = dict.fromkeys(tiling.lanes.names, 0)
    errands = [errand.rewritten(tiling.tiled) for errand in tiling.nest.kernel.errands]
    at = (scalars.Substitution(first_lane | dict(point)) for point in tiling.points if errands)
    return list(dict.fromkeys(errand.rewritten(here) for here in at for errand in errands))


def _per_line(buffer: Buffer) -> int:
    return CACHE_LINE // buffer.dtype.itemsize
