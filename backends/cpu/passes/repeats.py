"""Prepare a plan's loops: pack their weights once, and give each thread lanes of its own.

    repeat n times:                    panels = pack(w)
        h' = tanh(h @ w + x)      ->   for each strip of the batch:
                                           repeat n times: h'[strip] = tanh(h[strip] @ panels + …)

*Lanes* are an axis along which no kernel of the loop needs what another point has written. A thread
then takes a strip through all passes, waits for no other, and keeps its carries in its cache.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pullback.backends.common import tiling
from pullback.backends.cpu.passes.pipeline import rewritten
from pullback.backends.cpu.schedule import Context
from pullback.ir import Size, sizes
from pullback.ir.kernels import Buffer, Contraction, Kernel, Plan, Repeat, Step, Strips
from pullback.ir.kernels.axes import accesses
from pullback.ir.kernels.indexing import extent
from pullback.ir.kernels.repeats import View
from pullback.ir.kernels.strips import LEVELS
from pullback.ir.sizes import Name

# In operations for one pass over a strip. Less does not pay for the launches.
_LEAST_WORK = 1 << 14
# With less, the threads of a team would wait for each other longer than they work.
_TEAM_WORK = 1 << 19
# A product reads all of its weights in each pass, which this many rows hide in part, or in full.
_FEWEST_ROWS, _ENOUGH_ROWS = 8, 16
# In elements, so that threads share few cache lines.
_SHORTEST_RUN = 16


@dataclass(frozen=True, eq=False)
class LoneStrips(Strips):
    """Too little work for a team. Threads take these alone, even if some are then idle."""

    @property
    def count(self) -> Size:
        return sizes.ceil_divide(self.total, self.length)


def arrange_repeats(steps: Sequence[Step], plan: Plan, context: Context) -> list[Step]:
    arranged: list[Step] = []
    for step in steps:
        if not isinstance(step, Repeat):
            arranged.append(step)
        elif (strips := _in_lanes(step, context)) is None:
            arranged += [_in_strips(loop, context) for loop in _prepared(step, plan, context)]
        else:
            (start, length), (cut,) = LEVELS[0], strips.steps
            assert isinstance(cut, Repeat)
            inner = context.assuming({start.text: 0, length.text: strips.length})
            *preparation, loop = _prepared(cut, plan, inner)
            arranged += [*preparation, dataclasses.replace(strips, steps=(loop,))]
    return arranged


def _prepared(loop: Repeat, plan: Plan, context: Context) -> list[Repeat]:
    """To its body, what no pass changes is a frozen weight. Preparing it is a loop of one pass."""
    fixed = (
        x for x, view in loop.views.items() if not view.moves and view.whole not in loop.writes
    )
    body = Plan(
        tuple(loop.views), {}, loop.steps, context.typical_sizes, plan.options, tuple(fixed)
    )
    once, rest = rewritten(body, context)
    steps: list[Step] = []
    for step in rest:
        steps += _prepared(step, plan, context) if isinstance(step, Repeat) else [step]
    made = {x for kernel in once for x in kernel.writes}
    kept = (x for step in steps for x in step.reads if x in made)
    views = {**loop.views, **{x: View(dataclasses.replace(x), 0) for x in kept}}

    def repeat(count: Size, steps: Sequence[Step]) -> Repeat:
        return Repeat(
            count, tuple(steps), {x: views[x] for s in steps for x in s.buffers if x in views}
        )

    first = [repeat(sizes.minimum(loop.count, 1), once)] if once else []
    return [*first, repeat(loop.count, steps)]


def _in_lanes(loop: Repeat, context: Context) -> Strips | None:
    lanes = _Lanes(loop)
    work = sum(tiling.work_of(member.kernel, context) for member in lanes.members)
    for axes in lanes.choices():
        total = extent(axes[0])
        count = max(context.size(total), 1)
        floors = [_shortest(lanes.members[i].kernel, axis, context) for i, axis in axes.items()]
        length = max(*floors, -(-_LEAST_WORK * count // max(work, 1)))
        if isinstance(total, int):
            if 2 * length > total:
                continue
            length = -(-total // (total // length))
        is_lone = work * length < _TEAM_WORK * count
        is_even = is_lone and total % length == 0
        cut = lanes.cut(axes, length if is_even else LEVELS[0][1].size)
        kind = LoneStrips if is_lone else Strips
        return kind((cut,), 0, total, length, True, frozenset(), 1, frozenset())
    if work < _TEAM_WORK and lanes.is_plain:
        return LoneStrips((loop,), 0, 1, 1, True, frozenset(), 1, frozenset())
    return None


def _in_strips(loop: Repeat, context: Context) -> Repeat:
    steps = [_in_strips(x, context) if isinstance(x, Repeat) else x for x in loop.steps]
    cut = tiling.in_strips(steps, loop.views, context, context.machine.cache_bytes // 2)
    return dataclasses.replace(loop, steps=tuple(cut))


def _shortest(kernel: Kernel, axis: Name, context: Context) -> int:
    """The fewest points of the axis at which the kernel keeps its speed."""
    run = max(abs(context.stride(access.index, axis)) for access in accesses(kernel))
    length = -(-_SHORTEST_RUN // max(int(run), 1))
    for side in (kernel.left, kernel.right) if isinstance(kernel, Contraction) else ():
        if axis not in (names := side.expanded.names):
            rows = context.volume(x for x in kernel.axes if x not in names and x != axis)
            wanted = min(max(rows * context.extent(axis) // 2, _FEWEST_ROWS), _ENOUGH_ROWS)
            length = max(length, -(-wanted // rows))
    return length


@dataclass(frozen=True)
class _Member:
    kernel: Kernel
    paths: Mapping[Buffer, Sequence[View]]
    """For each of its buffers, the views that lead to a temporary or out of the loop."""

    def root(self, buffer: Buffer) -> Buffer:
        return self.paths[buffer][-1].whole if self.paths[buffer] else buffer

    def stride(self, root: Buffer, axis: Name) -> Size | None:
        """The thickness of the root's slices, if each point of the axis keeps to its own."""
        own = [x for x in self.kernel.buffers if self.root(x) is root]
        strides = {tiling.slice_stride(self.kernel, x, axis) for x in own}
        if len(strides) != 1 or (stride := strides.pop()) is None:
            return None
        starts = [view.start for x in own for view in self.paths[x]]
        lengths = [*starts, *(x.count for x in own), root.count]
        return stride if all(x % (stride * extent(axis)) == 0 for x in lengths) else None


class _Lanes:
    def __init__(self, loop: Repeat) -> None:
        self._loop, self.is_plain = loop, True
        """Whether it holds only kernels and loops."""
        self.members = list(self._walk(loop, []))
        self._written = {x.root(buffer) for x in self.members for buffer in x.kernel.writes}

    def _walk(self, loop: Repeat, outer: Sequence[Repeat]) -> Iterator[_Member]:
        def path(buffer: Buffer) -> list[View]:
            views = []
            for around in (loop, *outer):
                if buffer in around.views:
                    views.append(around.views[buffer])
                    buffer = views[-1].whole
            return views

        for step in loop.steps:
            if isinstance(step, Repeat):
                yield from self._walk(step, [loop, *outer])
            elif isinstance(step, Kernel):
                yield _Member(step, {buffer: path(buffer) for buffer in step.buffers})
            else:
                self.is_plain = False

    def choices(self) -> Iterator[dict[int, Name]]:
        """Each maps the members that are to be cut to their axes."""
        if self.is_plain and self.members:
            for axis in self.members[0].kernel.axes:
                if (axes := self._followed(axis)) is not None:
                    yield axes

    def _followed(self, first: Name) -> dict[int, Name] | None:
        axes, strides, pending = {0: first}, dict[Buffer, Size](), [0]
        while pending:
            member, axis = self.members[position := pending.pop()], axes[position]
            if axis not in member.kernel.axes or not tiling.can_cut(member.kernel, axis):
                return None
            for root in self._written & set(map(member.root, member.kernel.buffers)) - {*strides}:
                if (stride := member.stride(root, axis)) is None:
                    continue
                strides[root] = stride
                for i, other in enumerate(self.members):
                    if root not in map(other.root, other.kernel.buffers):
                        continue
                    alike = [axes[i]] if i in axes else other.kernel.axes
                    alike = [x for x in alike if extent(x) == extent(first)]
                    found = next((x for x in alike if other.stride(root, x) == stride), None)
                    if found is None:
                        return None
                    pending += [] if i in axes else [i]
                    axes[i] = found
        # What has no lanes must be a temporary, which each strip computes for itself.
        for i, member in enumerate(self.members):
            for root in set(map(member.root, member.kernel.writes)) - {*strides}:
                if i in axes or root in self._loop.writes:
                    return None
        return axes

    def cut(self, axes: Mapping[int, Name], length: Size) -> Repeat:
        """The loop on one strip, with temporaries for only that."""
        total, start, positions = extent(axes[0]), LEVELS[0][0].size, iter(range(len(self.members)))
        private = {self.members[i].root(x) for i in axes for x in self.members[i].kernel.writes}
        private -= {*self._loop.writes}

        @functools.cache
        def shrunk(buffer: Buffer) -> Buffer:
            return dataclasses.replace(buffer, count=buffer.count // total * length)

        def rebuilt(loop: Repeat, outer: set[Buffer]) -> Repeat:
            small = private | {x for x, view in loop.views.items() if view.whole in outer}
            steps: list[Step] = []
            for step in loop.steps:
                if isinstance(step, Repeat):
                    step = rebuilt(step, small)
                elif isinstance(step, Kernel) and (axis := axes.get(next(positions))):
                    places = {x: shrunk(x) for x in step.buffers if x in small}
                    step = tiling.on_strip(step, axis, places, start, length)
                steps.append(step)
            views = {x: view for x, view in loop.views.items() if x not in small}
            for x, view in loop.views.items():
                if x in small:
                    views[shrunk(x)] = View(shrunk(view.whole), view.start // total * length)
            return Repeat(loop.count, tuple(steps), views)

        return rebuilt(self._loop, set())
