"""Choose a map's register tile: the axes that fill the vector lanes, and those that are unrolled.

Each possible choice of lanes is priced by the memory accesses that it leads to. That one rule
vectorises over channels or over pixels, whichever is contiguous, packs several narrow groups into
a vector, and transposes in registers when the two ends of a copy disagree.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from pullback.backends.common import axes as ax
from pullback.backends.cpu.lanes import Lanes, Pattern, Spread, is_transposed
from pullback.backends.cpu.loops import Nest, Tile
from pullback.backends.cpu.schedule.context import Context
from pullback.backends.cpu.schedule.prefetch import prefetching
from pullback.ir import Size, sizes
from pullback.ir.kernels import Buffer, Load, MapReduce, Store, scalars
from pullback.ir.kernels.axes import accesses, quotients_in, refined, sizes_in
from pullback.ir.kernels.indexing import extent
from pullback.ir.sizes import Name
from pullback.ir.types import is_float, widened

# Costs are in cycles per vector.
_OPERATION = 0.4
_TRANSPOSE = 3.0
# In cycles per lane, to gather a short row and transpose it.
_ROW = 1.5
# Independent sums in flight that hide an addition's latency.
_CHAINS = 4
# Fewer rows than this fit the ways of a cache, and are all prefetched by the processor.
_FEWEST_ROWS = 16
# The operations and accesses of a product of two gathered rows.
_BARE = 8
# The most operations in an unrolled body. More would only cost compile time.
_LARGEST_BODY = 320


def nest(kernel: MapReduce, context: Context) -> Nest:
    """The whole kernel as one serial nest."""
    kernel = normalized(kernel, context)
    return prefetching(Nest(kernel, choose_tile(kernel, context)), context)


def normalized(kernel: MapReduce, context: Context) -> MapReduce:
    kernel = ax.coalesced(refined(kernel), lane_count(kernel, context))
    return ax.in_memory_order(kernel, context)


def lane_count(kernel: MapReduce, context: Context) -> int:
    floats = [
        widened(a.buffer.dtype).itemsize for a in accesses(kernel) if is_float(a.buffer.dtype)
    ]
    return context.machine.vector_bytes // max(floats, default=4)


def choose_tile(
    kernel: MapReduce, context: Context, serial: Sequence[Name] = (), movable: Collection[Load] = ()
) -> Tile:
    """Points that differ in a `serial` axis depend on each other, and never share a vector.

    The `movable` loads will be laid out to suit the tile.
    """
    pricing = _Pricing(kernel, context, movable)
    free = [axis for axis in kernel.axes if axis not in serial]
    tile = min(_candidates(kernel, free, context), key=pricing.per_point)
    return tile if tile.across else _unrolled(kernel, tile, serial, context)


def _candidates(kernel: MapReduce, free: list[Name], context: Context) -> Iterator[Tile]:
    yield Tile()
    most = lane_count(kernel, context)
    indices = {access.index for access in accesses(kernel)}
    steps = {a: {abs(context.stride(index, a)) for index in indices} for a in free}

    def fitting(axis: Name, room: int) -> int:
        length = extent(axis)
        return min(room, 1 << (length - 1).bit_length()) if isinstance(length, int) else room

    for inner in reversed(free):
        count = fitting(inner, most)
        if count == 1 or not any(0 < step <= 4 for step in steps[inner]):
            continue
        yield Tile({inner: count})
        for other in (a for a in free if a != inner and fitting(a, most) > 1):
            if count == extent(inner) < most and (other in kernel.reduced) == (
                inner in kernel.reduced
            ):
                yield Tile({other: fitting(other, most // count), inner: count})
            if 1 in steps[other] and not kernel.reduced and len(free) == len(kernel.axes):
                rows = (
                    length if isinstance(length := extent(other), int) and length < count else count
                )
                yield Tile({inner: count}, {other: rows}, across=other)


class _Pricing:
    def __init__(self, kernel: MapReduce, context: Context, movable: Collection[Load]) -> None:
        self.kernel, self.context = kernel, context
        self.operations = operations(kernel)
        # Accesses that differ by a constant behave alike. A reduction stores only once.
        self.weights: Counter[tuple[Size, bool]] = Counter()
        self.tables: dict[Size, Buffer] = {}
        for access in accesses(kernel):
            if access not in movable and not (isinstance(access, Store) and access.combine):
                moving = access.index - sizes.terms_of(access.index).get((), 0)
                self.weights[moving, isinstance(access, Store)] += 1
                if isinstance(access, Load) and scalars.data_in(moving):
                    self.tables[moving] = access.buffer

    def per_point(self, tile: Tile) -> float:
        names = {axis: Name(axis.text + "v", count) for axis, count in tile.lanes.items()}
        lanes = Lanes(tuple(names.values()))
        tiled = scalars.Substitution(
            {a: Name(a.text + "t").size * tile.lanes[a] + lane.size for a, lane in names.items()}
        )
        cycles = 1 + self.operations * _OPERATION
        for (index, is_store), weight in self.weights.items():
            spread = lanes.spread(tiled.size(index))
            if is_transposed(index, spread, tile.across):
                assert tile.across is not None
                cycles += weight * _TRANSPOSE * tile.width / tile.unroll[tile.across]
            elif index in self.tables and (
                row := lanes.short_row(Load(self.tables[index], tiled.size(index), ()))
            ):
                cycles += -(-weight // row.length) * _ROW * tile.width
            else:
                cycles += weight * _access_cycles(spread, is_store)
        if reduced := self.kernel.reduced:
            folds = 2 * math.log2(tile.width) * tile.width * (set(tile.lanes) <= set(reduced))
            for store in (s for s in self.kernel.stores if s.combine):
                last = _access_cycles(lanes.spread(tiled.size(store.index)), is_store=True)
                cycles += (folds + last) / self.context.volume(reduced)
        return cycles / tile.width / self._filled(tile)

    def _filled(self, tile: Tile) -> float:
        """The share of the tile's points that lie inside the loops."""
        lengths = {axis: self.context.extent(axis) for axis in (*tile.lanes, *tile.unroll)}
        return math.prod(n / (-(-n // tile.count(a)) * tile.count(a)) for a, n in lengths.items())


def sweeps(kernel: MapReduce, tile: Tile, context: Context) -> bool:
    """Whether a sum over rows had better take them whole, one after another.

    Down a column, each step takes part of a cache line, and lines a row apart evict each other.
    """
    reduced = set(kernel.reduced)
    # Sums that share their loads, as a product's do, gain more by staying in registers.
    is_plain = reduced.isdisjoint(tile.lanes) and tile.unroll.keys() <= {*tile.lanes, *reduced}
    rows_at_once = math.prod(map(tile.count, reduced))
    return (
        is_plain
        and sum(store.combine is not None for store in kernel.stores) <= rows_at_once
        and context.volume(reduced) >= _FEWEST_ROWS
        and context.volume(tile.lanes) >= _CHAINS * tile.width
        and not kernel.is_indexed_by_data
        and not any(store.buffer in kernel.reads for store in kernel.stores if store.combine)
    )


def _access_cycles(spread: Spread, is_store: bool) -> float:
    width = len(spread.offsets)
    match spread.pattern:
        case Pattern.UNIFORM | Pattern.CONTIGUOUS:
            return 1 if is_store else 0.5
        case Pattern.NEARBY:
            return -(-spread.span // width) * (3 if is_store else 1)
    # An index that is data must be checked, and taken out of its vector lane by lane.
    return width * (2.5 if scalars.data_in(spread.varying) else 1.5 if is_store else 1)


def operations(kernel: MapReduce) -> int:
    """Widening is part of a load, or of the rounding before it."""
    parts = scalars.subexpressions(kernel.roots)
    return sum(isinstance(x, scalars.Apply) and scalars.narrow(x) is x for x in parts)


def _divides(count: int, length: Size, lanes: int, is_padded: bool) -> bool:
    """Whether tiles of `count` vectors cover an axis. One with masks may be overrun a little."""
    if not isinstance(length, int) or (length % lanes == 0 and not is_padded):
        return length % (count * lanes) == 0
    vectors = -(-length // lanes)
    return 8 * (-vectors % count) <= vectors


def _unrolled(kernel: MapReduce, tile: Tile, serial: Sequence[Name], context: Context) -> Tile:
    """Unroll what folds divisions or fills gaps, then what reuses loads or hides latency."""
    sums = sum(store.combine is not None for store in kernel.stores)
    work = operations(kernel) + len(kernel.loads) + len(kernel.stores)
    guarded = {axis for load in kernel.loads for c in load.when for axis in sizes.names_in(c)}
    is_indexed = kernel.is_indexed_by_data
    padded = set() if is_indexed or serial else guarded
    unroll: dict[Name, int] = {}

    def chains(counts: Mapping[Name, int]) -> int:
        return sums * math.prod(n for axis, n in counts.items() if axis not in kernel.reduced)

    def fits(counts: Mapping[Name, int]) -> bool:
        is_small = work * math.prod(counts.values()) <= _LARGEST_BODY
        # A bare product needs few registers besides its sums.
        room = context.machine.registers * (6 if work <= _BARE else 5) // 8
        return is_small and chains(counts) <= room

    def options(axis: Name) -> Iterator[dict[Name, int]]:
        for count in (2, 3, 4, 5, 7):
            # To keep their order, serial axes are unrolled whole, from the innermost outwards.
            later = serial[serial.index(axis) + 1 :] if axis in serial else None
            is_in_turn = later is None or (count == extent(axis) and set(later) <= set(unroll))
            if (
                _divides(count, extent(axis), tile.lanes.get(axis, 1), axis in padded)
                and is_in_turn
                and axis not in unroll
                and fits(counts := unroll | {axis: count})
            ):
                yield counts

    def loads_per_point(counts: Mapping[Name, int]) -> float:
        return sum(
            1 / math.prod(n for axis, n in counts.items() if axis not in load.names)
            for load in kernel.loads
        )

    divided = {a for size in sizes_in(kernel) for q in quotients_in(size) for a in q.names}
    strided = [
        access.index
        for access in accesses(kernel)
        if any(1 < context.stride(access.index, axis) <= 4 for axis in tile.lanes)
    ]
    for axis in guarded.intersection(tile.lanes) if not serial else ():
        # In a short padded row most vectors have masks. Unrolled whole, those are constants.
        trips = sizes.ceil_divide(extent(axis), tile.lanes[axis])
        if isinstance(trips, int) and 1 < trips <= 4 and fits({axis: trips}):
            unroll = {axis: trips}
    for axis in reversed(kernel.axes):
        # The taps of a sampler, whose other loads are the same for all of them.
        is_tap = is_indexed and any(
            axis not in load.names and load.names >= set(tile.lanes) for load in kernel.loads
        )
        fills_gaps = any(sizes.slope(index, axis) in (1, 2) for index in strided)
        if (axis in divided or fills_gaps or is_tap) and axis not in tile.lanes:
            unroll = next((c for c in options(axis) if c[axis] == extent(axis)), unroll)
    while sums or serial or len(kernel.loads) > 8:
        choices = [counts for axis in reversed(kernel.axes) for counts in options(axis)]
        best = min(choices, key=loads_per_point, default=unroll)
        if loads_per_point(best) > min(
            0.85 * loads_per_point(unroll), loads_per_point(unroll) - 0.2
        ):
            break
        unroll = best
    if tile.lanes and 0 < sums * math.prod(unroll.values()) < _CHAINS:
        unroll = max(
            options(next(iter(tile.lanes))),
            key=lambda c: min(math.prod(c.values()), _CHAINS),
            default=unroll,
        )
    unroll = {axis: unroll[axis] for axis in kernel.axes if axis in unroll}
    if operations(kernel) == 1 and chains(unroll) >= 2 * _CHAINS:
        # As in a matrix kernel, two steps a pass halve the loop's own instructions.
        for depth in kernel.reduced[-1:]:
            if extent(depth) % (2 * tile.lanes.get(depth, 1)) == 0:
                unroll = {depth: 2} | unroll
    return Tile(tile.lanes, unroll)
