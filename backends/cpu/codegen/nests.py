"""Spell out a loop nest, one register tile at a time.

    for each tile of the kept axes, without the masks of gathered rows that exist:
        accumulators = identity
        for each tile of the reduced axes:
            if the tile is in the interior: the body without masks
            else: the body with them
        store the accumulators

The ragged end of a loop is one more condition, and shares its masks with padding.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import TypeAlias

from pullback.backends.cpu.codegen.tiling import Point, TiledAxes
from pullback.backends.cpu.codegen.vectors import Scope, Vectorizer, Write
from pullback.backends.cpu.lanes import Lanes, is_transposed
from pullback.backends.cpu.loops import Nest, Tile
from pullback.backends.tir import functions
from pullback.backends.tir.builder import Value, Variable, constant
from pullback.ir import Size, sizes
from pullback.ir.kernels import Buffer, Load, MapReduce, Scalar, Store, scalars
from pullback.ir.kernels.indexing import extent
from pullback.ir.kernels.scalars import NEVER, Conditions, Substitution
from pullback.ir.sizes import Name

Emit: TypeAlias = Callable[[Scope, Sequence[Store]], None]

# With fewer accumulators than this, unrolled terms get their own, to hide an addition's latency.
_CHAINS = 4
# LLVM's time to rewrite a loop's addresses soars with their number, and it saves only a few
# instructions a pass. So beyond this many it is not told that the counter counts.
_MOST_ADDRESSES = 24


def emit_nest(scope: Scope, nest: Nest) -> None:
    if all(extent(axis) != 0 for axis in nest.kernel.kept):
        scope = scope.hiding(nest.hidden)
        if nest.sweeps:
            _Emitter(_clearing(nest)).emit(scope)
        _Emitter(dataclasses.replace(nest, resumes=nest.resumes or nest.sweeps)).emit(scope)


def _clearing(nest: Nest) -> Nest:
    stores = tuple(
        Store(x.buffer, x.index, x.identity, when=x.when) for x in nest.kernel.stores if x.combine
    )
    return Nest(MapReduce(nest.kernel.kept, stores), Tile(nest.tile.lanes))


class _Emitter(TiledAxes):
    def __init__(self, nest: Nest) -> None:
        super().__init__(nest)
        self.stores = [self._bounded(store.rewritten(self.tiled)) for store in nest.kernel.stores]
        kept = [axis for axis in self.copies if axis not in self.reduced]
        self.sums = [i for i, store in enumerate(self.stores) if store.combine]
        self.summing = [] if nest.sweeps else self.loops_of(self.reduced)
        self.kept_points = self.points_of(kept)
        is_few = len(self.kept_points) * len(self.sums) < _CHAINS and not nest.resumes
        self.chain_names = {self.copies[axis] for axis in (self.copies if is_few else kept)}
        self.access_count = len(self.points) * (len(nest.kernel.loads) + len(self.stores))
        self.accumulators: dict[tuple[int, Point], Variable] = {}

    def _bounded(self, store: Store) -> Store:
        """Beyond the end of a loop, a store is skipped and a term is the identity."""
        summed = self.reduced if store.combine else ()
        when = [c for axis, test in self.in_bounds.items() if axis not in summed for c in test]
        counts = scalars.conditions(c for axis in summed for c in self.in_bounds[axis])
        value = scalars.apply("select", scalars.holds(counts), store.value, store.identity)
        return dataclasses.replace(
            store, value=value, when=scalars.conditions([*store.when, *when])
        )

    def emit(self, scope: Scope) -> None:
        """Gathered rows are tested as far out as they are known, which frees the loops within."""
        summing = self.summing
        loops = [trip for trip in self.loops_of(self.nest.order) if trip not in summing]
        rows = [
            condition
            for condition in _conditions_in(self.stores)
            if scalars.data_in(condition) and sizes.names_in(condition).isdisjoint(summing)
            if self._at_worst(condition)
        ]
        picks = {name for condition in rows for name in sizes.names_in(condition)}
        depth = max((i + 1 for i, trip in enumerate(loops) if trip in picks), default=0)
        outer, inner = loops[:depth], loops[depth:]
        # What every store depends on, such as a scatter's row, decides whether there is any work.
        vital = [c for c in rows if all(c in x.when and not x.combine for x in self.stores)]
        vital = [c for c in vital if sizes.names_in(c).isdisjoint(self.copies.values())]
        with _looping(scope, outer) as here:
            for trip in outer[-1:]:
                with _only_if(here, map(self.later(trip).size, vital)):
                    _prefetch(here, self.rows_ahead(self.stores, trip, [*inner, *summing]))
            with _only_if(here, vital):
                self._either(
                    here,
                    _assuming(set(vital), self.stores) if vital else self.stores,
                    # With no loop to free, one test of all conditions will do.
                    [c for c in rows if c not in vital] if inner or summing else (),
                    partial(self._tiles, inner, self._tested_body),
                    partial(self._tiles, inner, self._body),
                )

    def _tiles(
        self, loops: Sequence[Name], body: Emit, scope: Scope, stores: Sequence[Store]
    ) -> None:
        b, summing = scope.builder, self.summing
        chains = dict.fromkeys(map(self._chain, self.points))
        with _looping(scope, loops) as outer:
            if loops and not summing and self.access_count > _MOST_ADDRESSES:
                outer = outer.naming({loops[-1]: b.opaque(outer.names[loops[-1].text])})
            for i, chain in itertools.product(self.sums, chains):
                self.accumulators[i, chain] = b.variable(self._start(outer, stores[i], chain))
            with _looping(outer, summing[:-1]) as middle:
                self._fetch(middle)
                with _looping(middle, summing[-1:]) as inner:
                    _prefetch(inner, self.lines_ahead(stores))
                    body(inner, stores)
            self._store_sums(outer)

    def _fetch(self, scope: Scope) -> None:
        first = dict.fromkeys([*self.copies.values(), *self.lanes.names], 0)
        for fetch in self.nest.fetches:
            index = sizes.substitute(self.tiled.size(fetch.index), first)
            with _only_if(scope, fetch.when), _looping(scope, [fetch.line]) as inner:
                _prefetch(inner, [(fetch.buffer, index)])

    def _start(self, scope: Scope, store: Store, chain: Point) -> Value:
        if self.nest.resumes:
            held = scalars.load(store.buffer, store.index, store.when)
            return Vectorizer(scope, self.lanes).value(Substitution(dict(chain)).scalar(held))
        # LLVM can drop an addition to −0, but not one to +0. No terms must still give +0.
        start = store.identity.value or (0 if self.summing else -0.0)
        return scope.builder.widened(constant(start, store.buffer.dtype), self.lanes.width)

    def _chain(self, point: Point) -> Point:
        return tuple(pair for pair in point if pair[0] in self.chain_names)

    def _either(
        self,
        scope: Scope,
        stores: Sequence[Store],
        conditions: Iterable[Size],
        unmasked: Emit,
        masked: Emit,
    ) -> None:
        """Emit the stores twice: without the masks that a test here can rule out, and with them."""
        worst = {c: tests for c in conditions if (tests := self._at_worst(c))}
        interior = scalars.conditions(itertools.chain(*worst.values()))
        if not worst or interior == NEVER:
            unmasked(scope, stores)
            return
        b = scope.builder
        with b.block() as inside:
            unmasked(scope, _assuming(set(worst), stores))
        with b.block() as outside:
            masked(scope, stores)
        b.branch(Vectorizer(scope).value(scalars.holds(interior)), inside, outside)

    def _tested_body(self, scope: Scope, stores: Sequence[Store]) -> None:
        self._either(scope, stores, _conditions_in(stores), self._body, self._body)

    def _at_worst(self, condition: Size) -> list[Size]:
        """The condition wherever in the tile it may be hardest to meet, if a scalar can tell."""
        if scalars.data_in(condition):
            if self.lanes.names & sizes.names_in(condition):
                return []
            return [Substitution(dict(point)).size(condition) for point in self.points]
        corner: dict[Name, Size] = {}
        for name in (*self.copies.values(), *self.lane_names.values()):
            if not isinstance(step := sizes.slope(condition, name), int):
                return []
            corner[name] = extent(name) - 1 if step < 0 else 0
        worst = sizes.substitute(condition, corner)
        return [] if sizes.at_most(worst, -1) else [worst]

    def _body(self, scope: Scope, stores: Sequence[Store]) -> None:
        v = Vectorizer(scope, self.lanes)
        at = [Substitution(dict(point)) for point in self.points]
        for load in scalars.loads_in(root for store in stores for root in store.roots):
            if self.lanes.short_row(load):
                # All addresses first, so that they have reached the stack when they are needed.
                for copy in (here.scalar(load) for here in at):
                    if isinstance(copy, Load) and (row := self.lanes.short_row(copy)):
                        v.locate(row)
            if self._is_transposed(load):
                rows = [v.value(scalars.load(load.buffer, *row)) for row in self._rows(load)]
                stored = [v.b.cast(row, scope.pointers[load.buffer].dtype) for row in rows]
                for here, column in zip(at, v.transposed(stored), strict=False):
                    v.known[here.scalar(load)] = functions.cast(v.b, column, load.dtype)
        if self.nest.joins and not self.sums:
            for here, store in itertools.product(at, stores):
                _join(v, store.rewritten(here), self.nest.joins)
            return
        results: dict[int, list[Value]] = {i: [] for i in range(len(stores)) if i not in self.sums}
        for point, here in zip(self.points, at, strict=True):
            for i, store in enumerate(stores):
                if store.combine:
                    accumulator = self.accumulators[i, self._chain(point)]
                    _accumulate(v, accumulator, store.combine, here.scalar(store.value))
                else:
                    results[i].append(v.value(here.scalar(store.value)))
        writes: list[Write] = []
        for i, values in results.items():
            store = stores[i]
            places = [(here.size(store.index), here.conditions(store.when)) for here in at]
            if self._is_transposed(store):
                stored = [v.b.cast(value, scope.pointers[store.buffer].dtype) for value in values]
                places, values = self._rows(store), v.transposed(stored)
            writes += [Write(store.buffer, *at, y) for at, y in zip(places, values, strict=True)]
        v.store_all(writes)

    def _is_transposed(self, access: Load | Store) -> bool:
        across = self.nest.tile.across
        if across not in self.copies:
            return False
        moving = {self.copies[across], *self.lanes.names}
        if any(value.names & moving for c in access.when for value in scalars.data_in(c)):
            return False
        return is_transposed(access.index, self.lanes.spread(access.index), self.copies[across])

    def _rows(self, access: Load | Store) -> list[tuple[Size, Conditions]]:
        """The access with lanes and copies swapped: one contiguous run for each lane."""
        (lane,), (copy,) = self.lane_names.values(), self.copies.values()
        rows = []
        for number in range(self.lanes.width):
            swap = Substitution({lane: number, copy: lane.size})
            when = [*map(swap.size, access.when), extent(copy) - 1 - lane.size]
            rows.append((swap.size(access.index), scalars.conditions(when)))
        return rows

    def _store_sums(self, scope: Scope) -> None:
        b = scope.builder
        across_lanes = any(axis in self.reduced for axis in self.lane_names)
        v = Vectorizer(scope, Lanes() if across_lanes else self.lanes)
        writes: list[Write] = []
        for i in self.sums:
            store = self.stores[i]
            combine = partial(functions.apply, b, store.combine or "add")
            totals = [reduce(combine, self._chains(i, point)) for point in self.kept_points]
            totals = v.folded(store.combine or "add", totals) if across_lanes else totals
            for point, total in zip(self.kept_points, totals, strict=True):
                here = Substitution(dict(point))
                index, when = here.size(store.index), here.conditions(store.when)
                if self.nest.joins and not self.nest.resumes:
                    total = combine(v.value(scalars.load(store.buffer, index, when)), total)
                if self.nest.finish:
                    # A name of its own for each sum, since `v` remembers what it has computed.
                    own = Load(Buffer("%sums", total.dtype, len(totals)), len(writes), ())
                    v.known[own] = total
                    finish = here.scalar(self.tiled.scalar(self.nest.finish))
                    # Now, or its operands would wait in registers until all loads are done.
                    total = b.evaluated(v.value(scalars.product_as(own).scalar(finish)))
                writes.append(Write(store.buffer, index, when, total))
        # Only now, since the repeated last row of a matrix tile shares its address.
        v.store_all(writes)

    def _chains(self, store: int, point: Point) -> list[Value]:
        chains = self.accumulators.items()
        return [x.current for (i, chain), x in chains if i == store and set(point) <= set(chain)]


@contextmanager
def _looping(scope: Scope, trips: Sequence[Name]) -> Iterator[Scope]:
    with ExitStack() as stack:
        for trip in trips:
            count = Vectorizer(scope).size(extent(trip))
            scope = scope.naming({trip: stack.enter_context(scope.builder.loop(count))})
        yield scope


@contextmanager
def _only_if(scope: Scope, conditions: Iterable[Size]) -> Iterator[None]:
    with scope.builder.block() as body:
        yield
    if body:
        when = scalars.holds(scalars.conditions(conditions))
        scope.builder.branch(Vectorizer(scope).value(when), body)


def _prefetch(scope: Scope, lines: Iterable[tuple[Buffer, Size]]) -> None:
    v = Vectorizer(scope)
    for buffer, index in lines:
        scope.builder.prefetch(scope.pointers[buffer], v.size(index))


def _accumulate(v: Vectorizer, accumulator: Variable, function: str, term: Scalar) -> None:
    v.b.assign(accumulator, _combined(v, function, term, accumulator.current))


def _join(v: Vectorizer, store: Store, function: str) -> None:
    if store.when != NEVER:
        held = v.load(Load(store.buffer, store.index, store.when))
        v.store(store.buffer, store.index, store.when, _combined(v, function, store.value, held))


def _combined(v: Vectorizer, function: str, term: Scalar, total: Value) -> Value:
    """A term must round alike with and without its masks, since threads move a tile's bounds."""
    match term:
        case scalars.Apply("select", (scalars.Holds() as test, *sides)) if function == "add":
            totals = [_combined(v, function, side, total) for side in sides]
            return functions.apply(v.b, "select", v.value(test), *totals)
    operands: Sequence[Scalar] = [term]
    if function == "add" and (factors := scalars.float_factors(term)):
        function, operands = "fma", factors
    return functions.apply(v.b, function, *map(v.value, operands), total)


def _conditions_in(stores: Sequence[Store]) -> dict[Size, None]:
    found = [c for store in stores if not store.combine for c in store.when]
    for scalar in scalars.subexpressions(root for store in stores for root in store.roots):
        if isinstance(scalar, Load | scalars.Holds):
            found += scalar.when if isinstance(scalar, Load) else scalar.conditions
    return dict.fromkeys(found)


def _assuming(true: set[Size], stores: Sequence[Store]) -> list[Store]:
    def open_ones(when: Conditions) -> Conditions:
        return tuple(condition for condition in when if condition not in true)

    def unmasked(scalar: Scalar) -> Scalar:
        if isinstance(scalar, Load):
            return Load(scalar.buffer, scalar.index, open_ones(scalar.when))
        is_test = isinstance(scalar, scalars.Holds)
        return scalars.holds(open_ones(scalar.indices)) if is_test else scalar

    rewriter = scalars.Rewriter(on_scalar=unmasked)
    return [dataclasses.replace(s, when=open_ones(s.when)).rewritten(rewriter) for s in stores]
