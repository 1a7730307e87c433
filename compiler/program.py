"""A compiled graph, ready to be called."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pullback.backends import Executable
from pullback.ir import Array, DType, Graph, Layout, Size, Stage, TensorType
from pullback.ir import primitives as p
from pullback.ir.calls import (
    Alarm,
    bind_sizes,
    concrete_shape,
    largest_counts,
    out_of_memory,
    require_counts,
    run_checked,
)
from pullback.ir.errors import ArgumentError, DTypeError
from pullback.ir.lazy import cached_property


class Program:
    """Call it on numpy arrays, or `bind` sizes and `launch` it on memory of your own."""

    def __init__(
        self, graph: Graph, stage: Stage, alarms: Sequence[Alarm], executable: Executable
    ) -> None:
        self.graph = graph
        self.stage = stage
        self.executable = executable
        self.alarms = alarms
        own = [i for i in stage.results if i < len(graph.outputs)]
        self.result_types: list[TensorType] = [graph.outputs[i].type for i in own]
        self.result_layouts: list[Layout] = [stage.output_layouts[i] for i in own]
        self._labels = [x.op.label for x in graph.inputs if isinstance(x.op, p.Input)]

    def bind(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        """The named sizes that these input shapes imply. Raises if the shapes do not fit."""
        inputs = self.graph.inputs
        if len(shapes) != len(inputs):
            raise ArgumentError(f"expected {len(inputs)} inputs, got {len(shapes)}")
        described = zip(self._labels, (x.type for x in inputs), shapes, strict=True)
        bound = bind_sizes(self.stage.typical_sizes, list(described))
        require_counts(self.counts, bound)
        return bound

    @cached_property
    def counts(self) -> list[Size]:
        """The elements of its largest tensors, which each call's sizes must keep within limits."""
        graph = self.stage.graph
        return largest_counts(node.type for node in (*graph.inputs, *graph.nodes))

    def launch(self, addresses: Sequence[int], bound: dict[str, int]) -> None:
        """Run on the inputs' and then the results' memory, under the rules of `Executable.run`.

        `bound` comes from `bind`. If a check fails, this raises and no state has changed.
        """
        try:
            run_checked(self.executable.run, self.alarms, addresses, bound)
        except MemoryError as error:
            raise out_of_memory(error) from None

    def __call__(self, *arrays: Array) -> list[Array]:
        """The results. State is updated in place, so its arrays must already fit their layout."""
        bound = self.bind([array.shape for array in arrays])
        try:
            inputs = [self._dense(position, array) for position, array in enumerate(arrays)]
            results = [
                _empty(concrete_shape(type, bound), type.dtype, layout)
                for type, layout in zip(self.result_types, self.result_layouts, strict=True)
            ]
        except MemoryError as error:
            raise out_of_memory(error) from None
        for state in self.stage.updates.values():
            others = inputs[:state] + inputs[state + 1 :]
            if any(np.may_share_memory(inputs[state], other) for other in others):
                raise ArgumentError(f"input {self._labels[state]} is updated, but overlaps another")
        self.launch([array.ctypes.data for array in (*inputs, *results)], bound)
        return results

    def explain(self) -> str:
        """The graph, then the backend's kernels, schedules and memory."""
        return f"{self.graph}\n\n{self.executable.explain()}"

    def _dense(self, position: int, array: Array) -> Array:
        label, expected = self._labels[position], self.graph.inputs[position].dtype
        if array.dtype != expected:
            raise DTypeError(f"input {label}: expected dtype {expected}, got {array.dtype}")
        stored = array.transpose(self.stage.input_layouts[position])
        if position in self.stage.updates.values() and not stored.flags.carray:
            raise ArgumentError(
                f"input {label} is updated in place: expected a dense, writable array"
            )
        return np.require(stored, requirements=["C", "A"])


def _empty(shape: Sequence[int], dtype: DType, layout: Layout) -> Array:
    return np.empty([shape[axis] for axis in layout], dtype).transpose(np.argsort(layout).tolist())
