"""Merge kernels that walk the same memory.

    t = contract(x, w)
    y = t + b                ->   y = contract(x, w) + b
    s = sum(y)                    s, q = sum(y), sum(y * y)
    q = sum(y * y)

Each kernel, in order, tries to join an earlier one that produced or read the largest buffer it
reads. A map that joins a contraction becomes its epilogue.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pullback.ir import Size, sizes
from pullback.ir.graph import postorder
from pullback.ir.kernels import (
    Buffer,
    Contraction,
    Guard,
    Kernel,
    Load,
    MapReduce,
    Plan,
    Scalar,
    Store,
    scalars,
)
from pullback.ir.kernels.indexing import axes_in, extent, volume
from pullback.ir.sizes import Name

# Limits on one kernel, which keep its values in registers and its compilation short.
_MOST_STORES = 12
_MOST_SUBEXPRESSIONS = 600
_DEEPEST_EXPRESSION = 100
# How many of a buffer's latest users a kernel tries to join.
_CANDIDATES = 4


@dataclass(eq=False)
class _Group:
    step: Kernel | Guard
    after: dict[_Group, None] = field(default_factory=dict)
    """The groups that must run first, as an ordered set."""
    position: int = 0


def fuse(plan: Plan) -> tuple[Kernel | Guard, ...]:
    fuser = _Fuser(plan)
    for step in plan.steps:
        fuser.add(step)
    return _without_dead_stores([group.step for group in fuser.order], plan.arguments)


class _Fuser:
    def __init__(self, plan: Plan) -> None:
        self.order: list[_Group] = []
        self.writers: dict[Buffer, list[_Group]] = defaultdict(list)
        self.readers: dict[Buffer, list[_Group]] = defaultdict(list)
        self.guards: list[_Group] = []
        kernels = [step for step in plan.steps if not isinstance(step, Guard)]
        counts = Counter(buffer for kernel in kernels for buffer in kernel.writes)
        self.piecewise = {buffer for buffer, count in counts.items() if count > 1}

    def add(self, step: Kernel | Guard) -> None:
        writes = [] if isinstance(step, Guard) else step.writes
        after = [
            *self.guards,
            *(group for buffer in (*step.reads, *writes) for group in self._blocking(step, buffer)),
            *(group for buffer in writes for group in self.readers[buffer]),
        ]
        group = self._joined(step, after) if isinstance(step, MapReduce) else None
        if group is None:
            group = _Group(step, position=len(self.order))
            self.order.append(group)
        group.after.update((earlier, None) for earlier in after if earlier is not group)
        for buffer in step.reads:
            self.readers[buffer].append(group)
        for buffer in writes:
            self.writers[buffer].append(group)
        if isinstance(step, Guard):
            self.guards.append(group)

    def _blocking(self, step: Kernel | Guard, buffer: Buffer) -> list[_Group]:
        """Earlier writers. Maps that write one buffer fill disjoint pieces, and need not wait."""
        is_piece = isinstance(step, MapReduce) and buffer not in step.reads
        return [] if is_piece else self.writers[buffer]

    def _joined(self, kernel: MapReduce, after: Sequence[_Group]) -> _Group | None:
        for group, load in self._candidates(kernel):
            if not isinstance(group.step, MapReduce | Contraction):
                continue
            merged = _merged(group.step, kernel, load, self.piecewise)
            if merged is not None and self._make_room(group, after):
                group.step = merged
                return group
        return None

    def _candidates(self, kernel: MapReduce) -> Iterator[tuple[_Group, Load]]:
        """Producers first, since joining one may save a store as well as a load."""
        whole = [load for load in kernel.loads if axes_in(load.index) == set(kernel.axes)]
        whole.sort(key=lambda load: -load.dtype.itemsize)
        for users in (self.writers, self.readers):
            pairs = [(group, load) for load in whole for group in users[load.buffer][-_CANDIDATES:]]
            yield from sorted(dict.fromkeys(pairs), key=lambda pair: -pair[0].position)

    def _make_room(self, group: _Group, after: Sequence[_Group]) -> bool:
        """Move what a joining kernel waits for ahead of `group`, unless that waits for `group`."""

        def later(groups: Sequence[_Group] | dict[_Group, None]) -> list[_Group]:
            return [other for other in groups if other.position > group.position]

        early = postorder(later(after), lambda other: later(other.after))
        if any(group in other.after for other in early):
            return False
        if early:
            moved = set(early)
            start, stop = group.position, max(other.position for other in early) + 1
            self.order[start:stop] = sorted(self.order[start:stop], key=lambda g: g not in moved)
            for position in range(start, stop):
                self.order[position].position = position
        return True


def _merged(
    first: MapReduce | Contraction, second: MapReduce, shared: Load, piecewise: set[Buffer]
) -> MapReduce | Contraction | None:
    """Both kernels over one set of axes, lined up by their accesses to `shared.buffer`."""
    if volume(first.axes) != volume(second.axes):
        return None
    if second.reduced and isinstance(first, Contraction):
        return None
    is_windowed = isinstance(first, Contraction) and (first.left.positions or first.right.positions)
    accesses: list[Store | Load] = [*first.stores, *first.loads]
    for access in accesses:
        if access.buffer is shared.buffer:
            if (values := _solve(second.axes, shared.index, first.axes, access.index)) is not None:
                return _in_sequence(first, second.reindexed(first.axes, values), piecewise)
            values = _solve(first.axes, access.index, second.axes, shared.index)
            if values is not None and not is_windowed:
                return _in_sequence(first.reindexed(second.axes, values), second, piecewise)
    return None


def _solve(
    axes: Sequence[Name], index: Size, finer: Sequence[Name], finer_index: Size
) -> dict[Name, Size] | None:
    """Each of `axes` as a run of `finer` axes, such that both indices name the same element."""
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
    return values if not by_stride and sizes.substitute(index, values) == finer_index else None


def _in_sequence(
    first: MapReduce | Contraction, second: MapReduce, piecewise: set[Buffer]
) -> MapReduce | Contraction | None:
    """One kernel that does both, if every point needs only what the same point produced."""
    reduced = first.reduced if isinstance(first, MapReduce) else ()
    if reduced and second.reduced and set(reduced) != set(second.reduced):
        return None
    produced = {store.buffer: store for store in first.stores}
    for load in second.loads:
        if (store := produced.get(load.buffer)) is None:
            continue
        if store.combine or load.when or load.index != store.index or load.buffer in piecewise:
            return None
    if not all(_may_overwrite(store, first) for store in second.stores):
        return None

    def forwarded(scalar: Scalar) -> Scalar:
        is_fresh = isinstance(scalar, Load) and scalar.buffer in produced
        return produced[scalar.buffer].value if isinstance(scalar, Load) and is_fresh else scalar

    stores = first.stores + second.rewritten(scalars.Rewriter(on_scalar=forwarded)).stores
    merged = dataclasses.replace(first, stores=stores)
    return merged if _is_small(merged) else None


def _may_overwrite(store: Store, earlier: MapReduce | Contraction) -> bool:
    if isinstance(earlier, Contraction):
        operands = scalars.loads_in([earlier.left.value, earlier.right.value])
        if any(load.buffer is store.buffer for load in operands):
            return False
    return all(load.index == store.index for load in earlier.loads if load.buffer is store.buffer)


def _is_small(kernel: MapReduce | Contraction) -> bool:
    depths: dict[Scalar, int] = {}
    for scalar in scalars.subexpressions(kernel.roots):
        depths[scalar] = 1 + max((depths[child] for child in scalar.children), default=0)
    return (
        len(kernel.stores) <= _MOST_STORES
        and len(depths) <= _MOST_SUBEXPRESSIONS
        and max(depths.values()) <= _DEEPEST_EXPRESSION
    )


def _without_dead_stores(
    steps: Sequence[Kernel | Guard], arguments: Sequence[Buffer]
) -> tuple[Kernel | Guard, ...]:
    needed = set(arguments)
    kept: list[Kernel | Guard] = []
    for step in reversed(steps):
        if not isinstance(step, Guard):
            stores = tuple(store for store in step.stores if store.buffer in needed)
            if not stores:
                continue
            step = dataclasses.replace(step, stores=stores)
        needed.update(step.reads)
        kept.append(step)
    return tuple(reversed(kept))
