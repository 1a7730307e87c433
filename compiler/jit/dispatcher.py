"""A graph as callers meet it: compiled on demand for the layouts that their tensors come in."""

from __future__ import annotations

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from pullback.backends.runtime import strides
from pullback.backends.runtime.calls import ArrayCall, Callee, Memo, View, bind_sizes, view_of
from pullback.compiler import driver
from pullback.compiler.compiled_graph import CompiledGraph, PartlyApplied, labels_of
from pullback.compiler.jit.derivatives import Trace
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.transforms.partition import Partition
from pullback.ir import Array, Graph, Layout, Node, Tensor, placeholder
from pullback.ir import primitives as p
from pullback.ir.errors import PullbackError
from pullback.ir.lazy import cached_property
from pullback.ir.loops import all_nodes, replace_everywhere
from pullback.ir.stage import DEFAULTS, Options, row_major

Layouts: TypeAlias = tuple[Layout, ...]

MOST_SHARED_GRAPHS = 256

_shared: OrderedDict[Hashable, CompiledGraph] = OrderedDict()
_sharing = threading.RLock()


class Dispatcher:
    """Without a target, it runs on the device that its tensors are on."""

    def __init__(
        self,
        graph: Graph,
        target: str | None = None,
        options: Options = DEFAULTS,
        typical: Mapping[str, int] | None = None,
        *,
        updates: Mapping[int, int] | None = None,
        origin: Trace | None = None,
    ) -> None:
        self.graph, self.target, self.options, self.origin = graph, target, options, origin
        self.typical, self.updates = dict(typical or {}), dict(updates or {})
        self.labels = labels_of(graph)
        self.row_major_outputs = tuple(row_major(y.type.rank) for y in graph.outputs)
        self.earlier: Dispatcher | None = None
        """One from before some Python numbers changed. Constants that it lacks are inputs here."""
        self.calls: Memo[Any] = Memo()
        """Each adapter's calls, under keys that it can make quickly."""
        self.latest: Callee | None = None
        self._compiled: dict[tuple[Layouts, str], dict[Layouts, CompiledGraph]] = {}
        self._partitions: dict[Hashable, Partition] = {}
        self._derived: dict[Graph, Dispatcher] = {}

    def call_for(self, arrays: Sequence[Array]) -> ArrayCall:
        """For numpy arrays of any strides and alignment. The results are row-major."""
        key = tuple([(x.shape, x.strides, x.dtype) for x in arrays])
        call: ArrayCall | None = self.calls.get(key)
        if call is None:
            views = list(map(view_of, arrays))
            call = ArrayCall(self.prepare(views, self.row_major_outputs, "cpu"), views)
            self.calls.remember(key, call)
        self.latest = call.callee
        return call

    def prepare(
        self, views: Sequence[View], output_layouts: Layouts, device_type: str
    ) -> CompiledGraph:
        """The graph, compiled for tensors like `views`. Only new layouts compile anything."""
        target = driver.target_for(self.target, device_type)
        types = [x.type for x in self.graph.inputs]
        bound = bind_sizes(list(zip(self.labels, types, strict=True)), views)
        known = self._compiled.setdefault((output_layouts, target), {})
        layouts = tuple([strides.layout_of(shape, steps) for shape, steps, _ in views])
        if layouts not in known:
            # With axes of one element, a tensor is dense in several layouts.
            for other in list(known):
                pairs = zip(views, other, strict=True)
                if all(strides.is_dense(*view[:2], layout) for view, layout in pairs):
                    return known[other]
            typical = {name: n for name, n in bound.items() if n} | self.typical
            known[layouts] = self._compile(layouts, output_layouts, target, typical)
        return known[layouts]

    def latest_compiled(self) -> CompiledGraph:
        """What the latest call ran, or before that the graph compiled for row-major tensors."""
        if isinstance(self.latest, CompiledGraph):
            return self.latest
        return self._compile((), (), driver.target_for(self.target, "cpu"), {})

    def inline(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The outputs as part of another graph, whose named sizes may be other than this one's."""
        if self.origin is not None:
            return self.origin.run(tensors)[0]
        return [Tensor(node) for node in self.graph.apply([x.node for x in tensors])]

    def partition(self, wanted: tuple[int, ...], with_residuals: bool = True) -> Partition:
        """For gradients of any order."""
        if (key := (wanted, with_residuals)) not in self._partitions:
            self._partitions[key] = self._partition(wanted, with_residuals)
        return self._partitions[key]

    def derived(self, graph: Graph) -> Dispatcher:
        """For one of the graphs of a partition."""
        if graph is self.graph:
            return self
        if graph not in self._derived:
            self._derived[graph] = Dispatcher(graph, self.target, self.options, self.typical)
            self._derived[graph].earlier = self.earlier
        return self._derived[graph]

    def _partition(self, wanted: tuple[int, ...], with_residuals: bool) -> Partition:
        if not with_residuals:
            return Partition(self.graph, wanted, any_order=True, with_residuals=False)
        # A derivative is seldom differentiated again, so it saves nothing just in case.
        if wanted and self.origin is not None and not self.origin.has_transforms:
            # A gradient that cannot be derived is an error only for a backward pass that needs it.
            with contextlib.suppress(PullbackError):
                partition = Partition(self.graph, wanted, any_order=True, with_residuals=True)
                if partition.residuals:
                    return partition
        return self.partition(wanted, with_residuals=False)

    def _compile(
        self, inputs: Layouts, outputs: Layouts, target: str, typical: Mapping[str, int]
    ) -> CompiledGraph:
        """Equal graphs share their code, so tracing a function again compiles nothing."""
        if self.earlier is not None and (lifted := self._lifted(self.earlier)) is not None:
            general, values = lifted
            inputs = (*(row_major(x.ndim) for x in values), *inputs)
            return PartlyApplied(general._compile(inputs, outputs, target, typical), values)
        key = (self._structure, target, self.options, tuple(self.updates.items()), inputs, outputs)
        with _sharing:
            compiled = _shared.pop(key, None) or driver.compile_graph(
                self.graph,
                target,
                updates=self.updates,
                input_layouts=inputs,
                output_layouts=outputs,
                typical_sizes=typical,
                options=self.options,
            )
            _shared[key] = compiled
            if len(_shared) > MOST_SHARED_GRAPHS:
                _shared.popitem(last=False)
        return compiled

    def _lifted(self, earlier: Dispatcher) -> tuple[Dispatcher, list[Array]] | None:
        """The graph with its new constants as its first inputs, and their values."""
        steady = {x for own in (earlier, *earlier._derived.values()) for x in own._constants}
        new = {x: value for x, value in self._constants.items() if x not in steady}
        if not new:
            return None
        inputs = {x: placeholder("constant", x.shape, x.dtype).node for x in new}
        outputs = replace_everywhere(self._inlined, inputs)
        graph = Graph((*inputs.values(), *self._inlined.inputs), outputs)
        return Dispatcher(graph, self.target, self.options), list(new.values())

    @cached_property
    def _inlined(self) -> Graph:
        return inline_calls(self.graph)

    @cached_property
    def _constants(self) -> dict[Node, Array]:
        nodes = all_nodes(self._inlined)
        return {x: x.op.value for x in nodes if isinstance(x.op, p.Const) and x.type.is_float}

    @cached_property
    def _structure(self) -> Hashable:
        """What the graph computes, free of the identities of its inputs and functions."""
        graph = self._inlined
        numbers = graph.numbers
        return (
            tuple(zip(self.labels, (x.type for x in graph.inputs), strict=True)),
            tuple(
                (node.op, *(numbers[source] for source in node.inputs))
                for node in list(numbers)[len(graph.inputs) :]
            ),
            tuple(numbers[y] for y in graph.outputs),
        )
