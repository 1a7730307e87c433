"""What can be wrong with a model that protobuf has parsed, before any operator is looked at.

onnx's own checker would refuse much that runtimes accept, such as nodes out of order.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from pullback.ir import limits
from pullback.ir.errors import ArgumentError, UnsupportedError


def require_sound(model: ModelProto) -> None:
    # A file that is cut between two fields still parses. The opsets come after the graph.
    if not model.graph.output or not model.opset_import:
        lacking = "an opset" if model.graph.output else "outputs"
        raise ArgumentError(f"expected a whole ONNX model, got one without {lacking}")
    for name in _names(model):
        # protobuf hands over the bytes of a string that it cannot decode.
        if not isinstance(name, str):
            raise ArgumentError(f"expected names in UTF-8, got {name[:40]!r}")
    for tensor in model.graph.initializer:
        limits.RANK.require(len(tensor.dims), f"the initializer {tensor.name!r}")
    _require_known_opsets(model)
    _require_one_source_each(model.graph)


def _require_known_opsets(model: ModelProto) -> None:
    newest = onnx.defs.onnx_opset_version()
    for entry in [*model.opset_import, *(x for f in model.functions for x in f.opset_import)]:
        if not 0 <= entry.version < 2**31:
            raise ArgumentError(f"expected an opset's number, got {entry.version}")
        if entry.domain in ("", "ai.onnx") and entry.version > newest:
            raise UnsupportedError(
                f"expected an opset of at most {newest}, the newest that onnx {onnx.__version__} "
                f"knows, got {entry.version}"
            )


def _require_one_source_each(graph: GraphProto) -> None:
    """An initializer may be an input's default, and some exporters write one twice."""
    stored: dict[str, TensorProto] = {}
    for tensor in graph.initializer:
        if tensor.name in stored and stored[tensor.name] != tensor:
            raise ArgumentError(f"expected one initializer {tensor.name!r}, got two that differ")
        stored[tensor.name] = tensor
    fed = Counter(x.name for x in graph.input if x.name not in stored)
    for name, count in fed.items():
        if count > 1:
            raise ArgumentError(f"expected one input {name!r}, got {count}")
    for node in graph.node:
        for name in node.output:
            if name in fed or name in stored:
                raise ArgumentError(f"expected no node to give {name!r}, which the model is given")


def _names(model: ModelProto) -> Iterator[str | bytes]:
    yield from (entry.domain for entry in model.opset_import)
    yield from _names_in_graph(model.graph)
    for function in model.functions:
        yield from (entry.domain for entry in function.opset_import)
        yield from _names_in_nodes(function.node)


def _names_in_graph(graph: GraphProto) -> Iterator[str | bytes]:
    for x in (*graph.input, *graph.output):
        yield x.name
        yield from (dim.dim_param for dim in x.type.tensor_type.shape.dim)
    for tensor in graph.initializer:
        yield tensor.name
        yield from (entry.value for entry in tensor.external_data)
    yield from _names_in_nodes(graph.node)


def _names_in_nodes(nodes: Iterable[NodeProto]) -> Iterator[str | bytes]:
    for node in nodes:
        yield from (node.domain, node.op_type, *node.input, *node.output)
        for attribute in node.attribute:
            yield attribute.name
            if attribute.HasField("g"):
                yield from _names_in_graph(attribute.g)
