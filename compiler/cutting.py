"""Cut a stage around the calls to libraries and the loops that its backend cannot run itself.

    y = relu(claimed(x + 1, w))   ->   a = x + 1    |    b = claimed(a, w)    |    y = relu(b)
                                       kernels           the library               kernels

Only the last piece writes results and state, so a failed check still changes nothing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from pullback.backends import Backend, Executable, KernelBackend
from pullback.backends.runtime.pieces import Pipeline, SteppedLoop
from pullback.ir import Graph, Node, Size, Stage, placeholder, sizes
from pullback.ir import primitives as p
from pullback.ir.graph import postorder, replace
from pullback.ir.kernels.calls import Claimed
from pullback.ir.loops import runs_in
from pullback.ir.stage import row_major

# These pass from piece to piece in memory. Anything else is computed again where it is needed.
_COSTLY = p.Contract | p.Reduction | p.Scatter | p.Tally | p.Unwindow

_Piece: TypeAlias = tuple[Executable, Sequence[int | Node]]
"""With positions among the whole stage's addresses, and the nodes that have memory of their own."""


@dataclass(frozen=True)
class _Cut:
    operands: Sequence[Node]
    results: Sequence[Node]
    executable: Executable


@dataclass(frozen=True)
class Cutter:
    backend: Backend
    callees: Sequence[tuple[Stage, Executable]]
    compile_whole: Callable[[Stage], Executable]

    def compile(self, stage: Stage) -> Executable:
        if not (cuts := list(self._cuts(stage))):
            return self.compile_whole(stage)
        inputs, given = stage.graph.inputs, len(stage.graph.inputs) + len(stage.results)
        dense = {
            x: position
            for position, (x, layout) in enumerate(zip(inputs, stage.input_layouts, strict=True))
            if layout == row_major(x.type.rank)
        }
        held: set[Node] = set()
        sections = []
        for cut in cuts:
            fresh = [x for x in _cone(cut.operands, held) if x not in held and x not in dense]
            made = [x for x in fresh if x in cut.operands or isinstance(x.op, _COSTLY)]
            sections.append((cut, made, frozenset(held)))
            held.update([*made, *cut.results])

        # From the last piece backwards, so that each leaves only what a later one reads.
        pieces = [self._kernels(stage, stage, held, range(len(inputs), given))]
        for cut, made, known in reversed(sections):
            pieces.append(
                (cut.executable, [*(dense.get(x, x) for x in cut.operands), *cut.results])
            )
            if wanted := tuple(x for x in made if any(x in used for _, used in pieces)):
                part = _row_major(Graph(inputs, wanted), stage)
                pieces.append(self._kernels(part, stage, known, wanted))
        own = dict.fromkeys(x for _, used in pieces for x in used if isinstance(x, Node))
        numbers = {x: i for i, x in enumerate([*range(given), *own])}
        return Pipeline(
            [executable for executable, _ in reversed(pieces)],
            [[numbers[x] for x in used] for _, used in reversed(pieces)],
            list(stage.typical_sizes),
            list(map(_bytes, own)),
            self.backend.allocate,
        )

    def _kernels(
        self, part: Stage, whole: Stage, known: Collection[Node], results: Iterable[int | Node]
    ) -> _Piece:
        inputs, outputs = whole.graph.inputs, part.graph.outputs
        carried = [x for x in _cone(outputs, known) if x in known and x not in inputs]
        new = {x: placeholder(x.op.name, x.shape, x.dtype).node for x in carried}
        graph = Graph((*inputs, *new.values()), replace(outputs, new))
        layouts = (*whole.input_layouts, *(row_major(x.type.rank) for x in carried))
        part = dataclasses.replace(part, graph=graph, input_layouts=layouts)
        return self.compile_whole(part), [*range(len(inputs)), *carried, *results]

    def _cuts(self, stage: Stage) -> Iterator[_Cut]:
        """Each after those that it depends on."""
        runs_calls = isinstance(self.backend, KernelBackend) and self.backend.runs_calls
        pending = {} if self.backend.runs_loops else runs_in(stage.graph.nodes)
        for node in stage.graph.nodes:
            if isinstance(op := node.op, Claimed) and not runs_calls:
                yield _Cut(node.inputs, [node], self.callees[op.callee][1])
            elif isinstance(op, p.Scan) and pending.pop((op.loop, node.inputs), {}):
                yield _Cut(node.inputs, op.loop.results(node.inputs), self._stepped(op.loop, stage))

    def _stepped(self, loop: p.Loop, whole: Stage) -> SteppedLoop:
        carries, xs, _ = loop.split(loop.inputs)
        bodies = [loop.body]
        if carries and not sizes.at_most(1, loop.length):
            bodies.append(Graph(tuple(carries), tuple(carries)))
        return SteppedLoop(
            [self.compile(_row_major(body, whole)) for body in bodies],
            loop.length,
            loop.reverse,
            list(whole.typical_sizes),
            [list(map(_bytes, nodes)) for nodes in (carries, xs, loop.outputs[loop.carries :])],
            self.backend.allocate,
        )


def _cone(roots: Iterable[Node], known: Collection[Node]) -> list[Node]:
    return postorder(roots, lambda node: () if node in known else node.inputs)


def _row_major(graph: Graph, whole: Stage) -> Stage:
    sides = graph.inputs, graph.outputs
    inputs, outputs = (tuple(row_major(x.type.rank) for x in side) for side in sides)
    return Stage(graph, inputs, outputs, typical_sizes=whole.typical_sizes, options=whole.options)


def _bytes(node: Node) -> Size:
    return node.type.count * node.dtype.itemsize
