"""Spell out a loop nest, one register tile at a time.

    for each tile of the kept axes:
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
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import TypeAlias

from pullback.backends.arena import CACHE_LINE
from pullback.backends.cpu.codegen import functions
from pullback.backends.cpu.codegen.builder import Value, Variable, constant
from pullback.backends.cpu.codegen.vectors import Scope, Vectorizer, Write
from pullback.backends.cpu.lanes import Lanes
from pullback.backends.cpu.loops import Nest
from pullback.backends.cpu.schedule.tiles import is_transposed
from pullback.ir import Size, sizes, types
from pullback.ir.kernels import Buffer, Load, MapReduce, Scalar, Store, scalars
from pullback.ir.kernels.axes import accesses
from pullback.ir.kernels.indexing import extent
from pullback.ir.kernels.scalars import NEVER, Conditions, Substitution
from pullback.ir.sizes import Name

Point: TypeAlias = tuple[tuple[Name, int], ...]
Emit: TypeAlias = Callable[[Scope, Sequence[Store]], None]

# With fewer accumulators than this, unrolled terms get their own, to hide an addition's latency.
_CHAINS = 4


def emit_nest(scope: Scope, nest: Nest) -> None:
    if all(extent(axis) != 0 for axis in nest.kernel.axes if axis not in nest.kernel.reduced):
        _Emitter(nest).emit(scope)


class _Emitter:
    """Each axis becomes `(trip · unroll + copy) · lanes + lane`."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        kernel, tile = nest.kernel, nest.tile
        self.reduced = kernel.reduced
        self.lane_names = {a: Name(a.text + "v", n) for a, n in tile.lanes.items() if n > 1}
        self.lanes = Lanes(list(self.lane_names.values()))
        self.copies = {a: Name(a.text + "u", n) for a, n in tile.unroll.items() if n > 1}
        counts = {axis: sizes.ceil_divide(extent(axis), tile.count(axis)) for axis in kernel.axes}
        self.trips = {a: Name(a.text + "t", n) for a, n in counts.items() if n != 1}
        positions: dict[Name, Size] = {}
        for axis in kernel.axes:
            trip, copy, lane = (
                names[axis].size if axis in names else 0
                for names in (self.trips, self.copies, self.lane_names)
            )
            positions[axis] = trip * tile.count(axis) + copy * tile.lanes.get(axis, 1) + lane
        self.in_bounds = {
            axis: scalars.conditions([extent(axis) - 1 - positions[axis]] * (tile.count(axis) > 1))
            for axis in kernel.axes
        }
        tiled = scalars.MaskedSubstitution(positions, self.in_bounds)
        self.stores = [self._bounded(store.rewritten(tiled)) for store in kernel.stores]
        self.points = self._points(list(self.copies))
        kept = [axis for axis in self.copies if axis not in self.reduced]
        self.sums = [i for i, store in enumerate(self.stores) if store.combine]
        self.kept_points = self._points(kept)
        is_few = len(self.kept_points) * len(self.sums) < _CHAINS
        self.chain_names = {self.copies[axis] for axis in (self.copies if is_few else kept)}
        self.accumulators: dict[tuple[int, Point], Variable] = {}
        self.lines: dict[tuple[Buffer, Size], bool] = {}

    def _points(self, axes: Sequence[Name]) -> list[Point]:
        names = [self.copies[axis] for axis in axes]
        ranges = [range(self.nest.tile.unroll[axis]) for axis in axes]
        return [tuple(zip(names, point, strict=True)) for point in itertools.product(*ranges)]

    def _bounded(self, store: Store) -> Store:
        """Beyond the end of a loop, a store is skipped and a term is the identity."""
        summed = self.reduced if store.combine else ()
        when = [c for axis, test in self.in_bounds.items() if axis not in summed for c in test]
        counts = scalars.conditions(c for axis in summed for c in self.in_bounds[axis])
        identity = scalars.literal(_identity(store), store.buffer.dtype)
        value = scalars.apply("select", scalars.holds(counts), store.value, identity)
        return dataclasses.replace(
            store, value=value, when=scalars.conditions([*store.when, *when])
        )

    def emit(self, scope: Scope) -> None:
        b = scope.builder
        kept = [axis for axis in self.nest.kernel.axes if axis not in self.reduced]
        is_looped = any(axis in self.trips for axis in self.reduced)
        with self._loops(scope, kept) as outer:
            for i, chain in itertools.product(
                self.sums, dict.fromkeys(map(self._chain, self.points))
            ):
                # LLVM can drop an addition to −0, but not one to +0. No terms must still give +0.
                start = _identity(self.stores[i]) or (0 if is_looped else -0.0)
                identity = constant(start, self.stores[i].buffer.dtype)
                self.accumulators[i, chain] = b.variable(b.widened(identity, self.lanes.width))
            if is_looped:
                self._either(outer, self.stores, self._reduction, self.reduced)
            else:
                self._reduction(outer, self.stores)
            self._store_sums(outer)

    def _chain(self, point: Point) -> Point:
        return tuple(pair for pair in point if pair[0] in self.chain_names)

    @contextmanager
    def _loops(self, scope: Scope, axes: Sequence[Name]) -> Iterator[Scope]:
        with ExitStack() as stack:
            for trip in (self.trips[axis] for axis in axes if axis in self.trips):
                count = Vectorizer(scope).size(extent(trip))
                scope = scope.naming({trip: stack.enter_context(scope.builder.loop(count))})
            yield scope

    def _prefetch(self, scope: Scope) -> None:
        """Ask for each cache line that a later tile touches, and this one does not."""
        if (ahead := self.nest.prefetch) is None or ahead.axis not in self.trips:
            return
        trip, v = self.trips[ahead.axis], Vectorizer(scope)
        later = {trip: trip.size + ahead.distance // self.nest.tile.count(ahead.axis)}
        for access in accesses(MapReduce((), tuple(self.stores))):
            if access.buffer in ahead.buffers and not scalars.data_in(access.index):
                for point in self.points:
                    index = sizes.substitute(access.index, dict(point))
                    self._note_lines(access.buffer, index, is_wanted=False)
                    self._note_lines(access.buffer, sizes.substitute(index, later), is_wanted=True)
        for buffer, index in (line for line, is_wanted in self.lines.items() if is_wanted):
            scope.builder.prefetch(scope.pointers[buffer], v.size(index))

    def _note_lines(self, buffer: Buffer, index: Size, is_wanted: bool) -> None:
        spread, per_line = self.lanes.spread(index), CACHE_LINE // buffer.dtype.itemsize
        start = spread.base - sizes.terms_of(spread.base).get((), 0) % per_line
        for offset in spread.offsets if spread.varying == 0 else ():
            line = buffer, start + offset // per_line * per_line
            self.lines[line] = is_wanted and self.lines.get(line, True)

    def _either(
        self, scope: Scope, stores: Sequence[Store], emit: Emit, later: Sequence[Name] = ()
    ) -> None:
        """Emit the stores twice: without the masks that a test here can rule out, and with them.

        Before the loops over `later`, only gathered rows are tested.
        """
        unknown = {self.trips[axis] for axis in later if axis in self.trips}
        worst = {
            condition: tests
            for condition in _conditions_in(stores)
            if unknown.isdisjoint(sizes.names_in(condition))
            and (tests := self._at_worst(condition))
            if not later or scalars.data_in(condition)
        }
        interior = scalars.conditions(itertools.chain(*worst.values()))
        if not worst or interior == NEVER:
            emit(scope, stores)
            return
        b = scope.builder
        with b.block() as unmasked:
            emit(scope, _assuming(set(worst), stores))
        with b.block() as masked:
            (self._masked_reduction if later else emit)(scope, stores)
        b.branch(Vectorizer(scope).value(scalars.holds(interior)), unmasked, masked)

    def _reduction(self, scope: Scope, stores: Sequence[Store]) -> None:
        with self._loops(scope, self.reduced) as inner:
            self._prefetch(inner)
            self._either(inner, stores, self._body)

    def _masked_reduction(self, scope: Scope, stores: Sequence[Store]) -> None:
        with self._loops(scope, self.reduced) as inner:
            self._body(inner, stores)

    def _at_worst(self, condition: Size) -> list[Size]:
        """The condition wherever in the tile it may be hardest to meet, if a scalar can tell."""
        if scalars.data_in(condition):
            is_uniform = self.lanes.names.isdisjoint(sizes.names_in(condition))
            return [Substitution(dict(p)).size(condition) for p in self.points] * is_uniform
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
        if across not in self.copies or any(map(scalars.data_in, access.when)):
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
        writes = []
        for i in self.sums:
            store = self.stores[i]
            combine = partial(functions.apply, b, store.combine or "add")
            totals = [reduce(combine, map(b.read, self._chains(i, p))) for p in self.kept_points]
            totals = v.folded(store.combine or "add", totals) if across_lanes else totals
            for point, total in zip(self.kept_points, totals, strict=True):
                here = Substitution(dict(point))
                index, when = here.size(store.index), here.conditions(store.when)
                if self.nest.joins:
                    total = combine(v.value(scalars.load(store.buffer, index, when)), total)
                writes.append(Write(store.buffer, index, when, total))
        # Only now, since the repeated last row of a matrix tile shares its address.
        v.store_all(writes)

    def _chains(self, store: int, point: Point) -> list[Variable]:
        return [a for (i, c), a in self.accumulators.items() if i == store and set(point) <= set(c)]


def _identity(store: Store) -> float:
    return types.lowest(store.buffer.dtype) if store.combine == "maximum" else 0


def _accumulate(v: Vectorizer, accumulator: Variable, function: str, term: Scalar) -> None:
    v.b.assign(accumulator, _combined(v, function, term, v.b.read(accumulator)))


def _join(v: Vectorizer, store: Store, function: str) -> None:
    if store.when != NEVER:
        held = v.load(Load(store.buffer, store.index, store.when))
        v.store(store.buffer, store.index, store.when, _combined(v, function, store.value, held))


def _combined(v: Vectorizer, function: str, term: Scalar, total: Value) -> Value:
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
