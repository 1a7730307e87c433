"""A model that was exported for training, as it would be in eval mode."""

from __future__ import annotations

import copy

from onnx import ModelProto, NodeProto, helper

from pullback.compiler.frontends.onnx.reading import Source
from pullback.compiler.frontends.onnx.scoping import bodies
from pullback.ir.errors import UnsupportedError


def in_eval_mode(source: Source) -> Source:
    """Without dropout. The same object, if it has none."""
    for node in _nodes(source.model, "BatchNormalization"):
        if any(x.name == "training_mode" and (x.i or x.ref_attr_name) for x in node.attribute):
            raise UnsupportedError(
                "expected running statistics that follow the training, got a BatchNormalization "
                "in training mode, whose new ones ONNX only returns; export the model in eval mode"
            )
    if not _nodes(source.model, "Dropout"):
        return source
    model = copy.deepcopy(source.model)
    is_old = any(x.domain in ("", "ai.onnx") and x.version < 7 for x in model.opset_import)
    for node in _nodes(model, "Dropout"):
        del node.input[2:]  # Its `training_mode`.
        if is_old:
            del node.attribute[:]
            node.attribute.append(helper.make_attribute("is_test", 1))
    return Source(model, source.path)


def _nodes(model: ModelProto, kind: str) -> list[NodeProto]:
    nodes = (node for body in bodies(model.graph, *model.functions) for node in body.node)
    return [node for node in nodes if node.op_type == kind and node.domain in ("", "ai.onnx")]
