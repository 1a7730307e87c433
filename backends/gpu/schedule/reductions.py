"""Reductions: a tree of up to four levels, none of which uses an atomic.

Some lanes of a block share each result. A lane folds its own terms in a register; lanes in
different warps meet in shared memory, and those of one warp by shuffles. If the results are too
few to fill the GPU, several blocks each take a part of the terms, and a second kernel folds those.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from pullback.backends.gpu import threads
from pullback.backends.gpu.hardware import Context
from pullback.backends.gpu.schedule import grid
from pullback.backends.gpu.threads import Assign, Loop, Registers, ThreadProgram, at, when
from pullback.ir import Size, sizes
from pullback.ir.kernels import Load, MapReduce, Scalar, Store, scalars
from pullback.ir.kernels.indexing import extent, temporary, volume
from pullback.ir.sizes import Name

# Threads that read neighbouring elements together.
_COALESCED = 32
# A lane is worth having for this many terms, and a part for this many in each lane.
_TERMS_PER_LANE = 4
_FEWEST_TERMS = 32
# How many terms one accumulator takes before rounding errors call for another level.
_MOST_TERMS = 256


@dataclass(frozen=True)
class _Lanes:
    """The threads that share a result: `count` of them, `spacing` apart."""

    count: int
    spacing: int


class Accumulators:
    """A register for each combining store, in which a thread folds its terms over `axes`."""

    def __init__(self, stores: Sequence[Store], axes: Sequence[Name]) -> None:
        starts, folds = [], []
        self.totals: list[tuple[Load, Store]] = []
        """Each register, and the store of its value."""
        for i, store in enumerate(stores):
            if store.combine:
                dtype, outer = store.buffer.dtype, _free_of(store.when, axes)
                total = Load(Registers(f"total{i}", dtype, 1), 0, ())
                starts.append(Store(total.buffer, 0, store.identity))
                self.totals.append((total, replace(store, value=total, when=outer)))
                inner = tuple(c for c in store.when if c not in outer)
                store = replace(store, buffer=total.buffer, index=0, when=inner)
            folds.append(store)
        self.start, self.fold = Assign(tuple(starts)), Assign(tuple(folds))


def schedule_reduction(kernel: MapReduce, context: Context, level: int = 0) -> list[ThreadProgram]:
    kernel = grid.normalized(kernel, context)
    reduced, kept = kernel.reduced, kernel.kept
    is_bounded = isinstance(volume(reduced), int)
    results = context.volume(kept)
    terms = max(context.volume(reduced), 1 if is_bounded else _COALESCED * _TERMS_PER_LANE)
    lanes = _choose_lanes(kernel.axes[-1] in reduced, results, terms, context)
    share = max(results * terms / context.gpu.capacity, _FEWEST_TERMS)
    span = grid.power_of_two(share, _MOST_TERMS) * lanes.count
    # The first level cuts even a typically short sum if nothing bounds its length.
    if terms <= 2 * span and (is_bounded or level > 0):
        return [_level(kernel.stores, kept, reduced, lanes, Name("%part", 1), 0, context)]

    part = Name(f"%part{level}", sizes.ceil_divide(volume(reduced), span))
    first, second = [], []
    for i, store in enumerate(kernel.stores):
        if store.combine:
            partial = temporary(f"partial{level}_{i}", store.buffer.dtype, [part, *kept])
            second.append(replace(store, value=partial, when=_free_of(store.when, reduced)))
            store = replace(store, buffer=partial.buffer, index=partial.index)
        first.append(store)
    return [
        _level(first, kept, reduced, lanes, part, span, context),
        *schedule_reduction(MapReduce((part, *kept), tuple(second)), context, level + 1),
    ]


def _choose_lanes(is_sum_contiguous: bool, results: int, terms: int, context: Context) -> _Lanes:
    useful = min(terms / _TERMS_PER_LANE, max(context.gpu.capacity / results, terms / _MOST_TERMS))
    if is_sum_contiguous:
        wanted = max(useful, min(terms / 2, _COALESCED))
        return _Lanes(grid.power_of_two(wanted, context.threads), 1)
    neighbours = grid.power_of_two(2 * results - 1, _COALESCED)
    count = grid.power_of_two(useful, context.threads // neighbours)
    return _Lanes(count, context.threads // count)


def _level(
    stores: Sequence[Store],
    kept: Sequence[Name],
    reduced: Sequence[Name],
    lanes: _Lanes,
    part: Name,
    span: int,
    context: Context,
) -> ThreadProgram:
    """Each block folds one part of a few results: `span` terms, or all if it is the only part."""
    thread, width = context.thread, context.threads // lanes.count
    group = Name("%group", sizes.ceil_divide(volume(kept), width))
    lane = thread // lanes.spacing % lanes.count
    result = group.size * width + (thread // lanes.count if lanes.spacing == 1 else thread % width)
    start, terms, summary = (
        part.size * span,
        volume(reduced),
        f"{lanes.count} lanes for each result",
    )
    if extent(part) != 1:
        terms, summary = sizes.minimum(terms - start, span), f"{summary}, {span} terms a part"
    step = Name("%step", sizes.ceil_divide(terms - lane, lanes.count))
    term = threads.digits(reduced, start + step.size * lanes.count + lane)
    sums = Accumulators(stores, reduced)
    finish = Assign(tuple(replace(store, combine=None) for _, store in sums.totals))
    body = (
        sums.start,
        at(kept, result, Loop(step, (term, sums.fold))),
        *_tree(sums, lanes, lane, context),
        when([-lane], at(kept, result, finish)),
    )
    return grid.over_blocks("reduce", summary, [part, group], *body)


def _tree(
    sums: Accumulators, lanes: _Lanes, lane: Size, context: Context
) -> Iterator[threads.Statement]:
    """The upper half of the lanes hands its totals to the lower half, until one lane is left."""
    thread = context.thread
    slots = {
        x: threads.Shared(f"{x.buffer}_slots", x.dtype, context.threads) for x, _ in sums.totals
    }

    def combining(values: Iterable[Scalar]) -> Assign:
        pairs = zip(sums.totals, values, strict=True)
        return Assign(tuple(Store(x.buffer, 0, value, s.combine) for (x, s), value in pairs))

    for half in (lanes.count >> i for i in range(1, lanes.count.bit_length())):
        distance = half * lanes.spacing
        if distance < context.gpu.warp:
            yield combining(threads.shuffle_down(total, distance) for total in slots)
            continue
        # No slot is written twice, so one barrier for each round is enough.
        handed = Assign(tuple(Store(slot, thread, total) for total, slot in slots.items()))
        yield when(scalars.in_range(lane - half, half), handed)
        yield threads.Barrier()
        received = (Load(slot, thread + distance, ()) for slot in slots.values())
        yield when([half - 1 - lane], combining(received))


def _free_of(conditions: scalars.Conditions, axes: Sequence[Name]) -> scalars.Conditions:
    return tuple(c for c in conditions if sizes.names_in(c).isdisjoint(axes))
