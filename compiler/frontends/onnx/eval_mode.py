"""A model that was exported for training, as it would be in eval mode."""

from __future__ import annotations

import copy
from collections import Counter

from onnx import GraphProto, ModelProto, NodeProto, helper

from pullback.compiler.frontends.onnx.reading import Source
from pullback.compiler.frontends.onnx.scoping import bodies, reads
from pullback.ir.errors import UnsupportedError


def running_statistics(graph: GraphProto) -> dict[str, str]:
    """The initializers of batch norms in training mode, each with the name of its next value.

    Nothing else may read either of the two.
    """
    uses = Counter(
        [*(x for node in graph.node for x in reads(node)), *(y.name for y in graph.output)]
    )
    stored = {x.name for x in graph.initializer}
    return {
        old: new
        for node in filter(_is_training_norm, graph.node)
        for old, new in zip(node.input[3:], node.output[1:], strict=False)
        if old in stored and uses[old] == 1 and new and not uses[new]
    }


def in_eval_mode(source: Source) -> Source:
    """Without dropout, and with running statistics. The same object, if it has no other mode."""
    norms = list(filter(_is_training_norm, _nodes(source.model, "BatchNormalization")))
    if len(running_statistics(source.model.graph)) != 2 * len(norms):
        raise UnsupportedError(
            "expected running statistics that follow the training, got a BatchNormalization in "
            "training mode that shares them or is in a subgraph; export the model in eval mode"
        )
    if not norms and not _nodes(source.model, "Dropout"):
        return source
    model = copy.deepcopy(source.model)
    for node in filter(_is_training_norm, model.graph.node):
        del node.output[1:]
        node.attribute.remove(next(x for x in node.attribute if x.name == "training_mode"))
    is_old = any(x.domain in ("", "ai.onnx") and x.version < 7 for x in model.opset_import)
    for node in _nodes(model, "Dropout"):
        del node.input[2:]  # Its `training_mode`.
        if is_old:
            del node.attribute[:]
            node.attribute.append(helper.make_attribute("is_test", 1))
    return Source(model, source.path)


def _is_training_norm(node: NodeProto) -> bool:
    trains = any(x.name == "training_mode" and (x.i or x.ref_attr_name) for x in node.attribute)
    return node.op_type == "BatchNormalization" and trains


def _nodes(model: ModelProto, kind: str) -> list[NodeProto]:
    nodes = (node for body in bodies(model.graph, *model.functions) for node in body.node)
    return [node for node in nodes if node.op_type == kind and node.domain in ("", "ai.onnx")]
