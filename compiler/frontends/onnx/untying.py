"""Undoing the merges of torch's exporters, which store equal tensors once.

All the norms of a new model have the same weights, and would otherwise train as one.
"""

from __future__ import annotations

import copy

import onnx

from pullback.compiler.frontends.onnx.reading import Source
from pullback.compiler.frontends.onnx.torch_notes import merged_inputs


def untied(source: Source) -> Source:
    """With an initializer for each of the torch model's tensors. Shared weights stay one."""
    graph = source.model.graph
    stored = {x.name: x for x in graph.initializer}
    inputs, identities = list(merged_inputs(graph)), _merged_by_identity(source.model)
    if not inputs and not identities:
        return source
    model, originals = copy.deepcopy(source.model), dict[str, str]()
    for n, i, name in inputs:
        original = graph.node[n].input[i]
        # Two different tensors cannot both be this one.
        if name not in stored and originals.setdefault(name, original) == original:
            model.graph.node[n].input[i] = name
    for n in reversed(identities):
        node = model.graph.node.pop(n)
        originals[node.output[0]] = node.input[0]
    for name, original in originals.items():
        model.graph.initializer.append(stored[original])
        model.graph.initializer[-1].name = name
    return Source(model, source.path)


def _merged_by_identity(model: onnx.ModelProto) -> list[int]:
    """The older exporter leaves an Identity node for a merged tensor, and none for a shared one."""
    if model.producer_name != "pytorch" or model.graph.metadata_props:
        return []
    stored = {x.name for x in model.graph.initializer}
    outputs = {y.name for y in model.graph.output}
    return [
        n
        for n, node in enumerate(model.graph.node)
        if node.op_type == "Identity" and node.input[0] in stored and node.output[0] not in outputs
    ]
