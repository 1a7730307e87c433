"""Merge kernels that walk the same memory.

    t = contract(x, w)
    y = t + b                ->   y = contract(x, w) + b
    s = sum(y)                    s, q = sum(y), sum(y * y)
    q = sum(y * y)

Each kernel, in order, tries to join an earlier one that produced or read the largest buffer it
reads. A map that joins a contraction becomes its epilogue. Where two maps differ only in tiny
axes, such as the taps of an interpolation, those are unrolled.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from pullback.compiler.lowering.phases import phase_of
from pullback.compiler.lowering.rows import keeps_rows, lane_axes
from pullback.ir import Size, sizes
from pullback.ir.graph import postorder
from pullback.ir.kernels import (
    Buffer,
    Contraction,
    Kernel,
    Load,
    MapReduce,
    Plan,
    Recurrence,
    Scalar,
    Step,
    Store,
    Walk,
    scalars,
)
from pullback.ir.kernels.axes import accesses, unrolled
from pullback.ir.kernels.dependence import Dependences
from pullback.ir.kernels.indexing import axes_in, extent, is_tiny, volume
from pullback.ir.sizes import Name

Joinable: TypeAlias = MapReduce | Contraction

# Limits on one kernel, which keep its values in registers and its compilation short.
_MOST_WRITES = 12
_MOST_STORES = 64
_MOST_SUBEXPRESSIONS = 600
_DEEPEST_EXPRESSION = 100
# How many of a buffer's latest users a kernel tries to join.
_CANDIDATES = 4


@dataclass(eq=False)
class _Group:
    step: Step
    after: dict[_Group, None] = field(default_factory=dict)
    """The groups that must run first, as an ordered set."""
    position: int = 0


def fuse(plan: Plan) -> Plan:
    fuser = _Fuser(plan)
    for _ in plan.steps:
        fuser.place_next()
    return without_dead_stores(plan.with_steps(group.step for group in fuser.order))


class _Fuser:
    def __init__(self, plan: Plan) -> None:
        self.steps, self.external = plan.steps, set(plan.arguments)
        self.dependences = Dependences(plan.steps, self.external)
        self.piecewise = {x for x, writers in self.dependences.writers.items() if len(writers) > 1}
        self.groups: list[_Group] = []
        """That of each step that has been placed."""
        self.order: list[_Group] = []

    def place_next(self) -> None:
        position = len(self.groups)
        step, earlier = self.steps[position], sorted(self.dependences.predecessors(position))
        after = [self.groups[i] for i in earlier if not _are_pieces(self.steps[i], step)]
        group = self._joined(step, after) if isinstance(step, MapReduce) else None
        if group is None:
            group = _Group(step, position=len(self.order))
            self.order.append(group)
        group.after.update((other, None) for other in after if other is not group)
        self.groups.append(group)

    def _placed(self, positions: Sequence[int]) -> list[_Group]:
        return [self.groups[i] for i in positions if i < len(self.groups)]

    def _joined(self, kernel: MapReduce, after: Sequence[_Group]) -> _Group | None:
        for group, load in self._candidates(kernel):
            if not isinstance(group.step, Joinable) or group.step.phase < kernel.phase:
                continue
            for first, second in _aligned(group.step, kernel, load):
                merged = _in_sequence(first, second, self.piecewise)
                if merged is None or not _is_small(merged := self._trimmed(merged, group, kernel)):
                    continue
                if self._make_room(group, after):
                    group.step = merged
                    return group
        return None

    def _trimmed(self, merged: Joinable, group: _Group, joining: MapReduce) -> Joinable:
        """Without the stores that only the merged kernels read."""

        def is_needed(buffer: Buffer) -> bool:
            if buffer in self.external or buffer in joining.writes:
                return True
            readers = self.dependences.readers[buffer]
            is_awaited = any(reader > len(self.groups) for reader in readers)
            return is_awaited or any(reader is not group for reader in self._placed(readers))

        stores = tuple(store for store in merged.stores if is_needed(store.buffer))
        return dataclasses.replace(merged, stores=stores)

    def _candidates(self, kernel: MapReduce) -> Iterator[tuple[_Group, Load]]:
        """Producers first, since joining one may save a store as well as a load."""
        large = {axis for axis in kernel.axes if kernel.reduced or not is_tiny(axis)}
        whole = [load for load in kernel.loads if axes_in(load.index) >= (large or {*kernel.axes})]
        whole.sort(key=lambda load: (-len(axes_in(load.index)), -load.dtype.itemsize))
        for users in (self.dependences.writers, self.dependences.readers):
            latest = {load: self._placed(users[load.buffer])[-_CANDIDATES:] for load in whole}
            pairs = [(group, load) for load, groups in latest.items() for group in groups]
            yield from sorted(dict.fromkeys(pairs), key=lambda pair: -pair[0].position)

    def _make_room(self, group: _Group, after: Sequence[_Group]) -> bool:
        """Move what a joining kernel waits for ahead of `group`, unless that waits for `group`."""

        def later(groups: Sequence[_Group] | dict[_Group, None]) -> list[_Group]:
            return [other for other in groups if other.position > group.position]

        early = postorder(later(after), lambda other: later(other.after))
        if any(group in x.after or phase_of(x.step) > phase_of(group.step) for x in early):
            return False
        if early:
            moved = set(early)
            start, stop = group.position, max(other.position for other in early) + 1
            self.order[start:stop] = sorted(self.order[start:stop], key=lambda g: g not in moved)
            for position in range(start, stop):
                self.order[position].position = position
        return True


def _are_pieces(first: Step, second: Step) -> bool:
    """Maps that only write one buffer fill disjoint pieces of it, and so need no order."""
    if not (isinstance(first, MapReduce) and isinstance(second, MapReduce)):
        return False
    return set(first.writes).isdisjoint(second.reads) and set(second.writes).isdisjoint(first.reads)


def _aligned(
    first: Joinable, second: MapReduce, shared: Load
) -> Iterator[tuple[Joinable, MapReduce]]:
    """Both kernels over one set of axes, lined up by their accesses to `shared.buffer`."""
    if second.reduced and isinstance(first, Contraction):
        return
    is_windowed = isinstance(first, Contraction) and first.positions
    indices = [access.index for access in accesses(first) if access.buffer is shared.buffer]
    # Accesses that differ by a constant line up alike.
    for index in dict.fromkeys(i - sizes.terms_of(i).get((), 0) for i in indices):
        forms: list[tuple[tuple[Joinable, Size], tuple[MapReduce, Size]]]
        forms = [((first, index), (second, shared.index))]
        if isinstance(first, MapReduce):
            one, other = (first, index), (second, shared.index)
            forms.append((_without_tiny_axes(*one, *other), _without_tiny_axes(*other, *one)))
        for (a, a_index), (b, b_index) in forms:
            if volume(a.axes) != volume(b.axes):
                continue
            if (values := _solve(b.axes, b_index, a.axes, a_index)) is not None:
                yield a, b.reindexed(a.axes, values)
                break
            if not is_windowed and (values := _solve(a.axes, a_index, b.axes, b_index)) is not None:
                yield a.reindexed(b.axes, values), b
                break


def _without_tiny_axes(
    kernel: MapReduce, index: Size, other: MapReduce, other_index: Size
) -> tuple[MapReduce, Size]:
    """A map with those tiny axes unrolled along which `other` does not walk."""
    if kernel.reduced or lane_axes(kernel):
        return kernel, index
    walked = {sizes.slope(other_index, axis) for axis in other.axes} - {0}
    tiny = [a for a in kernel.axes if is_tiny(a) and sizes.slope(index, a) not in walked]
    if not tiny or volume(tiny) * len(kernel.stores) > _MOST_STORES:
        return kernel, index
    return unrolled(kernel, tiny), sizes.substitute(index, dict.fromkeys(tiny, 0))


def _solve(
    axes: Sequence[Name], index: Size, finer: Sequence[Name], finer_index: Size
) -> dict[Name, Size] | None:
    """Each of `axes` as a run of `finer` axes, such that both indices move in step."""
    by_stride = {sizes.slope(finer_index, axis): axis for axis in finer}
    if len(by_stride) != len(finer) or None in by_stride or 0 in by_stride:
        return None
    values: dict[Name, Size] = {}
    for axis in axes:
        stride = sizes.slope(index, axis)
        value: Size = 0
        covered: Size = 1
        while covered != extent(axis):
            if stride is None or (part := by_stride.pop(stride * covered, None)) is None:
                return None
            value, covered = value + part.size * covered, covered * extent(part)
        values[axis] = value
    is_shifted = isinstance(sizes.substitute(index, values) - finer_index, int)
    return values if is_shifted and not by_stride else None


def _in_sequence(first: Joinable, second: MapReduce, piecewise: set[Buffer]) -> Joinable | None:
    """One kernel that does both, if every point needs only what the same point produced."""
    reduced = first.reduced if isinstance(first, MapReduce) else ()
    if reduced and second.reduced and set(reduced) != set(second.reduced):
        return None
    produced = {Load(s.buffer, s.index, ()): s.value for s in first.stores if not s.combine}
    for load in second.loads:
        if load.buffer in first.writes and (load not in produced or load.buffer in piecewise):
            return None
    if not all(_may_overwrite(store, first) for store in second.stores):
        return None

    def forwarded(scalar: Scalar) -> Scalar:
        return produced.get(scalar, scalar) if isinstance(scalar, Load) else scalar

    stores = first.stores + second.rewritten(scalars.Rewriter(on_scalar=forwarded)).stores
    merged = dataclasses.replace(first, stores=stores)
    return merged if isinstance(first, Contraction) or keeps_rows(merged) else None


def _may_overwrite(store: Store, earlier: Joinable) -> bool:
    if isinstance(earlier, Contraction):
        operands = scalars.loads_in([earlier.left.value, earlier.right.value])
        if any(load.buffer is store.buffer for load in operands):
            return False
    return all(load.index == store.index for load in earlier.loads if load.buffer is store.buffer)


def _is_small(kernel: Joinable) -> bool:
    depths: dict[Scalar, int] = {}
    for scalar in scalars.subexpressions(kernel.roots):
        depths[scalar] = 1 + max((depths[child] for child in scalar.children), default=0)
    return (
        len(kernel.writes) <= _MOST_WRITES
        and len(kernel.stores) <= _MOST_STORES
        and len(depths) <= _MOST_SUBEXPRESSIONS
        and max(depths.values()) <= _DEEPEST_EXPRESSION
    )


def without_dead_stores(plan: Plan) -> Plan:
    needed = set(plan.arguments)
    kept: list[Step] = []
    for step in reversed(plan.steps):
        if isinstance(step, Kernel | Walk):
            stores = tuple(store for store in step.stores if store.buffer in needed)
            if not stores:
                continue
            # A recurrence reads its own stores.
            if not isinstance(step, Recurrence):
                step = dataclasses.replace(step, stores=stores)
        needed.update(step.reads)
        kept.append(step)
    return plan.with_steps(reversed(kept))
