"""Walks: a block owns a tile of rows, and its tile of the square stays in registers.

    stage the block's own operands, such as the queries
    for each tile of columns in the block's span:
        wait for its operands; barrier; start to fetch the next ones
        scores = own × walkedᵀ
        raise the rows' maxima, and scale the sums that depend on them
        totals += terms, or terms × vectors
    join the totals of the threads that share a row, and store them

Rows here are the walk's own axis, whichever side of the square that is.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from pullback.backends.gpu import threads
from pullback.backends.gpu.hardware import Context
from pullback.backends.gpu.schedule import grid, staging
from pullback.backends.gpu.schedule.products import Sums, accumulators, stored_as
from pullback.backends.gpu.schedule.tiles import Tile
from pullback.backends.gpu.schedule.walk_tiles import (
    Operand,
    Operands,
    WalkTile,
    choose_tile,
    padded,
)
from pullback.backends.gpu.threads import (
    Assign,
    Barrier,
    Body,
    Registers,
    Statement,
    ThreadProgram,
    assign,
    at,
    unrolled,
)
from pullback.ir import Size, sizes
from pullback.ir.graph import postorder
from pullback.ir.kernels import Load, Scalar, Store, Walk, scalars
from pullback.ir.kernels.indexing import extent
from pullback.ir.kernels.scalars import apply, literal
from pullback.ir.kernels.walks import GRAIN, Held, Total, shift
from pullback.ir.sizes import Name

# The operands' tiles are of no more use when the results need theirs.
_WALKING, _FINISHING = 1, 2


def schedule_walk(walk: Walk, context: Context) -> ThreadProgram:
    operands = Operands(walk, context)
    # Lowering has asked whether it fits, and knew nothing of views.
    tile = choose_tile(operands, context.with_unaligned(frozenset()))
    assert tile is not None
    walker = _Walker(operands, tile, context.with_threads(tile.threads))
    summary = f"tiles of {tile.rows}×{tile.columns} {operands.units}"
    program = grid.over_blocks("walk", summary, (*walk.axes[:-1], walker.number), *walker.body())
    return dataclasses.replace(program, threads=tile.threads)


class _Walker:
    def __init__(self, operands: Operands, tile: WalkTile, context: Context) -> None:
        self.walk = walk = operands.walk
        self.operands, self.tile, self.context, self.own = operands, tile, context, walk.axes[-1]
        self.number = Name("%own_tile", sizes.ceil_divide(extent(self.own), tile.rows))
        self.first = self.number.size * tile.rows
        self.current = Name("%walked_tile", sizes.ceil_divide(extent(walk.walked), tile.columns))
        self.feeds: dict[Operand, staging.Feed] = {}
        for i, x in enumerate([*operands.own, *operands.walked]):
            axis, rows, stages = (self.own, tile.rows, 1)
            if x in operands.walked:
                axis, rows, stages = walk.walked, tile.columns, 2
            shared = Tile(f"operand{i}", x.dtype, rows, padded(x.depth), stages, _WALKING)
            self.feeds[x] = staging.Feed(shared, x.value, [axis], [x.depth], context)

        def sums(held: Held, columns: int) -> Sums:
            mma = operands.mmas[held]
            return accumulators(held.name, mma, held.dtype, tile.rows, columns, context)

        self.sums = {x.held: sums(x.held, tile.columns) for x in walk.scores}
        self.square = self.sums[walk.scores[0].held]
        self.sums |= {x.held: sums(x.held, padded(x.width)) for x in walk.totals if x.width}
        self.held: dict[Scalar, Load] = {x: own.own for x, own in self.sums.items()}
        self.held |= {
            x.held: self._per_row(x.held.name, x.held) for x in walk.totals if not x.width
        }
        self.peaks = {x.peak for x in walk.totals if x.peak}

        # What is the same along a row is computed once, and what is along a column once a step.
        terms = [total.term for total in walk.totals]
        self.of_rows = {
            x: self._per_row(f"of_row{i}", x) for i, x in enumerate(_free_of(walk.walked, terms))
        }
        along = (x for x in _free_of(self.own, terms) if walk.walked in x.names)
        self.of_columns = {
            x: threads.Shared(f"of_column{i}", x.dtype, 2 * tile.columns, _WALKING)
            for i, x in enumerate(along)
        }

    def _per_row(self, name: str, like: Scalar) -> Load:
        row = self.square.row
        return Load(Registers(name, like.dtype, extent(row)), row.size, ())

    def _per_point(self, name: str, like: Scalar) -> Load:
        registers = Registers(name, like.dtype, self.square.registers.count)
        return Load(registers, self.square.own.index, ())

    def body(self) -> Body:
        start, count = (
            Name("%first_tile", extent(self.current)),
            Name("%tiles", extent(self.current) + 1),
        )
        first, stop = self._span()
        step, ahead = Name("%step", count.size), Name("%ahead", count.size)
        fetch, stash = self._fetching(start.size + ahead.size, ahead.size % 2)
        own = [self.feeds[x] for x in self.operands.own]
        pipeline = (
            *staging.wait(self.context),
            Barrier(),
            at([ahead], step.size + 1, *fetch),
            *staging.commit(self.context),
            threads.Define({self.current: start.size + step.size}),
            *self._step(step.size % 2),
            at([ahead], step.size + 1, *stash),
        )
        return (
            threads.Define({start: first, count: sizes.maximum(stop - first, 0)}),
            *(s for x in own for s in (*x.start(self.first, 0), *x.finish(self.first, 0))),
            at([ahead], 0, *fetch, *stash),
            *staging.commit(self.context),
            *(self._setting(x, x.identity) for x in self.walk.totals),
            unrolled(self.square.row, *self._at_row(), _stores(self.of_rows)),
            threads.Loop(step, pipeline),
            *staging.wait(self.context),
            *self._epilogue(),
        )

    def _span(self) -> tuple[Size, Size]:
        """In tiles."""
        if not self.walk.span:
            return 0, extent(self.current)
        rows = range(0, self.tile.rows, GRAIN)
        points = (sizes.minimum(self.first + row, extent(self.own) - 1) for row in rows)
        each = [scalars.Substitution({self.own: point}) for point in points]
        firsts, stops = ([scalars.as_index(at.scalar(x)) for at in each] for x in self.walk.span)
        first, stop = (
            functools.reduce(sizes.minimum, firsts),
            functools.reduce(sizes.maximum, stops),
        )
        return first // self.tile.columns, sizes.ceil_divide(stop, self.tile.columns)

    def _fetching(self, number: Size, stage: Size) -> tuple[Body, Body]:
        """From memory to registers, and from those to a stage of the tiles."""
        columns, thread = self.tile.columns, self.context.thread
        place = self.current.size * columns, 0, stage
        feeds = [self.feeds[x] for x in self.operands.walked]
        fetch: list[Statement] = [s for x in feeds for s in x.start(*place)]
        stash: list[Statement] = [s for x in feeds for s in x.finish(*place)]
        for value, shared in self.of_columns.items():
            held, has_column = Registers(f"{shared}_next", value.dtype, 1), [columns - 1 - thread]
            point = threads.clamped("%last_column", [self.walk.walked], place[0] + thread)
            fetch.append(threads.when(has_column, *point, assign(held, 0, value)))
            write = assign(shared, stage * columns + thread, Load(held, 0, ()))
            stash.append(threads.when(has_column, write))
        naming = threads.Define({self.current: number})
        return (naming, *fetch), (naming, *stash)

    def _step(self, stage: Size) -> Iterator[Statement]:
        walk, square, operands = self.walk, self.square, self.operands

        def tile_of(operand: Operand) -> Tile:
            tile = self.feeds[operand].tile
            return tile.stage(stage % tile.stages)

        for score in walk.scores:
            sums, (left, right) = self.sums[score.held], operands.of[score.held]
            yield sums.update(literal(0, score.held.dtype))
            yield from sums.add_product(tile_of(left), tile_of(right).T)

        slot = stage * self.tile.columns + square.position[1]
        known = self.held | self.of_rows
        known |= {x: Load(shared, slot, ()) for x, shared in self.of_columns.items()}
        for total in (x for x in walk.totals if x.held in self.peaks):
            yield from self._raised(total, known)

        terms, stores = {}, []
        for total in (x for x in walk.totals if x.held not in self.peaks):
            term = self._real(scalars.Replacement(known).scalar(total.term), total)
            if total.vector:
                term = stored_as(term, operands.of[total.held][0].dtype)
                terms[total] = self._per_point(f"{total.held.name}_terms", term)
            place = terms.get(total, self.held[total.held])
            stores.append(
                Store(place.buffer, place.index, term, None if total.vector else total.combine)
            )
        yield square.each(*self._at_point(), Assign(tuple(stores)))
        for total, term in terms.items():
            staged, weights = square.as_left(f"{total.held.name}_left", term)
            yield from staged
            yield from self.sums[total.held].add_product(weights, tile_of(*operands.of[total.held]))

    def _raised(self, total: Total, known: dict[Scalar, Load]) -> Iterator[Statement]:
        """Take the tile into a maximum, and scale what has been summed under the old one."""
        row, name, peak = self.square.row, total.held.name, self.held[total.held]
        old, base, factor = (self._per_row(f"{name}_{x}", peak) for x in ("old", "shift", "factor"))
        term = scalars.Replacement(known).scalar(total.term)
        kept = self._per_point(f"{name}_terms", term)
        raising = Store(peak.buffer, peak.index, self._real(term, total), "maximum")
        yield unrolled(row, _stores({peak: old}))
        yield self.square.each(*self._at_point(), Assign((raising, *_stores({term: kept}).stores)))
        yield from self._joined(total)
        # Only a maximum of +∞ lowers the shift. That sum is infinite, and no part may become 0 · ∞.
        fall = apply("minimum", apply("subtract", old, shift(peak)), literal(0, peak.dtype))
        scale = apply("exp", fall)
        yield unrolled(row, _stores({shift(peak): base, scale: factor}))
        for scaled in (x for x in self.walk.totals if x.peak is total.held):
            yield self._setting(scaled, apply("multiply", self.held[scaled.held], factor))
        known |= {total.term: kept, shift(total.held): base}

    def _epilogue(self) -> Iterator[Statement]:
        for total in self.walk.totals:
            if not total.vector and total.held not in self.peaks:
                yield from self._joined(total)
        reading, square = scalars.Replacement(self.held), self.square
        share = sizes.substitute(square.position[1], {square.column: 0})
        for store in self.walk.stores:
            parts = scalars.subexpressions([store.value])
            store = store.rewritten(reading)
            if vectors := [x for x in self.walk.totals if x.vector and x.held in parts]:
                yield from self._drained(store, *vectors)
            else:
                write = at([self.own], self.first + square.position[0], Assign((store,)))
                yield threads.when([-share], unrolled(square.row, write))

    def _drained(self, store: Store, total: Total) -> Body:
        """Through shared memory, since a thread holds too few neighbours to store them well."""
        assert total.width is not None
        sums, dtype, context = self.sums[total.held], store.buffer.dtype, self.context
        results = Registers(f"{store.buffer}_results", dtype, sums.registers.count)
        column = threads.clamped("%last_column", [total.width], sums.position[1])
        finish = sums.each(*self._at_row(), *column, assign(results, sums.own.index, store.value))
        sides = [(self.own, self.first, sums.rows), (total.width, 0, sums.columns)]
        is_turned = sizes.slope(store.index, self.own) == 1 and extent(total.width) != 1
        (down, top, rows), (along, left, columns) = sides[::-1] if is_turned else sides
        # Each result has a phase of its own, so that they all share their memory.
        phase = _FINISHING + self.walk.totals.index(total)
        tile = Tile(f"{store.buffer}_tile", dtype, rows, columns, phase=phase)
        stores = [dataclasses.replace(store, value=scalars.Product(dtype))]
        return (
            finish,
            Barrier(),
            sums.store(tile.T if is_turned else tile, Load(results, sums.own.index, ())),
            Barrier(),
            staging.drain(tile, stores, [down], [along], (top, left), context),
        )

    def _joined(self, total: Total) -> Body:
        registers = self.held[total.held].buffer
        assert isinstance(registers, Registers)
        return self.square.across_rows(registers, total.combine)

    def _setting(self, total: Total, value: Scalar) -> Statement:
        if total.vector:
            return self.sums[total.held].update(value)
        return unrolled(self.square.row, _stores({value: self.held[total.held]}))

    def _at_row(self) -> Body:
        """Past an edge, a thread repeats the last point."""
        return threads.clamped("%last_row", [self.own], self.first + self.square.position[0])

    def _at_point(self) -> Body:
        return *self._at_row(), *threads.clamped("%last_column", [self.walk.walked], self._column)

    @property
    def _column(self) -> Size:
        return self.current.size * self.tile.columns + self.square.position[1]

    def _real(self, term: Scalar, total: Total) -> Scalar:
        exists = scalars.conditions([extent(self.walk.walked) - 1 - self._column])
        return apply("select", scalars.holds(exists), term, total.identity)


def _stores(places: dict[Scalar, Load]) -> Assign:
    return Assign(tuple(Store(x.buffer, x.index, value) for value, x in places.items()))


def _free_of(axis: Name, roots: Sequence[Scalar]) -> list[Scalar]:
    """The largest parts that read memory, and depend neither on the axis nor on what is held."""

    @functools.cache
    def is_free(x: Scalar) -> bool:
        return not isinstance(x, Held) and axis not in x.names and all(map(is_free, x.children))

    parts = postorder(roots, lambda x: () if is_free(x) else x.children)
    return [x for x in parts if is_free(x) and scalars.loads_in([x])]
