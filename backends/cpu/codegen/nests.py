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
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import TypeAlias

from pullback.backends.cpu.codegen import functions
from pullback.backends.cpu.codegen.builder import Value, Variable, constant
from pullback.backends.cpu.codegen.vectors import Scope, Vectorizer
from pullback.backends.cpu.lanes import Lanes
from pullback.backends.cpu.loops import Nest
from pullback.backends.cpu.schedule.tiles import is_transposed
from pullback.ir import Size, sizes, types
from pullback.ir.kernels import Load, Scalar, Store, scalars
from pullback.ir.kernels.indexing import extent
from pullback.ir.kernels.scalars import NEVER, Conditions, Substitution
from pullback.ir.sizes import Name

Point: TypeAlias = tuple[tuple[Name, int], ...]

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
        tiled = _Tiling(positions, self.in_bounds)
        self.stores = [self._bounded(store.rewritten(tiled)) for store in kernel.stores]
        self.points = self._points(list(self.copies))
        kept = [axis for axis in self.copies if axis not in self.reduced]
        self.sums = [i for i, store in enumerate(self.stores) if store.combine]
        self.kept_points = self._points(kept)
        is_few = len(self.kept_points) * len(self.sums) < _CHAINS
        self.chain_names = {self.copies[axis] for axis in (self.copies if is_few else kept)}
        self.accumulators: dict[tuple[int, Point], Variable] = {}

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
        with self._loops(scope, kept) as outer:
            for i, chain in itertools.product(
                self.sums, dict.fromkeys(map(self._chain, self.points))
            ):
                identity = constant(_identity(self.stores[i]), self.stores[i].buffer.dtype)
                self.accumulators[i, chain] = b.variable(b.widened(identity, self.lanes.width))
            with self._loops(outer, self.reduced) as inner:
                self._either_body(inner)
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

    def _either_body(self, scope: Scope) -> None:
        worst = {c: w for c in _conditions_in(self.stores) if (w := self._at_worst(c)) is not None}
        interior = scalars.conditions(worst.values())
        if not worst or interior == NEVER:
            self._body(scope, self.stores)
            return
        b = scope.builder
        with b.block() as unmasked:
            self._body(scope, _assuming(set(worst), self.stores))
        with b.block() as masked:
            self._body(scope, self.stores)
        b.branch(Vectorizer(scope).value(scalars.holds(interior)), unmasked, masked)

    def _at_worst(self, condition: Size) -> Size | None:
        """The condition at the corner of the tile where it is hardest to meet, if it ever is."""
        if scalars.data_in(condition):
            return None
        corner: dict[Name, Size] = {}
        for name in (*self.copies.values(), *self.lane_names.values()):
            if not isinstance(step := sizes.slope(condition, name), int):
                return None
            corner[name] = extent(name) - 1 if step < 0 else 0
        worst = sizes.substitute(condition, corner)
        return None if sizes.at_most(worst, -1) else worst

    def _body(self, scope: Scope, stores: Sequence[Store]) -> None:
        v = Vectorizer(scope, self.lanes)
        at = [Substitution(dict(point)) for point in self.points]
        for load in scalars.loads_in(root for store in stores for root in store.roots):
            if self._is_transposed(load):
                rows = [v.value(scalars.load(load.buffer, *row)) for row in self._rows(load)]
                stored = [v.b.cast(row, scope.pointers[load.buffer].dtype) for row in rows]
                for here, column in zip(at, v.transposed(stored), strict=False):
                    v.known[here.scalar(load)] = functions.cast(v.b, column, load.dtype)
        results: dict[int, list[Value]] = {i: [] for i in range(len(stores)) if i not in self.sums}
        for point, here in zip(self.points, at, strict=True):
            for i, store in enumerate(stores):
                if store.combine:
                    accumulator = self.accumulators[i, self._chain(point)]
                    _accumulate(v, accumulator, store.combine, here.scalar(store.value))
                else:
                    results[i].append(v.value(here.scalar(store.value)))
        for i, values in results.items():
            store = stores[i]
            places = [(here.size(store.index), here.conditions(store.when)) for here in at]
            if self._is_transposed(store):
                stored = [v.b.cast(value, scope.pointers[store.buffer].dtype) for value in values]
                places, values = self._rows(store), v.transposed(stored)
            for (index, when), value in zip(places, values, strict=True):
                v.store(store.buffer, index, when, value)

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
        results = []
        for i, point in itertools.product(self.sums, self.kept_points):
            store, here = self.stores[i], Substitution(dict(point))
            function = store.combine or "add"
            index, when = here.size(store.index), here.conditions(store.when)
            chains = [
                a for (j, c), a in self.accumulators.items() if j == i and set(point) <= set(c)
            ]
            terms = list(map(b.read, chains))
            total = reduce(partial(functions.apply, b, function), terms)
            total = v.folded(function, total) if across_lanes else total
            if self.nest.accumulates:
                earlier = v.value(scalars.load(store.buffer, index, when))
                total = functions.apply(b, function, earlier, total)
            results.append((store.buffer, index, when, total))
        # Only now, since the repeated last row of a matrix tile shares its address.
        for result in results:
            v.store(*result)


class _Tiling(Substitution):
    """Puts tile positions for axes, and masks each load beyond the end of an axis that it uses."""

    def __init__(self, positions: dict[Name, Size], in_bounds: dict[Name, Conditions]) -> None:
        super().__init__(positions)
        self._in_bounds = in_bounds

    def scalar(self, old: Scalar) -> Scalar:
        new = super().scalar(old)
        if not isinstance(old, Load) or not isinstance(new, Load):
            return new
        extra = [c for axis, test in self._in_bounds.items() if axis in old.names for c in test]
        return (
            scalars.load(new.buffer, new.index, scalars.conditions([*new.when, *extra]))
            if extra
            else new
        )


def _identity(store: Store) -> float:
    return types.lowest(store.buffer.dtype) if store.combine == "maximum" else 0


def _accumulate(v: Vectorizer, accumulator: Variable, function: str, term: Scalar) -> None:
    operands: Sequence[Scalar] = [term]
    if function == "add" and (factors := scalars.float_factors(term)):
        function, operands = "fma", factors
    values = [*map(v.value, operands), v.b.read(accumulator)]
    v.b.assign(accumulator, functions.apply(v.b, function, *values))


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
