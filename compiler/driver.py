"""Compile a graph for a target: run the pipeline, and hand its result to the backend."""

from __future__ import annotations

import dataclasses
import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

from pullback.backends import Backend, Executable, GraphBackend, KernelBackend, backend_for
from pullback.compiler import pipeline
from pullback.compiler.claims import claim_subgraphs
from pullback.compiler.compiled_graph import CompiledGraph
from pullback.compiler.cutting import Cutter
from pullback.compiler.fingerprint import fingerprint
from pullback.compiler.passes.declared_types import keep_to_types
from pullback.compiler.passes.inline import inline_calls
from pullback.ir import Graph, Layout, Node, Stage, dump
from pullback.ir.errors import UnsupportedError, VerificationError
from pullback.ir.kernels.calls import Claimed
from pullback.ir.loops import all_nodes
from pullback.ir.stage import DEFAULTS, Options, row_major
from pullback.ir.types import DTYPES, as_dtype
from pullback.ir.verify import size_names

DEFAULT_TYPICAL_SIZE = 32


@contextmanager
def collector_paused() -> Iterator[None]:
    """Compiling makes millions of objects and few cycles, and each search walks all of torch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@collector_paused()
def compile_graph(
    graph: Graph,
    target: str = "cpu",
    *,
    updates: Mapping[int, int] | None = None,
    input_layouts: Sequence[Layout] | None = None,
    output_layouts: Sequence[Layout] | None = None,
    typical_sizes: Mapping[str, int] | None = None,
    options: Options = DEFAULTS,
    frozen: Sequence[int] = (),
) -> CompiledGraph:
    """Compile `graph` into one native call.

    `updates` maps an output to the input that it overwrites in place, in that input's layout.
    Layouts default to row-major. `typical_sizes` only steers schedules: any size runs.
    The `frozen` inputs must keep their values from call to call.
    """
    backend = backend_for(target)
    # A backend that takes the graph as it is has nothing to show. Folding constants is one use.
    with nullcontext() if isinstance(backend, GraphBackend) else dump.compilation(target, graph):
        checked, assertions = pipeline.legalize(graph, backend)
        dtypes = frozenset(map(as_dtype, backend.dtypes))
        if dtypes != {*DTYPES}:
            results = [i for i in range(len(graph.outputs)) if i not in (updates or {})]
            checked = dump.run_pass(
                "keep_to_types", keep_to_types, checked, results, dtypes, target
            )
        stage = Stage(
            checked,
            _layouts(checked.inputs, input_layouts),
            _layouts(checked.outputs, output_layouts),
            dict(updates or {}),
            tuple(range(len(graph.outputs), len(checked.outputs), 2)),
            {
                name: max((typical_sizes or {}).get(name, DEFAULT_TYPICAL_SIZE), 1)
                for name in size_names(graph)
            },
            options,
            tuple(frozen),
        )
        _verify_updates(stage)
        return CompiledGraph(graph, stage, assertions, _compile_stage(stage, backend))


def is_same(one: Graph, other: Graph) -> bool:
    """Whether a program for one serves for the other. Their inputs must have the same types."""
    one, other = inline_calls(one), inline_calls(other)
    return one.outputs == other.apply(one.inputs)


def _compile_stage(stage: Stage, backend: Backend) -> Executable:
    if not backend.runs_loops or _may_claim(backend):
        stage = dataclasses.replace(stage, graph=pipeline.optimize_loops(stage.graph))
    if isinstance(backend, GraphBackend):
        return Cutter(backend, [], backend.compile).compile(stage)
    stage, callees = claim_subgraphs(stage, backend) if _may_claim(backend) else (stage, [])

    def compile_whole(piece: Stage) -> Executable:
        target = backend.target_description
        if dump.is_on():  # The cache would skip the passes that are to be seen.
            kernels = backend.compile(pipeline.lower(piece, target))
        else:
            key = fingerprint(piece, target)
            kernels = backend.recall(key, lambda: pipeline.lower(piece, target))
        has_calls = callees and any(isinstance(x.op, Claimed) for x in all_nodes(piece.graph))
        return backend.link(kernels, callees) if has_calls else kernels

    return Cutter(backend, callees, compile_whole).compile(stage)


def _may_claim(backend: Backend) -> bool:
    """Others are spared two walks over the graph, which no cache would save."""
    if isinstance(backend, GraphBackend):
        return False
    return getattr(backend.claim, "__func__", None) is not KernelBackend.claim


def target_for(target: str | None, device_type: str) -> str:
    """The target that runs on tensors of that device: the given one, or by default its own."""
    chosen = device_type if target is None else target
    if device_type != "cpu" and (own := backend_for(chosen).device_type) != device_type:
        raise UnsupportedError(
            f"the target {chosen}: expected tensors on {own}, got some on {device_type}; "
            f'move them, or pass target="{device_type}"'
        )
    return chosen


def _layouts(nodes: Sequence[Node], given: Sequence[Layout] | None) -> tuple[Layout, ...]:
    layouts = [tuple(layout) for layout in given or ()]
    layouts += [row_major(node.type.rank) for node in nodes[len(layouts) :]]
    for node, layout in zip(nodes, layouts, strict=True):
        if tuple(sorted(layout)) != row_major(node.type.rank):
            raise VerificationError(f"expected an order of the axes of {node.type}, got {layout}")
    return tuple(layouts)


def _verify_updates(stage: Stage) -> None:
    if len(set(stage.updates.values())) != len(stage.updates):
        raise VerificationError("expected at most one update for each input")
    for output, state in stage.updates.items():
        new, old = stage.graph.outputs[output].type, stage.graph.inputs[state].type
        if new != old:
            raise VerificationError(
                f"expected an update of type {old} for input {state}, got {new}"
            )
