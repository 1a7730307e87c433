"""`torch.compile(model, backend="pullback")`.

Dynamo's graph is cut into spans, each of which is recorded and imported like any model. What
cannot be compiled runs in torch between them, and a warning lists it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch._dynamo import symbolic_convert
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import checkpoint

from pullback.compiler.frontends.refusals import Refusals
from pullback.compiler.frontends.torch.func import dropped_backwards, name_of
from pullback.compiler.frontends.torch.locations import place_of
from pullback.ir.errors import ArgumentError, PullbackError, UnsupportedError
from pullback.ir.stage import Options
from pullback.torch import fallbacks
from pullback.torch.cuts import Cuts, crossing
from pullback.torch.regions import Region
from pullback.torch.spans import FakeRun, Recording, leaves_of, summary_of
from pullback.torch.symbols import readers_of, symbols_in


def compile_fx(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """The options are `target`, `precision` and `tune`. No `mode` makes a difference."""
    try:
        given = dict(options or {})
        if unknown := sorted(given.keys() - {"target", "precision", "tune"}):
            raise ArgumentError(f"options: expected 'target', 'precision' or 'tune', got {unknown}")
        target = given.pop("target", None)
        compilation = _Compilation(module, target, Options(**given))
        if (dropped := compilation.dropped_backwards()).found:
            # Such a graph is wrong in torch too, so the function's own Python must run.
            fallbacks.report(dropped)
            fallbacks.keep_python(symbolic_convert.tls.current_tx.f_code)
            return _raising(UnsupportedError(dropped.listing()))
        return compilation.program(example_inputs)
    except PullbackError as error:
        if torch._dynamo.config.suppress_errors:
            raise  # The user has asked Dynamo to fall back to eager torch.
        return _raising(error)


compile_fx.reset = fallbacks.forget  # type: ignore[attr-defined]  # torch.compiler.reset calls it.


@dataclass
class _Span:
    nodes: Sequence[Node]
    inputs: Sequence[Node] = ()
    outputs: Sequence[Node] = ()
    region: Region | None = None
    """None if the nodes run in torch."""
    substitute: Callable[..., Any] | None = None
    """What the only node then calls, in the place of its own function."""


class _Compilation:
    def __init__(self, module: GraphModule, target: str | None, options: Options) -> None:
        self._module, self._target, self._options = module, target, options
        # Only Dynamo's tracer knows of fullgraph=True.
        tracer = getattr(symbolic_convert.tls, "current_tx", None)
        self._is_strict = tracer is None or tracer.one_graph

    def dropped_backwards(self) -> Refusals:
        refusals = Refusals()
        for code in dropped_backwards(self._module):
            place = f"{code.co_qualname}, {code.co_filename}:{code.co_firstlineno}"
            refusals.add("a function that uses both torch.func and an autograd.Function", place)
        if self._is_strict:
            refusals.raise_if_any()
        return refusals

    def program(self, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        cuts = Cuts(self._module, takes_sizes_from_data=self._is_strict)
        while True:
            spans = self._attempt(cuts, FakeRun(self._module, example_inputs))
            if self._is_strict:
                cuts.refusals.raise_if_any()
            if spans is not None:
                break
        if not self._is_strict:
            fallbacks.add_graph_break(self._module, cuts.refusals)
        fallbacks.report(cuts.refusals)
        _free_custom_backwards(self._module)
        return _keeping_grad_mode(self._joined(cuts, spans).forward)

    def _attempt(self, cuts: Cuts, run: FakeRun) -> list[_Span] | None:
        """None if a span was refused, from which `cuts` has learnt."""
        spans, recordings = [], []
        with run.running():
            for nodes, in_torch in [(list(cuts.prologue), True), *cuts.spans()]:
                spans.append(span := _Span(nodes))
                if in_torch:
                    for node in nodes:
                        if len(nodes) == 1 and name_of(node) == "tag_activation_checkpoint":
                            self._cut_checkpoint(span, run.env)
                        run.follow(node)
                    continue
                inputs, span.outputs = crossing(nodes)
                span.inputs = _with_sources_of_symbols(inputs, run.env)
                fakes = leaves_of([run.env[x] for x in span.inputs])
                versions = [(i, x, x._version) for i, x in enumerate(fakes) if torch.is_tensor(x)]
                recordings.append((span, run.record(nodes, span.inputs, span.outputs), versions))
        # The caller may overwrite a result, such as logits, that eager torch would not have saved.
        results = leaves_of([run.env[y] for y in cuts.output.all_input_nodes])
        returned = {id(y) for y in results if torch.is_tensor(y) and not y.is_leaf}
        is_whole = True
        for span, recording, versions in recordings:
            if isinstance(recording, Recording):
                overwritten = {
                    i for i, x, version in versions if x._version != version or id(x) in returned
                }
                recording = self._translated(span, recording, overwritten)
            if recording.found:
                cuts.learn(span.nodes, recording)
                is_whole = False
        return spans if is_whole else None

    def _cut_checkpoint(self, span: _Span, values: Mapping[Node, Any]) -> None:
        """Its body is cut in turn, and torch's own checkpoint runs that."""
        body, *fakes = leaves_of(map_arg(span.nodes[0].args, values.__getitem__))
        program = _Compilation(body, self._target, self._options).program(fakes)

        def checkpointed(_: GraphModule, *arguments: Any) -> Any:
            return checkpoint(program, *arguments, use_reentrant=False)

        span.substitute = checkpointed

    def _translated(self, span: _Span, recording: Recording, overwritten: set[int]) -> Refusals:
        """Give the span its region, or say why not."""
        region = Region(recording, overwritten, self._target, self._options)
        try:
            span.region = None if region.translate().is_idle else region
        except Exception as error:
            if not region.refusals.found:
                if self._is_strict:
                    raise
                failed = [node for node in span.nodes if node.name == region.refusals.step]
                region.refusals.add(summary_of(error), place_of((failed or span.nodes)[0]))
        return region.refusals

    def _joined(self, cuts: Cuts, spans: Sequence[_Span]) -> GraphModule:
        """Dynamo's graph, with one call in the place of each compiled span."""
        graph = Graph()
        values: dict[Node, Node] = {}
        for span in [*spans, _Span([cuts.output])]:
            if span.region is None:
                values.update((x, graph.node_copy(x, values.__getitem__)) for x in span.nodes)
                if span.substitute is not None:
                    call = values[span.nodes[0]]
                    call.target, call.kwargs = span.substitute, {}
                continue
            inputs = tuple(values[x] for x in span.inputs)
            results = graph.call_function(self._runner(span, span.region), inputs)
            for i, y in enumerate(span.outputs):
                values[y] = graph.call_function(operator.getitem, (results, i))
        return GraphModule(self._module, graph)

    def _runner(self, span: _Span, region: Region) -> Callable[..., Any]:
        is_flat = not any(
            isinstance(x.meta.get("example_value"), tuple | list) for x in span.inputs
        )

        def compiled_region(*arguments: Any) -> Any:
            try:
                return region(*(arguments if is_flat else leaves_of(arguments)))
            except UnsupportedError as error:  # Only this call's tensors or sizes showed it.
                if self._is_strict:
                    raise
                refusals, region.refusals = region.refusals, Refusals()
                if not refusals.found:
                    refusals.add(summary_of(error), place_of(span.nodes[0]))
            fallbacks.report(refusals)
            torch_ = Interpreter(self._module)
            torch_.env.update(zip(span.inputs, arguments, strict=True))
            torch_.env.update((node, torch_.run_node(node)) for node in span.nodes)
            return [torch_.env[y] for y in span.outputs]

        return compiled_region


def _with_sources_of_symbols(inputs: list[Node], values: Mapping[Node, Any]) -> list[Node]:
    """A tensor of 2·n rows does not tell n, so add the earliest value that does."""
    fakes = leaves_of([values[x] for x in inputs])
    missing = set(symbols_in(fakes)) - readers_of(fakes)[0].keys()
    for node, value in values.items():
        if missing and (told := missing.intersection(readers_of(leaves_of(value))[0])):
            missing -= told
            inputs = [*inputs, node]
    return inputs


def _free_custom_backwards(module: GraphModule) -> None:
    """Dynamo puts them under no_grad. In torch, that would drop terms of a second derivative."""
    for node in module.graph.nodes:
        if name_of(node) == "autograd_function_apply":
            graph = getattr(module, node.args[1].target).graph
            switches = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
            if [x.args for x in switches] == [(False,), (True,)]:
                for switch in switches:
                    graph.erase_node(switch)


def _keeping_grad_mode(forward: Callable[..., Any]) -> Callable[..., Any]:
    """In Dynamo's graph a `no_grad` block is two calls, and an error would skip the second."""

    def run(*arguments: Any) -> Any:
        before = torch.is_grad_enabled()
        try:
            return forward(*arguments)
        except BaseException:
            torch.set_grad_enabled(before)
            raise

    return run


def _raising(error: PullbackError) -> Callable[..., NoReturn]:
    """Dynamo would wrap an error of the compilation in its own, so the call raises it."""

    def refuse(*_: object) -> NoReturn:
        raise error

    return refuse
