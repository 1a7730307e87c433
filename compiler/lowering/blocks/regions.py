"""A square's region: all kernels that touch it, or anything of its size that comes from it.

Each of them may split, merge or reorder the square's axes in its own way. Here they are rewritten
over one set of coordinates, so that a buffer has the same address in all of them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from pullback.compiler.lowering.squares import SHALLOW, generous, is_square
from pullback.ir import Size, sizes
from pullback.ir.graph import postorder
from pullback.ir.kernels import (
    Buffer,
    Contraction,
    Estimator,
    Kernel,
    Load,
    MapReduce,
    Recurrence,
    Scatter,
    Store,
)
from pullback.ir.kernels.axes import accesses, all_axes
from pullback.ir.kernels.dependence import Accessing, Dependences
from pullback.ir.kernels.indexing import axes_in, dense_axes_at, extent, unflatten, volume
from pullback.ir.lazy import cached_property
from pullback.ir.sizes import Name

# An axis this long makes the rows alone, and the other axes of its operand are outer ones.
_LONG_ROWS = 128


@dataclass(frozen=True)
class Coordinates:
    outer: tuple[Name, ...]
    row: Name
    column: Name
    depth: int

    @cached_property
    def all(self) -> frozenset[Name]:
        return frozenset([*self.outer, self.row, self.column])


@dataclass(frozen=True, eq=False)
class Member:
    kernel: Kernel
    """Over the coordinates, and over axes of its own, such as a head's width. It has one store."""
    summed: frozenset[Name]
    """The coordinates whose points meet in its result."""

    @property
    def store(self) -> Store:
        return self.kernel.stores[0]

    @property
    def split(self) -> frozenset[Name]:
        """Outer coordinates that it sums only in part, such as examples merged with heads."""
        return self.summed & axes_in(self.store.index)


@dataclass(frozen=True)
class Region:
    coordinates: Coordinates
    members: dict[int, Member]
    """By their positions in the plan, in order."""
    addresses: dict[Buffer, Size]
    """Of the squares, and of the statistics, which hold one value for each row."""
    results: frozenset[Buffer]
    """What the members write for others."""

    def is_inner(self, load: Load) -> bool:
        """Whether it reads what the same block wrote."""
        return self.addresses.get(load.buffer) == load.index and not load.when

    @property
    def has_statistics(self) -> bool:
        return any(self.coordinates.column not in axes_in(x) for x in self.addresses.values())


class _Unfit(Exception):
    """Some kernel needs more of a square than one point's worth."""


class Finder:
    def __init__(
        self, steps: Sequence[Accessing], external: Collection[Buffer], estimate: Estimator
    ) -> None:
        self.steps, self.external, self.estimate = steps, external, generous(estimate)
        self.dependences = Dependences(steps, external)

    def regions(self, seed: Contraction) -> Iterator[Region]:
        """With the one operand's axes as the columns, and then with the other's."""
        if not self.dependences.writers[seed.stores[0].buffer]:
            return
        for coordinates, values in coordinates_of(seed, self.estimate):
            growth = _Growth(self, coordinates, seed.stores[0].buffer.count)
            try:
                yield growth.region(seed.stores[0], values)
            except _Unfit:
                continue


def coordinates_of(
    seed: Contraction, estimate: Estimator
) -> Iterator[tuple[Coordinates, dict[Name, Size]]]:
    """Each way to see the product as a square, with its axes in terms of the coordinates."""
    if seed.positions:
        return
    left, right = seed.left.value.names, seed.right.value.names
    shared = [axis for axis in seed.axes if (axis in left) == (axis in right)]
    sides = [[x for x in seed.axes if x in side and x not in shared] for side in (left, right)]
    for rows, columns in (sides, sides[::-1]):
        outer, depth = shared, volume(seed.summed)
        if not (rows and columns and is_square(bool(outer), volume(rows), volume(columns), depth)):
            continue
        longest = max(reversed(rows), key=estimate.extent)
        if shared and estimate.extent(longest) >= _LONG_ROWS:
            outer, rows = [x for x in seed.axes if x not in (longest, *columns)], [longest]
        names = tuple(Name(f"%outer{i}", axis.extent) for i, axis in enumerate(outer))
        values: dict[Name, Size] = {x: name.size for x, name in zip(outer, names, strict=True)}
        row, column = Name("%i", volume(rows)), Name("%j", volume(columns))
        for name, axes in ((row, rows), (column, columns)):
            values.update(zip(axes, unflatten(name.size, list(map(extent, axes))), strict=True))
        yield Coordinates(names, row, column, int(depth)), values


class _Growth:
    def __init__(self, finder: Finder, coordinates: Coordinates, count: Size) -> None:
        self.steps, self.external = finder.steps, finder.external
        self.users, self.writers = finder.dependences.users, finder.dependences.writers
        self.coordinates, self.count = coordinates, count
        self.members: dict[int, Member] = {}
        self.addresses: dict[Buffer, Size] = {}
        self._derived: dict[Buffer, bool] = {}

    def region(self, seed: Store, values: dict[Name, Size]) -> Region:
        self._follow_squares(seed.buffer, sizes.substitute(seed.index, values))
        squares = set(self.addresses)
        self._follow_statistics()
        results = {
            member.store.buffer
            for member in self.members.values()
            if not self._stays_inside(member.store.buffer)
        }
        if not results.isdisjoint(squares):
            raise _Unfit
        members = dict(sorted(self.members.items()))
        return Region(self.coordinates, members, self.addresses, frozenset(results))

    def _follow_squares(self, seed: Buffer, address: Size) -> None:
        self.addresses[seed], pending = address, [seed]
        while pending:
            square = pending.pop()
            if len(self.writers[square]) != 1:
                raise _Unfit
            for position in (i for i in self.users[square] if i not in self.members):
                self.members[position] = member = self._member(position, square)
                for access in accesses(member.kernel):
                    if access.buffer not in self.addresses and self._is_square(access, member):
                        self.addresses[access.buffer] = access.index
                        pending.append(access.buffer)
        for member in self.members.values():
            if not member.summed and member.store.buffer not in self.addresses:
                raise _Unfit

    def _is_square(self, access: Load | Store, member: Member) -> bool:
        if access.buffer.count != self.count or axes_in(access.index) != self.coordinates.all:
            return False
        if isinstance(access, Store):
            return not member.summed
        return self._is_derived(access.buffer)

    def _is_derived(self, buffer: Buffer) -> bool:
        """Whether it comes from another shallow product, as the cotangent of a square does."""
        if buffer not in self._derived:
            self._derived[buffer] = False
            writers = self.writers[buffer]
            if len(writers) != 1 or buffer in self.external or buffer.count != self.count:
                return False
            writer = self.steps[writers[0]]
            if isinstance(writer, Contraction):
                deepest = max(SHALLOW, 2 * self.coordinates.depth)
                self._derived[buffer] = sizes.at_most(volume(writer.summed), deepest)
            elif isinstance(writer, MapReduce) and not writer.reduced:
                self._derived[buffer] = any(map(self._is_derived, writer.reads))
        return self._derived[buffer]

    def _follow_statistics(self) -> None:
        """Reductions along a row, and the work on each row that leads from those to a square."""
        per_row = self.coordinates.all - {self.coordinates.column}
        writer_of: dict[Buffer, tuple[int, Member]] = {}
        pending = list(self.members.items())
        while pending:
            position, member = pending.pop()
            store = member.store
            is_reduction = isinstance(member.kernel, MapReduce) and not store.when
            if not is_reduction or member.summed - {self.coordinates.column}:
                continue
            if axes_in(store.index) != per_row or len(self.writers[store.buffer]) != 1:
                continue
            self.addresses[store.buffer], writer_of[store.buffer] = store.index, (position, member)
            for i in self.users[store.buffer]:
                if self._continues(self.steps[i], store.buffer) and i not in self.members:
                    try:
                        pending.append((i, self._member(i, store.buffer)))
                    except _Unfit:
                        continue

        def sources(member: Member) -> list[Member]:
            loads = (x for x in member.kernel.loads if self.addresses.get(x.buffer) == x.index)
            return [writer_of[x.buffer][1] for x in loads if x.buffer in writer_of]

        needed = set(postorder(list(self.members.values()), sources))
        for buffer, (position, member) in writer_of.items():
            if member in needed:
                self.members[position] = member
            else:
                del self.addresses[buffer]

    def _continues(self, step: Accessing, statistic: Buffer) -> bool:
        if not isinstance(step, MapReduce) or step.writes[0] in self.addresses:
            return False
        return volume(set(step.axes).difference(step.reduced)) == statistic.count

    def _stays_inside(self, buffer: Buffer) -> bool:
        if buffer not in self.addresses or buffer in self.external:
            return False
        if not self.members.keys() >= set(self.users[buffer]):
            return False
        kernels = [self.members[i].kernel for i in self.users[buffer]]
        own = [x for kernel in kernels for x in accesses(kernel) if x.buffer is buffer]
        return all(x.index == self.addresses[buffer] and not x.when for x in own)

    def _member(self, position: int, through: Buffer) -> Member:
        kernel = self.steps[position]
        if not isinstance(kernel, Kernel) or not _is_plain(kernel):
            raise _Unfit
        access = next(x for x in accesses(kernel) if x.buffer is through)
        values = dense_axes_at(access.index, through.count, self.addresses[through])
        if values is None or not set(values) <= set(all_axes(kernel)):
            raise _Unfit

        def renamed(axes: Sequence[Name]) -> tuple[Name, ...]:
            each = (sorted(axes_in(values.get(x, x.size)), key=str) for x in axes)
            return tuple(dict.fromkeys(name for names in each for name in names))

        inner = _summed_axes(kernel)
        kept, summed = renamed([x for x in kernel.axes if x not in inner]), renamed(inner)
        row, column = self.coordinates.row, self.coordinates.column
        if {row, column} & set(kept) & set(summed):
            raise _Unfit
        kernel = kernel.reindexed(renamed(kernel.axes), values)
        if isinstance(kernel, Contraction):
            is_outer_sum = {row, column}.isdisjoint(summed) and self.coordinates.all & set(summed)
            in_both = kernel.left.value.names & kernel.right.value.names
            if is_outer_sum or {row, column} & in_both & set(kept):
                raise _Unfit  # A block of it would be no matrix product.
            kernel = dataclasses.replace(kernel, summed=summed)
        elif isinstance(kernel, Scatter):
            kernel = dataclasses.replace(kernel, colliding=summed)
        return Member(kernel, self.coordinates.all.intersection(summed))


def _summed_axes(kernel: Kernel) -> tuple[Name, ...]:
    if isinstance(kernel, Contraction):
        return kernel.summed
    return kernel.colliding if isinstance(kernel, Scatter) else kernel.reduced


def _is_plain(kernel: Kernel) -> bool:
    if len(kernel.stores) != 1 or isinstance(kernel, Recurrence):
        return False
    if isinstance(kernel, Contraction):
        return not kernel.positions
    is_overwriting = isinstance(kernel, Scatter) and not kernel.stores[0].combine
    return not kernel.has_runs and not is_overwriting
