"""A compiled graph, ready to be called."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from pullback.backends import Executable
from pullback.backends.runtime.calls import Callee
from pullback.backends.runtime.interface import Port, Role, Span
from pullback.ir import Array, Graph, Size, Stage, sizes
from pullback.ir import primitives as p
from pullback.ir.calls import Assertion
from pullback.ir.errors import ArgumentError
from pullback.ir.loops import all_nodes


class CompiledGraph(Callee):
    """Call it on numpy arrays, or `launch` it on memory of your own."""

    def __init__(
        self, graph: Graph, stage: Stage, assertions: Sequence[Assertion], executable: Executable
    ) -> None:
        self.graph, self.stage = graph, stage
        updated = set(stage.updates.values())
        ports = [
            Port(label, Role.STATE if i in updated else Role.INPUT, x.type, stage.input_layouts[i])
            for i, (label, x) in enumerate(zip(labels_of(graph), graph.inputs, strict=True))
        ]
        for i, y in enumerate(graph.outputs):
            if i not in stage.updates:
                ports.append(Port(f"output.{i}", Role.OUTPUT, y.type, stage.output_layouts[i]))
        spans = dict.fromkeys(stage.typical_sizes, Span())
        counts = _largest_counts(stage.graph) if spans else []
        super().__init__(executable, ports, spans, assertions, counts)

    def __call__(self, *arrays: Array) -> list[Array]:
        """The results. State is updated in place, so its arrays must already fit their layout."""
        call = self.call_for(arrays)
        for i in self.stage.updates.values():
            state, label = arrays[i], self.inputs[i].name
            if not (call.is_dense[i] and state.flags.behaved):
                raise ArgumentError(
                    f"input {label} is updated in place: expected a dense, writable array"
                )
            if any(np.may_share_memory(state, x) for x in arrays[:i] + arrays[i + 1 :]):
                raise ArgumentError(f"input {label} is updated, but overlaps another")
        return call(arrays)

    def explain(self) -> str:
        """The graph, then the backend's kernels, schedules and memory."""
        return f"{self.graph}\n\n{self.executable.explain()}"


class PartlyApplied(CompiledGraph):
    """A compiled graph without updates, whose first inputs are given."""

    def __init__(self, compiled: CompiledGraph, given: Sequence[Array]) -> None:
        super().__init__(compiled.graph, compiled.stage, compiled.assertions, compiled.executable)
        self.inputs, self._given = self.inputs[len(given) :], list(map(np.array, given))

    def launch(self, addresses: Sequence[int], bound: Mapping[str, int]) -> None:
        super().launch([*(x.ctypes.data for x in self._given), *addresses], bound)


def labels_of(graph: Graph) -> list[str]:
    return [x.op.label for x in graph.inputs if isinstance(x.op, p.Input)]


def _largest_counts(graph: Graph) -> list[Size]:
    """Those numbers of elements that depend on named sizes, and that no other always exceeds."""
    shapes = dict.fromkeys(node.shape for node in (*graph.inputs, *all_nodes(graph)))
    largest: list[Size] = []
    for count in dict.fromkeys(map(sizes.product, shapes)):
        if not isinstance(count, int) and not any(sizes.at_most(count, x) for x in largest):
            largest = [*(x for x in largest if not sizes.at_most(x, count)), count]
    return largest
