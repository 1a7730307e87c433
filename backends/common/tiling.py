"""Tile and fuse: run neighbouring kernels a strip at a time, so that their temporaries stay cached.

    columns[n, p, k] = dy · w               for each strip of n and p:
    dx = scatter(columns)            ->         columns[k] = dy · w
    doffset = Σ columns · gather(x)             dx += scatter(columns)
                                                doffset = Σ columns · gather(x)

Fusion joins kernels point by point. This joins kernels of any families, as long as each has an
axis along which it needs only the same strip of what the others make. A temporary that no kernel
outside reads then exists for one strip only, however large the batch.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from pullback.backends.common.disjoint import Slice, disjoint_slice
from pullback.ir import Size, sizes
from pullback.ir.kernels import (
    Buffer,
    Contraction,
    Estimator,
    Kernel,
    Load,
    MapReduce,
    Scatter,
    Step,
    Store,
    Strips,
    scalars,
)
from pullback.ir.kernels.axes import accesses, all_axes, redirected, replaced
from pullback.ir.kernels.dependence import Dependences
from pullback.ir.kernels.indexing import axes_in, extent, volume
from pullback.ir.kernels.strips import LEVELS
from pullback.ir.sizes import Name

_DEEPEST_LEVEL = 1
# A temporary this many times the size of a strip is worth cutting.
_LARGE = 8
# A named size may later be far above its typical value, so it counts as at least this.
_NAMED_EXTENT = 32
# A contraction packs its other operand again for each strip, which these rows must pay for.
# A quarter will do where it only reads that operand again.
_FEWEST_ROWS = 192
# Elements of a grouped product's matrix, from which packing it costs more than strips save.
LARGE_MATRIX = 1 << 15
# Elements of contiguous memory, below which vectors and prefetching suffer.
_SHORTEST_RUN = 64
# A group takes in kernels up to this many steps away. Moving others would lengthen buffers' lives.
_NEARBY = 16


Axes: TypeAlias = dict[int, Name]
"""The members of a group by their position, each with the axis that it is cut along."""


def in_strips(
    steps: Sequence[Step],
    kept: Collection[Buffer],
    estimate: Estimator,
    budget: int,
    level: int = 0,
    busy: int = 0,
) -> list[Step]:
    """`kept` holds the buffers that must exist whole, and `budget` is the bytes for one strip.

    Where a strip has the whole device to itself, `busy` says how many results of a contraction
    keep that busy. Only groups that save memory are then cut.
    """
    generous = estimate.at_least(_NAMED_EXTENT)
    flow = _Flow(steps, kept)
    seeds = [buffer for buffer in flow.users if flow.is_passed_on(buffer, level)]
    weights = {b: generous.size(b.nbytes) for b in seeds}
    for seed in sorted(weights, key=lambda buffer: -weights[buffer]):
        if weights[seed] < (_LARGE if level == 0 else 1) * budget:
            break
        for axes in flow.groups_around(seed, generous, may_be_least=bool(busy)):
            if (strips := _cut(flow, axes, generous, estimate, budget, level, busy)) is not None:
                flow = _Flow(flow.with_group(axes, strips), kept)
                break
    return list(flow.steps)


class _Flow:
    """Finds the groups of steps that can be cut along one axis."""

    def __init__(self, steps: Sequence[Step], kept: Collection[Buffer]) -> None:
        self.steps, self.kept = steps, kept
        self._order = Dependences(steps, kept)
        self.users, self.writers = self._order.users, self._order.writers

    def is_passed_on(self, buffer: Buffer, level: int) -> bool:
        """Whether it is a temporary or a result, and no input or state.

        Within a strip, the steps see only a part of each result.
        """
        first = self.steps[self.users[buffer][0]]
        return buffer not in self.kept or (level == 0 and buffer not in first.reads)

    def kernel(self, position: int) -> Kernel | None:
        step = self.steps[position]
        return step if isinstance(step, Kernel) else None

    def groups_around(
        self, seed: Buffer, estimate: Estimator, may_be_least: bool
    ) -> Iterator[Axes]:
        """For each axis of `seed`, outermost first, as many kernels as can be cut along it.

        If allowed, then also as few: a small neighbour's strip may not keep a device busy.
        """
        users = self.users[seed]
        if len(users) < 2 or (writer := self.kernel(users[0])) is None:
            return
        index = next(store.index for store in writer.stores if store.buffer is seed)
        for axis in sorted(writer.axes, key=lambda axis: -estimate.stride(index, axis)):
            if (axes := self._joined({users[0]: axis}, users)) is None:
                continue
            least, tried, seen = axes, {seed}, 0
            while pending := [b for b in self.touched([*axes][seen:]) if b not in tried]:
                tried.update(pending)
                seen = len(axes)
                for buffer in (b for b in pending if b not in self.kept):
                    axes = self._grown(axes, self.users[buffer])
            yield from (axes, least) if may_be_least else (axes,)

    def _grown(self, axes: Axes, newcomers: Sequence[int]) -> Axes:
        """With the newcomers, unless they are far away or would make strips wait for each other."""
        if min(newcomers) < min(axes) - _NEARBY or max(newcomers) > max(axes) + _NEARBY:
            return axes
        grown = self._joined(axes, newcomers) or axes
        added = ((self.kernel(i), grown[i]) for i in grown.keys() - axes)
        return grown if all(kernel and axis in kernel.axes for kernel, axis in added) else axes

    def touched(self, members: Iterable[int]) -> list[Buffer]:
        return list(dict.fromkeys(buffer for i in members for buffer in self._order.touched[i]))

    def _joined(self, axes: Axes, newcomers: Sequence[int]) -> Axes | None:
        """The group with the newcomers, and with every step that has to run between them."""
        if all(i in axes for i in newcomers):
            return axes
        members = self._order.between(newcomers, closed=axes)
        if not all(map(self.kernel, added := members.difference(axes))):
            return None
        neighbours = {i for buffer in self.touched(added) for i in self.users[buffer]}
        axes, pending = dict(axes), [i for i in axes if i in neighbours]
        while pending:
            position = pending.pop()
            kernel, axis = self.kernel(position), axes[position]
            if kernel is None or not can_cut(kernel, axis):
                return None
            for buffer in self.touched([position]):
                sharers = [i for i in self.users[buffer] if i in members and i != position]
                if not sharers or members.isdisjoint(self.writers[buffer]):
                    continue
                if (stride := slice_stride(kernel, buffer, axis)) is None:
                    return None
                for other in sharers:
                    found = _axis_with(self.kernel(other), buffer, extent(axis), stride)
                    if other not in axes:
                        pending.append(other)
                    if found is None or axes.setdefault(other, found) != found:
                        return None
        return axes if len(axes) == len(members) else None

    def with_group(self, members: Collection[int], group: Strips) -> list[Step]:
        """What the members wait for goes before them, and the rest of their span after."""
        needed, first = self._order.ancestry(members), min(members)
        others = [(i, step) for i, step in enumerate(self.steps) if i not in members]
        early = {i for i, _ in others if i < first or i in needed}
        return [
            *(step for i, step in others if i in early),
            group,
            *(step for i, step in others if i not in early),
        ]


def can_cut(kernel: Kernel, axis: Name) -> bool:
    if isinstance(kernel, Contraction):
        is_slid = any(axis in axes_in(index) for _, index in kernel.positions)
        is_running = all(store.combine for store in kernel.stores)
        return (is_running or axis in kernel.axes) and not is_slid
    # Each run of a large grouped product packs a matrix, and would round by the strip's length.
    if kernel.has_runs and not sizes.at_most(volume(set(kernel.axes) - {axis}), LARGE_MATRIX - 1):
        return False
    return not isinstance(kernel, MapReduce) or axis not in kernel.reduced


def _slices(kernel: Kernel, buffer: Buffer, axis: Name) -> dict[Load | Store, Slice | None]:
    return {
        a: disjoint_slice(a.index, a.when, axis) for a in accesses(kernel) if a.buffer is buffer
    }


def slice_stride(kernel: Kernel, buffer: Buffer, axis: Name) -> Size | None:
    """The thickness of the buffer's slices, if each point of `axis` keeps to its own."""
    strides = {own.stride if own else None for own in _slices(kernel, buffer, axis).values()}
    return strides.pop() if len(strides) == 1 else None


def _axis_with(kernel: Kernel | None, buffer: Buffer, total: Size, stride: Size) -> Name | None:
    if kernel is None:
        return None
    alike = (axis for axis in all_axes(kernel) if extent(axis) == total)
    return next((axis for axis in alike if slice_stride(kernel, buffer, axis) == stride), None)


def _cut(
    flow: _Flow,
    axes: Axes,
    estimate: Estimator,
    typical: Estimator,
    budget: int,
    level: int,
    busy: int,
) -> Strips | None:
    """The group as strips, unless it is too short to be cut. They must be fast at typical sizes."""
    members = [(kernel, axes[i]) for i in sorted(axes) if (kernel := flow.kernel(i))]
    total = extent(members[0][1])
    count = estimate.size(total)
    passed = [
        buffer
        for buffer in flow.touched(sorted(axes))
        if flow.is_passed_on(buffer, level) and len(users := flow.users[buffer]) > 1
        if set(users) <= set(axes)
    ]
    private = [buffer for buffer in passed if buffer not in flow.kept]
    weight = sum(estimate.size(buffer.nbytes) for buffer in passed)
    if busy and sum(estimate.size(x.nbytes) for x in private) < _LARGE * budget:
        return None
    # Tables that are gathered from, or scattered to, need the cache as well.
    has_tables = any(kernel.is_indexed_by_data for kernel, _ in members)
    fitting = budget // (1 + has_tables) * count // weight
    length = max(fitting, 1, *(_shortest(*member, typical, budget) for member in members))
    for kernel, axis in (x for x in members if isinstance(x[0], Contraction)):
        length = max(length, busy // typical.volume(set(kernel.axes) - {axis}))
    if 2 * length > count:
        return None
    if isinstance(total, int):
        length = -(-total // -(-total // length))
    start, named = LEVELS[level]
    span: Size = 1 if length == 1 else named.size
    small = {b: dataclasses.replace(b, count=b.count // total * span) for b in private}
    steps: list[Step] = [on_strip(*member, small, start.size, span) for member in members]
    if length == 1 and level < _DEEPEST_LEVEL:
        inner = Estimator({**estimate.typical_sizes, start.text: 0})
        steps = in_strips(steps, set(flow.touched(axes)), inner, budget, level + 1, busy)
    is_summed = any(axis not in kernel.axes for kernel, axis in members)
    ordered = [kernel for kernel, axis in members if _is_ordered(kernel, axis)]
    whole = sum(work_of(kernel, estimate) for kernel, _ in members)
    longest = max((work_of(kernel, estimate) for kernel in ordered), default=whole)
    return Strips(
        tuple(steps),
        level,
        total,
        length,
        length > 1 and not is_summed,
        frozenset(buffer for kernel in ordered for buffer in kernel.writes),
        # A contraction's whole result would pass from core to core with each strip.
        1 if is_summed else whole // longest,
        frozenset(small.values()),
    )


def _is_ordered(kernel: Kernel, axis: Name) -> bool:
    return axis not in kernel.axes or (isinstance(kernel, Scatter) and axis in kernel.colliding)


def work_of(kernel: Kernel, estimate: Estimator) -> int:
    operations = sum(isinstance(x, scalars.Apply) for x in scalars.subexpressions(kernel.roots))
    return estimate.volume(all_axes(kernel)) * max(operations, 1)


def _shortest(kernel: Kernel, axis: Name, estimate: Estimator, budget: int) -> int:
    """The fewest points of the axis at which the kernel keeps its speed."""
    walks = (a.index for a in accesses(kernel) if len(axes_in(a.index)) > 1)
    strides = (abs(estimate.stride(index, axis)) for index in walks)
    length = math.ceil(_SHORTEST_RUN / min(filter(None, strides), default=1))
    if not isinstance(kernel, Contraction):
        return length
    if axis in kernel.summed:
        is_cached = estimate.volume(kernel.axes) * kernel.left.value.dtype.itemsize <= 2 * budget
        depth = _FEWEST_ROWS // 4 if is_cached else _FEWEST_ROWS
        return max(length, -(-depth // estimate.volume(set(kernel.summed) - {axis})))
    for side in (kernel.left, kernel.right):
        if axis not in (names := side.expanded.names):
            rows = estimate.volume(a for a in kernel.axes if a not in names and a != axis)
            # What lies along the depth, as a linear layer's weight does, is packed all the same.
            places = [load.index for load in scalars.loads_in([side.value])]
            is_turned = any(sizes.slope(x, k) == 1 for x in places for k in kernel.summed)
            is_read = side.is_laid_out(kernel.summed) and not is_turned
            fewest = _FEWEST_ROWS // 4 if is_read else _FEWEST_ROWS
            length = max(length, -(-fewest // rows))
    return length


def on_strip(
    kernel: Kernel, axis: Name, small: Mapping[Buffer, Buffer], start: Size, length: Size
) -> Kernel:
    places = {
        access: (small[buffer], own.within(axis.size - start, length))
        for buffer in small.keys() & {*kernel.reads, *kernel.writes}
        for access, own in _slices(kernel, buffer, axis).items()
        if own
    }
    kernel = redirected(kernel, places)
    if isinstance(kernel, Scatter) and axis in kernel.colliding:
        # Outermost, so that the order of a cell's terms is the same for strips of any length.
        colliding = sorted(kernel.colliding, key=lambda other: other != axis)
        kernel = dataclasses.replace(kernel, colliding=tuple(colliding))
    if length == 1:
        return replaced(kernel, axis, [], start)
    local = Name(axis.text, length)
    return replaced(kernel, axis, [local], start + local.size)
