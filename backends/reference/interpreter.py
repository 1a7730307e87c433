"""Runs a stage node by node, on views of the caller's memory."""

from __future__ import annotations

import ctypes
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pullback.backends.contract import Executable, GraphBackend
from pullback.backends.reference.primitives import evaluate
from pullback.ir import Array, Graph, Layout, Node, Stage, TensorType, sizes
from pullback.ir import primitives as p
from pullback.ir.calls import concrete_shape
from pullback.ir.loops import runs_in
from pullback.ir.types import DTYPES


class ReferenceBackend(GraphBackend):
    dtypes = DTYPES
    runs_tallies = True
    runs_chacha20 = True
    runs_loops = True

    def compile(self, stage: Stage) -> Executable:
        return _Interpreter(stage)


class _Interpreter(Executable):
    def __init__(self, stage: Stage) -> None:
        self.stage = stage

    def run(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        stage, graph = self.stage, self.stage.graph
        bound = dict(zip(stage.typical_sizes, sizes, strict=True))
        nodes = [*graph.inputs, *(graph.outputs[i] for i in stage.results)]
        layouts = [*stage.input_layouts, *(stage.output_layouts[i] for i in stage.results)]
        views = [
            _view(address, node.type, layout, bound)
            for address, node, layout in zip(addresses, nodes, layouts, strict=True)
        ]
        inputs, results = views[: len(graph.inputs)], views[len(graph.inputs) :]
        # An output may be a view of state that is about to be overwritten.
        outputs = [np.array(value) for value in _interpret(graph, inputs, bound)]
        for view, output in zip(results, stage.results, strict=True):
            view[...] = outputs[output]
        if all(outputs[flag] < 0 for flag in stage.alarms):
            for output, state in stage.updates.items():
                inputs[state][...] = outputs[output]

    def explain(self) -> str:
        return f"reference: {len(self.stage.graph.nodes)} nodes, one numpy call each"


def _interpret(graph: Graph, inputs: Sequence[Array], bound: Mapping[str, int]) -> list[Array]:
    values: dict[Node, Array] = dict(zip(graph.inputs, inputs, strict=True))
    uses = Counter([*graph.outputs, *(source for node in graph.nodes for source in node.inputs)])
    runs = runs_in(graph.nodes)
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            if node not in values and isinstance(node.op, p.Scan):
                used = runs[node.op.loop, node.inputs]
                results = _scan(node.op.loop, [values[x] for x in node.inputs], used, bound)
                values |= {result: results[i] for i, result in used.items()}
            elif node not in values:
                values[node] = evaluate(node, [values[source] for source in node.inputs], bound)
            for source in node.inputs:
                uses[source] -= 1
                if not uses[source]:
                    del values[source]
    return [values[output] for output in graph.outputs]


def _scan(
    loop: p.Loop, inputs: Sequence[Array], used: Mapping[int, Node], bound: Mapping[str, int]
) -> dict[int, Array]:
    carries, xs, invariants = loop.split(inputs)
    stacked = ((i, y) for i, y in used.items() if i >= loop.carries)
    stacks = {i: np.empty(concrete_shape(y.type, bound), y.dtype) for i, y in stacked}
    steps = range(sizes.evaluate(loop.length, bound))
    for step in reversed(steps) if loop.reverse else steps:
        outputs = _interpret(loop.body, [*carries, *(x[step, ...] for x in xs), *invariants], bound)
        carries = outputs[: loop.carries]
        for i, stack in stacks.items():
            stack[step] = outputs[i]
    return dict(enumerate(carries)) | stacks


def _view(address: int, type: TensorType, layout: Layout, bound: Mapping[str, int]) -> Array:
    stored = [sizes.evaluate(type.shape[axis], bound) for axis in layout]
    length = math.prod(stored) * type.dtype.itemsize
    memory: Any = (ctypes.c_char * length).from_address(address) if length else bytearray()
    return np.frombuffer(memory, type.dtype).reshape(stored).transpose(np.argsort(layout).tolist())
