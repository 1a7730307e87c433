"""Cut a pipeline of strips into streams, which neither wait for each other nor share any cell.

    for each strip:                      for each stream s, for each of its strips:
        small[i] += …          ->            copies[s][i] += …
        large[j] += …                        large[j] += …
                                         small += Σ copies

A small table would pass from core to core with every turn, so each stream has a copy. A large table
is shared, which is safe if its indices are sorted and the streams part between two runs. That is
tested on each call, and if they are not sorted the first stream takes everything.

The streams follow from the data alone, so the thread count changes no bit.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from pullback.backends.common.tiling import LEVELS, Step, Streams, Strips
from pullback.backends.cpu.schedule import Context
from pullback.ir import Size
from pullback.ir.kernels import Buffer, Load, MapReduce, Scalar, Scatter, Store, scalars
from pullback.ir.kernels.indexing import axes_in, extent
from pullback.ir.sizes import Name
from pullback.ir.types import BOOL, INT64

_STREAMS = 4
# A table is worth copying if each cell of each copy gets this many terms.
_TERMS_PER_CELL = 4


def with_streams(steps: Iterable[Step], context: Context) -> Iterator[Step]:
    for step in steps:
        yield from _in_streams(step, context) if isinstance(step, Strips) else [step]


def _in_streams(cut: Strips, context: Context) -> list[Step]:
    """The strips, with what must run before and after them if they can be streams."""
    if not (scatters := _accumulating(cut)):
        return [cut]
    small = [x.writes[0] for x in scatters if _is_worth_copying(x, cut, context)]
    edges = Buffer("edges", INT64, _STREAMS + 1)
    match [scatter for scatter in scatters if scatter.writes[0] not in small]:
        case []:
            parting = [_storing(edges, map(scalars.index_value, _even_edges(cut)))]
        case [large] if row := _row_of_each_position(large, cut):
            parting = list(_parting_between_runs(edges, row, cut))
        case _:
            return [cut]
    copies = {x: Buffer(f"{x}.copies", x.dtype, (_STREAMS - 1) * x.count) for x in small}
    return [
        *parting,
        *map(_clearing, copies.values()),
        dataclasses.replace(cut, streams=Streams(_STREAMS, edges, copies)),
        *map(_adding_up, copies, copies.values()),
    ]


def _accumulating(cut: Strips) -> list[Scatter]:
    """The scatters at which strips take turns, if those only add, and nothing else needs turns."""
    steps = [step for step in cut.steps if not cut.accumulated.isdisjoint(step.writes)]
    sums = [step for step in steps if type(step) is Scatter and step.stores[0].combine == "add"]
    is_plain = sums == steps and cut.accumulated.isdisjoint(cut.reads)
    return sums if is_plain and cut.is_elastic else []


def _is_worth_copying(scatter: Scatter, cut: Strips, context: Context) -> bool:
    (store,), length = scatter.stores, LEVELS[cut.level][1].size
    row = [axis for axis in axes_in(store.index) if extent(axis) != length]
    terms = context.size(cut.total) * context.volume(row)
    cells = _STREAMS * context.size(store.buffer.count)
    is_cached = cells * store.buffer.dtype.itemsize <= context.machine.cache_bytes
    return is_cached and terms >= _TERMS_PER_CELL * cells


def _position(cut: Strips) -> Name:
    return Name("%position", cut.total)


def _row_of_each_position(scatter: Scatter, cut: Strips) -> Scalar | None:
    """The row that it adds to, if rows come in runs and are known before the strips.

    Positions that add to none count as beyond all rows.
    """
    (store,), (start, length) = scatter.stores, LEVELS[cut.level]
    if not (key := scatter.run_key) or extent(axis := scatter.colliding[0]) != length.size:
        return None
    beyond = scalars.index_value(store.buffer.count)
    row = scalars.apply("select", scalars.holds(store.when), _wide(key), beyond)
    definitions = dict(_private_values(cut, axis))
    row = scalars.Rewriter(on_scalar=lambda x: definitions.get(x, x)).scalar(row)
    written = {buffer for step in cut.steps for buffer in step.writes}
    if any(load.buffer in written for load in scalars.loads_in([row])):
        return None
    return scalars.Substitution({start: 0, axis: _position(cut).size}).scalar(row)


def _private_values(cut: Strips, axis: Name) -> Iterator[tuple[Scalar, Scalar]]:
    """The loads of what a strip computes once for each of its points, and their values."""
    for step in cut.steps:
        if isinstance(step, MapReduce) and list(map(extent, step.axes)) == [extent(axis)]:
            for store in step.reindexed([axis], {step.axes[0]: axis.size}).stores:
                if store.buffer in cut.private and store.index == axis.size and not store.when:
                    yield Load(store.buffer, store.index, ()), store.value


def _even_edges(cut: Strips) -> Sequence[Size]:
    return [cut.total * i // _STREAMS for i in range(_STREAMS + 1)]


def _parting_between_runs(edges: Buffer, row: Scalar, cut: Strips) -> Iterator[MapReduce]:
    """Each even edge moves back to the start of its run, which is the count of lower rows."""
    position, rows = _position(cut), Buffer("rows", INT64, cut.total)
    yield MapReduce((position,), (Store(rows, position.size, row),))

    def at(place: Size) -> Scalar:
        return scalars.load(rows, place, scalars.in_range(place, cut.total))

    def counting(name: str, above: Scalar) -> Store:
        is_lower = scalars.apply("less", at(position.size), above, dtype=BOOL)
        return Store(Buffer(name, INT64, 1), 0, _wide(is_lower), "add")

    counts = (
        counting("descents", at(position.size - 1)),
        *(counting(f"start{i}", at(_even_edges(cut)[i])) for i in range(1, _STREAMS)),
    )
    yield MapReduce((position,), counts)

    descents, *starts = (scalars.load(count.buffer, 0) for count in counts)
    zero, end = scalars.index_value(0), scalars.index_value(cut.total)
    is_sorted = scalars.apply("equal", descents, zero, dtype=BOOL)
    inner = (scalars.apply("select", is_sorted, start, end) for start in starts)
    yield _storing(edges, [zero, *inner, end])


def _wide(x: Scalar) -> Scalar:
    return scalars.apply("cast", x, dtype=INT64)


def _storing(buffer: Buffer, values: Iterable[Scalar]) -> MapReduce:
    return MapReduce((), tuple(Store(buffer, i, value) for i, value in enumerate(values)))


def _clearing(copies: Buffer) -> MapReduce:
    cell = Name("%cell", copies.count)
    return MapReduce((cell,), (Store(copies, cell.size, scalars.literal(0, copies.dtype)),))


def _adding_up(table: Buffer, copies: Buffer) -> MapReduce:
    cell = Name("%cell", table.count)
    total = scalars.load(table, cell.size)
    for i in range(_STREAMS - 1):
        total = scalars.apply("add", total, scalars.load(copies, i * table.count + cell.size))
    return MapReduce((cell,), (Store(table, cell.size, total),))
