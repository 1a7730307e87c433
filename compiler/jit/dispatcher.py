"""A graph as callers meet it: compiled on demand for the layouts that their tensors come in."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from pullback.backends.runtime import strides
from pullback.compiler import driver
from pullback.compiler.jit.derivatives import Trace
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.program import Program
from pullback.compiler.transforms.autodiff import gradients
from pullback.ir import Array, DType, Graph, Layout, Node, Tensor, placeholder, sizes
from pullback.ir import primitives as p
from pullback.ir.calls import concrete_shape, out_of_memory
from pullback.ir.errors import ArgumentError, DTypeError
from pullback.ir.graph import ancestry
from pullback.ir.lazy import cached_property
from pullback.ir.stage import DEFAULTS, Options, row_major
from pullback.ir.verify import size_names

Layouts: TypeAlias = tuple[Layout, ...]
View: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], DType]
"""A tensor without its data: its shape, its strides in elements, and its dtype."""

MOST_LAUNCHES = 256
MOST_SHARED_PROGRAMS = 256


@dataclass(frozen=True)
class Launch:
    """All that one call needs and that does not depend on where its tensors are."""

    program: Program
    bound: dict[str, int]
    is_dense: tuple[bool, ...]
    """For each input, whether it has the program's layout already or must be copied."""
    results: tuple[View, ...]


@dataclass(frozen=True)
class Adjoint:
    """A backward pass. Its routine takes the `saved` inputs, and then the given cotangents."""

    routine: Routine
    saved: tuple[int, ...]
    reached: tuple[int, ...]
    """The inputs whose gradients the routine returns."""


class Routine:
    """Without a target, it runs on the device that its tensors are on."""

    def __init__(
        self,
        graph: Graph,
        target: str | None = None,
        *,
        updates: Mapping[int, int] | None = None,
        origin: Trace | None = None,
        typical: Mapping[str, int] | None = None,
        options: Options = DEFAULTS,
    ) -> None:
        self.graph = graph
        self.origin = origin
        self.typical = dict(typical or {})
        self.target, self.options = target, options
        self.updates = dict(updates or {})
        self.row_major_outputs = tuple(row_major(y.type.rank) for y in graph.outputs)
        self.kept = 0
        """How many of the last results only wait for a backward pass, and no user ever holds."""
        self.latest: Launch | None = None
        self.prepared: dict[Hashable, Any] = {}
        """For a front end, to remember launches under keys that it can make quickly."""
        self._programs: dict[tuple[Layouts, Layouts, str], Program] = {}
        self._launches: dict[tuple[tuple[View, ...], Layouts, str], Launch] = {}
        self._adjoints: dict[tuple[tuple[int, ...], tuple[int, ...]], Adjoint] = {}

    @cached_property
    def labels(self) -> list[str]:
        return [x.op.label for x in self.graph.inputs if isinstance(x.op, p.Input)]

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        """Run on numpy arrays of any strides and alignment. The results are row-major."""
        inputs = [x if x.flags.aligned else x.copy() for x in arrays]
        launch = self.prepare(tuple(map(array_view, inputs)), self.row_major_outputs)
        try:
            for position, layout in enumerate(launch.program.stage.input_layouts):
                if not launch.is_dense[position]:
                    inputs[position] = inputs[position].transpose(layout).copy()
            results = [np.empty(shape, dtype) for shape, _, dtype in launch.results]
        except MemoryError as error:
            raise out_of_memory(error) from None
        launch.program.launch([x.ctypes.data for x in (*inputs, *results)], launch.bound)
        return results

    def inline(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The outputs as part of another graph, whose named sizes may be other than this one's."""
        if self.origin is not None:
            return self.origin.run(tensors)[0]
        return [Tensor(node) for node in self.graph.apply([x.node for x in tensors])]

    def prepare(
        self, views: tuple[View, ...], output_layouts: Layouts, device_type: str = "cpu"
    ) -> Launch:
        """How to run on tensors like `views`. Compiles if their layouts are new."""
        launch = self._launches.get(key := (views, output_layouts, device_type))
        if launch is None:
            if len(self._launches) >= MOST_LAUNCHES:
                self._launches.clear()
            target = driver.target_for(self.target, device_type)
            launch = self._launches[key] = self._plan(views, output_layouts, target)
        self.latest = launch
        return launch

    def latest_program(self) -> Program:
        """The program that was last prepared, or before that the one for row-major tensors."""
        if self.latest is None:
            return self._compile((), (), driver.target_for(self.target, "cpu"), {})
        return self.latest.program

    def adjoint(self, wanted: tuple[int, ...], given: tuple[int, ...]) -> Adjoint:
        """The gradients of the `wanted` inputs, from the cotangents of the `given` outputs."""
        if (wanted, given) not in self._adjoints:
            self._adjoints[wanted, given] = self._differentiate(wanted, given)
        return self._adjoints[wanted, given]

    def _differentiate(self, wanted: tuple[int, ...], given: tuple[int, ...]) -> Adjoint:
        inputs = self.graph.inputs
        outputs = [Tensor(self.graph.outputs[i]) for i in given]
        cotangents = [
            placeholder(f"grad_{i}", y.shape, y.dtype) for i, y in zip(given, outputs, strict=True)
        ]
        read = set(ancestry(y.node for y in outputs))
        reached = tuple(i for i in wanted if inputs[i] in read)
        grads = gradients(outputs, cotangents, [Tensor(inputs[i]) for i in reached])
        seeds, results = (tuple(x.node for x in side) for side in (cotangents, grads))
        saved = needed_inputs(inputs, results, beside=seeds)
        graph = Graph((*(inputs[i] for i in saved), *seeds), results)
        routine = Routine(graph, self.target, typical=self.typical, options=self.options)
        return Adjoint(routine, saved, reached)

    def _plan(self, views: tuple[View, ...], output_layouts: Layouts, target: str) -> Launch:
        self._check_types(views)

        def fits(layouts: Layouts) -> tuple[bool, ...]:
            pairs = zip(views, layouts, strict=True)
            return tuple(strides.is_dense(*view[:2], layout) for view, layout in pairs)

        layouts = tuple([strides.layout_of(shape, steps) for shape, steps, _ in views])
        if (layouts, output_layouts, target) not in self._programs:
            compiled = [k[0] for k in tuple(self._programs) if k[1:] == (output_layouts, target)]
            layouts = next((known for known in compiled if all(fits(known))), layouts)
        shapes = [shape for shape, _, _ in views]
        if (key := (layouts, output_layouts, target)) not in self._programs:
            typical = {name: n for name, n in bind_names(self.graph, shapes).items() if n}
            self._programs[key] = self._compile(*key, typical | self.typical)
        program = self._programs[key]
        bound = program.bind(shapes)
        results = []
        for type, layout in zip(program.result_types, program.result_layouts, strict=True):
            shape = concrete_shape(type, bound)
            results.append((shape, strides.dense_strides(shape, layout), type.dtype))
        return Launch(program, bound, fits(layouts), tuple(results))

    def _check_types(self, views: tuple[View, ...]) -> None:
        if len(views) != len(self.labels):
            raise ArgumentError(f"expected the inputs {self.labels}, got {len(views)} tensors")
        for label, node, (shape, _, dtype) in zip(
            self.labels, self.graph.inputs, views, strict=True
        ):
            if dtype != node.dtype or len(shape) != node.type.rank:
                raise DTypeError(f"input {label}: expected {node.type}, got {dtype}{list(shape)}")

    def _compile(
        self, inputs: Layouts, outputs: Layouts, target: str, typical: Mapping[str, int]
    ) -> Program:
        """Equal graphs share a program, so tracing a function again compiles nothing."""
        key = (self._structure, target, self.options, tuple(self.updates.items()), inputs, outputs)
        with _sharing:
            program = _shared.pop(key, None) or driver.compile_graph(
                self.graph,
                target,
                updates=self.updates,
                input_layouts=inputs,
                output_layouts=outputs,
                typical_sizes=typical,
                options=self.options,
            )
            _shared[key] = program
            if len(_shared) > MOST_SHARED_PROGRAMS:
                _shared.popitem(last=False)
        return program

    @cached_property
    def _structure(self) -> Hashable:
        """What the graph computes, free of the identities of its inputs and functions."""
        graph = inline_calls(self.graph)
        numbers = graph.numbers
        return (
            tuple(zip(self.labels, (x.type for x in graph.inputs), strict=True)),
            tuple(
                (node.op, *(numbers[source] for source in node.inputs))
                for node in list(numbers)[len(graph.inputs) :]
            ),
            tuple(numbers[y] for y in graph.outputs),
        )


_shared: OrderedDict[Hashable, Program] = OrderedDict()
_sharing = threading.RLock()


def array_view(array: Array) -> View:
    return array.shape, tuple([step // array.itemsize for step in array.strides]), array.dtype


def bind_names(graph: Graph, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """The value of each named size, read from the shapes of the inputs and not checked."""
    return {
        atom.text: length
        for node, shape in zip(graph.inputs, shapes, strict=True)
        for size, length in zip(node.shape, shape, strict=True)
        if isinstance(atom := sizes.as_atom(size), sizes.Name)
    }


def needed_inputs(
    inputs: Sequence[Node], outputs: Sequence[Node], beside: Sequence[Node] = ()
) -> tuple[int, ...]:
    """The inputs that `outputs` read, and those that alone tell the value of a named size."""
    read = set(ancestry(outputs))
    kept = read.intersection(inputs)
    known = set(size_names(Graph((*kept, *beside), ())))
    for x in inputs:
        if unknown := set(size_names(Graph((x,), ()))) - known:
            kept.add(x)
            known |= unknown
    return tuple(i for i, x in enumerate(inputs) if x in kept)
