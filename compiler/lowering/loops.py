"""Lower a scan to a `Repeat`. Its body is a stage of its own, whose arguments are views.

    h, ys = scan(step, h₀, xs)   ->   slots[0] = h₀
                                      repeat t < n: step(slots[t], xs[t]) into slots[t + 1], ys[t]

A carry has a slot for each value that is read afterwards, and two that take turns for the rest.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from pullback.compiler.lowering.expressions import Expressions, Home, loop_index
from pullback.ir import Array, DType, Graph, Layout, Node, Size, Stage, sizes
from pullback.ir import primitives as p
from pullback.ir.kernels import Buffer, Estimator, Load, Plan, Repeat, Step
from pullback.ir.kernels.axes import quotients_in
from pullback.ir.kernels.indexing import axes_in, extent
from pullback.ir.kernels.repeats import COUNTER, View
from pullback.ir.kernels.scalars import data_in
from pullback.ir.stage import row_major


class Writer(Protocol):
    graph: Graph
    estimate: Estimator
    expressions: Expressions
    homes: dict[Node, Home]
    wanted: dict[Node, Home]
    constants: dict[Buffer, Array]
    steps: list[Step]
    phase: int

    def new_buffer(self, stem: str, dtype: DType, count: Size) -> Buffer: ...

    def new_home(self, node: Node, layout: Layout) -> Home: ...

    def copy(self, node: Node, home: Home) -> Home: ...


@dataclass(frozen=True)
class _Part(Home):
    """A tensor within a larger buffer."""

    start: Size
    every: int = 1
    """Of its first axis, only the multiples of this are there."""

    def address(self, index: Sequence[Size]) -> Size:
        kept = index if self.every == 1 else [index[0] // self.every, *index[1:]]
        return self.start + super().address(kept)


class LoopWriter:
    def __init__(self, writer: Writer, stage: Stage, lower: Callable[[Stage], Plan]) -> None:
        self._writer, self._stage, self._lower = writer, stage, lower
        self._copies: dict[tuple[Node, bool], Home] = {}

    def write(self, loop: p.Loop, inputs: Sequence[Node], used: Mapping[int, Node]) -> None:
        """Gives each of the `used` results a home."""
        writer, (init, xs, invariants) = self._writer, loop.split(inputs)
        position = loop.length - 1 - COUNTER.size if loop.reverse else COUNTER.size
        stacks = {loop.outputs[i]: y for i, y in used.items() if i >= loop.carries}
        pending = dict(stacks)
        carries = [self._carry(loop, i, x, used.get(i), pending) for i, x in enumerate(init)]
        given = [before for before, _ in carries]
        given += [self._view(x, position) for x in xs]
        given += [self._view(x, None) for x in invariants]
        results = [after for _, after in carries]
        for y, stack in pending.items():
            home = writer.wanted.get(stack)
            if home is None or home.layout[0] != 0:
                home = writer.new_home(stack, row_major(stack.type.rank))
            writer.homes[stack] = home
            results.append((View(home.buffer, position * y.type.count), _of_a_step(home.layout)))
        for i in (i for i in used if i >= loop.carries):  # Two ys may have become one node.
            writer.homes[used[i]] = writer.homes[stacks[loop.outputs[i]]]
        if loop.length == 0:
            return
        body = Graph(loop.inputs, (*loop.outputs[: loop.carries], *pending))
        inward, outward = (tuple(layout for _, layout in side) for side in (given, results))
        typical, options = self._stage.typical_sizes, self._stage.options
        plan = self._lower(Stage(body, inward, outward, typical_sizes=typical, options=options))
        views = dict(zip(plan.arguments, (view for view, _ in (*given, *results)), strict=True))
        for buffer, value in plan.constants.items():
            views[buffer] = View(whole := dataclasses.replace(buffer), 0)
            writer.constants[whole] = value
        touched = {x for step in plan.steps for x in step.buffers}
        views = {x: view for x, view in views.items() if x in touched}
        writer.steps.append(Repeat(loop.length, plan.steps, views, phase=writer.phase))

    def _carry(
        self, loop: p.Loop, number: int, first: Node, last: Node | None, pending: dict[Node, Node]
    ) -> tuple[tuple[View, Layout], tuple[View, Layout]]:
        """Where a pass reads it, and where it writes it. Takes its histories out of `pending`."""
        writer, length, count = self._writer, loop.length, first.type.count
        before, after = (pending.pop(x[number], None) for x in (loop.inputs, loop.outputs))
        is_lone = loop.outputs[loop.carries :].count(loop.inputs[number]) == 1 and not after
        every = self._spacing(before) if before and is_lone and not loop.reverse else 1
        slots = 2 if not (before or after) else length + 1 if every == 1 else length // every + 3

        def start(done: Size) -> Size:
            if not (before or after):
                return done % 2 * count
            if every == 1:
                return (length - done if loop.reverse else done) * count
            is_between = sizes.minimum(done % every, 1)
            return (is_between * (done % 2) + (1 - is_between) * (2 + done // every)) * count

        buffer = writer.new_buffer("carry", first.dtype, slots * count)
        layout = row_major(first.type.rank)
        writer.copy(first, _Part(buffer, first.shape, layout, start(0)))
        if last:
            writer.homes[last] = _Part(buffer, first.shape, layout, start(length))
        for stack, done in ((before, 0), (after, 1)):
            if stack:
                at = start(done + (length - 1 if loop.reverse else 0))
                writer.homes[stack] = _Part(buffer, stack.shape, _stacked(layout), at, every)
        return (
            (View(buffer, start(COUNTER.size)), layout),
            (View(buffer, start(COUNTER.size + 1)), layout),
        )

    def _spacing(self, history: Node) -> int:
        """k, if only `history[::k]` is read."""
        graph = self._writer.graph
        cuts = [user.op for user in graph.users[history]]
        steps = {x.steps[0] if isinstance(x, p.Slice) and x.starts[0] == 0 else 1 for x in cuts}
        return steps.pop() if len(steps) == 1 and history not in graph.outputs else 1

    def _view(self, node: Node, position: Size | None) -> tuple[View, Layout]:
        """Of the node, or of its slice at `position`. It is copied unless that lies densely."""
        writer, is_sliced = self._writer, position is not None
        shape = node.shape[is_sliced:]
        index = loop_index("i", shape)
        step = sizes.Name("%step", node.shape[0] if is_sliced else 1)
        found = writer.expressions.element(node, (step.size, *index) if is_sliced else index)
        if isinstance(found, Load) and all(map(_holds, found.when)) and not data_in(found.index):
            axes = list(map(sizes.as_atom, index))
            strides = [
                writer.estimate.stride(found.index, x) if isinstance(x, sizes.Name) else 0
                for x in axes
            ]
            layout = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
            start = found.index - Home(found.buffer, shape, layout).address(index)
            if sizes.names_in(start).isdisjoint(axes):
                return View(
                    found.buffer,
                    sizes.substitute(start, {step: 0 if position is None else position}),
                ), layout
        if (node, is_sliced) not in self._copies:
            home = writer.new_home(node, row_major(node.type.rank))
            self._copies[node, is_sliced] = writer.copy(node, home)
        start = 0 if position is None else position * sizes.product(shape)
        return View(self._copies[node, is_sliced].buffer, start), row_major(len(shape))


def _holds(condition: Size) -> bool:
    """Whether it is never negative. That may show only with n written as k·(n // k) + n % k."""
    for axis in sorted(axes_in(condition), key=str):
        if not isinstance(slope := sizes.slope(condition, axis), int):
            return False
        condition = sizes.substitute(condition, {axis: extent(axis) - 1 if slope < 0 else 0})
    for quotient in quotients_in(condition):
        name, k = sizes.as_atom(quotient.dividend), quotient.divisor
        if isinstance(name, sizes.Name) and isinstance(k, int):
            divided = k * sizes.Name("%quotient").size + sizes.Name("%remainder", k).size
            return sizes.at_most(0, sizes.substitute(condition, {name: divided}))
    return sizes.at_most(0, condition)


def _of_a_step(layout: Layout) -> Layout:
    return tuple(axis - 1 for axis in layout[1:])


def _stacked(layout: Layout) -> Layout:
    return (0, *(axis + 1 for axis in layout))
