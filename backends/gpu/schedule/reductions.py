"""Reductions: a tree of up to four levels, none of which uses an atomic.

Some lanes of a block share each result. A lane folds its own terms in a register; lanes in
different warps meet in shared memory, and those of one warp by shuffles. If the results are too
few to fill the GPU, several blocks each take a part of the terms, and a second kernel folds those.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pullback.backends.gpu import threads
from pullback.backends.gpu.hardware import Context
from pullback.backends.gpu.schedule import grid
from pullback.backends.gpu.threads import Assign, Barrier, Loop, Routine, Statement, at, when
from pullback.ir import Size, sizes, types
from pullback.ir.kernels import Buffer, Load, MapReduce, Scalar, Store, scalars
from pullback.ir.kernels.indexing import extent, flat_index, volume
from pullback.ir.sizes import Name

# Threads that read neighbouring elements together.
_COALESCED = 32
# A lane is worth having for this many terms, and a part for this many in each lane.
_TERMS_PER_LANE = 4
_FEWEST_TERMS = 32
# How many terms one accumulator takes before rounding errors call for another level.
_MOST_TERMS = 256


@dataclass(frozen=True)
class _Team:
    """The threads that share a result: `lanes` of them, `spacing` apart."""

    lanes: int
    spacing: int


def schedule_reduction(kernel: MapReduce, context: Context, level: int = 0) -> list[Routine]:
    kernel = grid.normalized(kernel, context)
    reduced = kernel.reduced
    kept = [axis for axis in kernel.axes if axis not in reduced]
    is_bounded = isinstance(volume(reduced), int)
    results = context.volume(kept)
    terms = max(context.volume(reduced), 1 if is_bounded else _COALESCED * _TERMS_PER_LANE)
    team = _choose_team(kernel.axes[-1] in reduced, results, terms, context)
    share = grid.power_of_two(
        max(results * terms / context.gpu.capacity, _FEWEST_TERMS), _MOST_TERMS
    )
    # The first level cuts even a typically short sum if nothing bounds its length.
    if terms <= 2 * share * team.lanes and (is_bounded or level > 0):
        return [_routine(kernel, team, Name("%part", 1), volume(reduced), kernel.stores, context)]

    part = Name(f"%part{level}", sizes.ceil_divide(volume(reduced), share * team.lanes))
    index = flat_index([a.size for a in (part, *kept)], list(map(extent, (part, *kept))))
    first, second = [], []
    for store in kernel.stores:
        if store.combine:
            partial = Buffer(f"{store.buffer}.partial", store.buffer.dtype, volume([part, *kept]))
            outer = _free_of(store.when, reduced)
            second.append(dataclasses.replace(store, value=Load(partial, index, ()), when=outer))
            store = dataclasses.replace(store, buffer=partial, index=index)
        first.append(store)
    return [
        _routine(kernel, team, part, share * team.lanes, first, context),
        *schedule_reduction(MapReduce((part, *kept), tuple(second)), context, level + 1),
    ]


def _choose_team(is_sum_contiguous: bool, results: int, terms: int, context: Context) -> _Team:
    useful = min(terms / _TERMS_PER_LANE, max(context.gpu.capacity / results, terms / _MOST_TERMS))
    if is_sum_contiguous:
        return _Team(grid.power_of_two(max(useful, min(terms / 2, _COALESCED)), context.threads), 1)
    neighbours = grid.power_of_two(2 * results - 1, _COALESCED)
    lanes = grid.power_of_two(useful, context.threads // neighbours)
    return _Team(lanes, context.threads // lanes)


def _routine(
    kernel: MapReduce,
    team: _Team,
    part: Name,
    span: Size,
    stores: Sequence[Store],
    context: Context,
) -> Routine:
    """Each block folds `span` terms of a few results, and leaves them as `stores` say."""
    reduced, thread = kernel.reduced, grid.thread_number(context)
    kept = [axis for axis in kernel.axes if axis not in reduced]
    width = context.threads // team.lanes
    group = Name("%group", sizes.ceil_divide(volume(kept), width))
    lane = thread // team.spacing % team.lanes
    result = group.size * width + (thread // team.lanes if team.spacing == 1 else thread % width)
    start = part.size * span
    left = sizes.minimum(volume(reduced) - start, span) if extent(part) != 1 else volume(reduced)
    step = Name("%step", sizes.ceil_divide(left - lane, team.lanes))

    totals = {s: Buffer(f"total{i}", s.buffer.dtype, 1) for i, s in enumerate(stores) if s.combine}
    folds = [dataclasses.replace(s, buffer=totals[s], index=0) if s.combine else s for s in stores]
    finished = [
        Store(s.buffer, s.index, Load(total, 0, ()), when=_free_of(s.when, reduced))
        for s, total in totals.items()
    ]
    combines = {total: store.combine for store, total in totals.items()}
    is_shared = team.lanes > 1 and team.lanes * team.spacing > context.gpu.warp
    slots = {t: Buffer(f"{t}.slots", t.dtype, context.threads) for t in combines if is_shared}
    term = threads.digits(reduced, start + step.size * team.lanes + lane)
    body = (
        grid.block_digits([part, group]),
        Assign(tuple(Store(total, 0, identity(s)) for s, total in totals.items())),
        at(kept, result, Loop(step, (term, Assign(tuple(folds))))),
        *_tree(combines, slots, team, lane, context),
        when([-lane], at(kept, result, Assign(tuple(finished)))),
    )
    summary = f"{team.lanes} lanes for each result" + f", {span} terms a part" * (extent(part) != 1)
    blocks = volume([part, group])
    return Routine("reduce", blocks, body, summary, tuple(slots.values()), tuple(combines))


def _tree(
    combines: dict[Buffer, str | None],
    slots: dict[Buffer, Buffer],
    team: _Team,
    lane: Size,
    context: Context,
) -> Iterator[Statement]:
    """The upper half of the lanes hands its totals to the lower half, until one lane is left."""
    thread = grid.thread_number(context)

    def joining(values: Sequence[Scalar]) -> Assign:
        pairs = zip(combines.items(), values, strict=True)
        return Assign(tuple(Store(total, 0, value, combine) for (total, combine), value in pairs))

    for half in (team.lanes >> i for i in range(1, team.lanes.bit_length())):
        distance = half * team.spacing
        if distance < context.gpu.warp:
            yield joining([threads.shuffle_down(Load(t, 0, ()), distance) for t in combines])
            continue
        # No slot is written twice, so one barrier for each round is enough.
        handed = Assign(tuple(Store(slots[t], thread, Load(t, 0, ())) for t in combines))
        yield when(scalars.in_range(lane - half, half), handed)
        yield Barrier()
        yield when(
            [half - 1 - lane], joining([Load(slots[t], thread + distance, ()) for t in combines])
        )


def identity(store: Store) -> Scalar:
    dtype = store.buffer.dtype
    return scalars.literal(types.lowest(dtype) if store.combine == "maximum" else 0, dtype)


def _free_of(conditions: scalars.Conditions, axes: Sequence[Name]) -> scalars.Conditions:
    return tuple(c for c in conditions if sizes.names_in(c).isdisjoint(axes))
