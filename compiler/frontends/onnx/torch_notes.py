"""What torch's exporters leave in a file about the tensors of the model that it came from."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator

import onnx


def noted_as_constant(graph: onnx.GraphProto) -> dict[str, bool]:
    """torch notes which tensors are parameters, and from which ones it has folded any other."""
    parameters = _parameters(graph)
    if not parameters:
        return {}
    # A bias that is fused from batch norm is named after the filters.
    parameters |= {f"{name}_bias" for name in parameters}
    folded = {name: parameters.isdisjoint(sources) for name, sources in _foldings(graph) if sources}
    return folded | {name: kind != "PARAMETER" for name, kind in _notes(graph, ".InputSpec.kind")}


def lost_names(graph: onnx.GraphProto, stored: Collection[str]) -> dict[str, str]:
    """Folding a transpose or a batch norm into a weight costs it its name. From new to old:

    val_68, folded from ['fc.weight']                           ->   fc.weight
    onnx::MatMul_157, read by the node /encoder/fc/MatMul       ->   encoder.fc.weight
    """
    parameters, guesses = _parameters(graph), []
    for name, sources in _foldings(graph):
        guesses += [(name, source) for source in sources if source in parameters]
    for node in graph.node:
        for i, name in enumerate(node.input):
            if name.startswith("onnx::") and (module := _module_of(node)):
                role = "bias" if node.op_type == "Add" or i > 1 else "weight"
                guesses += [(name, f"{module}.{role}"), (name, f"{module}.{name}")]
    found: dict[str, str] = {}
    taken = {x.name for x in (*graph.initializer, *graph.input)}
    for name, old in guesses:
        if name in stored and name not in found and name not in parameters and old not in taken:
            found[name] = old
            taken.add(old)
    return found


def merged_inputs(graph: onnx.GraphProto) -> Iterator[tuple[int, int, str]]:
    """Where a node reads an equal tensor in place of its own: the node, the input, the own name.

    The default exporter's optimiser merges them, but each node still notes what torch gave it.
    """
    targets = dict(re.findall(r"(\w+): (?:PARAMETER|BUFFER) target='([^']+)'", _signature(graph)))
    tensors, folded = set(targets.values()), dict(_foldings(graph))
    origins = {x.name: tensors & {x.name, *folded.get(x.name, ())} for x in graph.initializer}
    present = set().union(*origins.values())
    for n, node in enumerate(graph.node):
        note = "".join(x.value for x in node.metadata_props if x.key.endswith(".fx_node"))
        own = [targets[x] for x in re.findall(r"%(\w+)", note) if x in targets]
        missing = [x for x in own if x not in present]
        if node.op_type == "Add":  # It ends a layer of several nodes.
            missing = missing[-1:]
        for i, name in enumerate(node.input):
            if missing and origins.get(name) and origins[name].isdisjoint(own):
                yield n, i, missing.pop(0)


def _module_of(node: onnx.NodeProto) -> str:
    """The node /layer2/layer2.0/conv1/Conv is in layer2.0.conv1."""
    scopes = itertools.pairwise(node.name.split("/")[1:])
    return ".".join(outer for outer, inner in scopes if not inner.startswith(f"{outer}."))


def _signature(graph: onnx.GraphProto) -> str:
    return "".join(x.value for x in graph.metadata_props if x.key.endswith(".graph_signature"))


def _parameters(graph: onnx.GraphProto) -> set[str]:
    return set(re.findall(r"PARAMETER target='([^']+)'", _signature(graph)))


def _foldings(graph: onnx.GraphProto) -> Iterator[tuple[str, list[str]]]:
    for name, sources in _notes(graph, ".folded_from"):
        yield name, re.findall(r"'([^']+)'", sources)


def _notes(graph: onnx.GraphProto, key: str) -> Iterator[tuple[str, str]]:
    for info in (*graph.input, *graph.value_info):
        yield from ((info.name, x.value) for x in info.metadata_props if x.key.endswith(key))
