"""What can be wrong with a model that protobuf has parsed, before any operator is looked at.

onnx's own checker would refuse much that runtimes accept, such as nodes out of order.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, TensorProto

from pullback.compiler.frontends.onnx.scoping import Body, bodies, subgraphs
from pullback.ir import limits
from pullback.ir.errors import ArgumentError, UnsupportedError

Functions: TypeAlias = Mapping[tuple[str, str, str], FunctionProto]
"""By domain, name and overload."""


def require_sound(model: ModelProto, functions: Functions) -> None:
    count_nodes(model.graph, functions)
    # A file that is cut between two fields still parses. The opsets come after the graph.
    if not model.graph.output or not model.opset_import:
        lacking = "an opset" if model.graph.output else "outputs"
        raise ArgumentError(f"expected a whole ONNX model, got one without {lacking}")
    opsets = [*model.opset_import, *(x for f in model.functions for x in f.opset_import)]
    for name in (*(entry.domain for entry in opsets), *_names(model)):
        # protobuf hands over the bytes of a string that it cannot decode.
        if not isinstance(name, str):
            raise ArgumentError(f"expected names in UTF-8, got {name[:40]!r}")
    newest = onnx.defs.onnx_opset_version()
    for entry in opsets:
        if not 0 <= entry.version < 2**31:
            raise ArgumentError(f"expected an opset's number, got {entry.version}")
        if entry.domain in ("", "ai.onnx") and entry.version > newest:
            raise UnsupportedError(
                f"expected an opset of at most {newest}, the newest that onnx {onnx.__version__} "
                f"knows, got {entry.version}"
            )
    _require_one_source_each(model.graph)


def count_nodes(graph: GraphProto, functions: Functions) -> int:
    """With functions inlined, and each loop's body taken once. Raises beyond a limit."""
    counts: dict[tuple[str, str, str], int] = {}

    def count(body: Body, callers: tuple[object, ...]) -> int:
        limits.NESTING.require(len(callers), "the model's functions and subgraphs")
        total = len(body.node)
        for node in body.node:
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if key in callers:
                    raise ArgumentError(
                        f"expected no cycle, got the function {node.op_type}, which needs itself"
                    )
                if key not in counts:
                    counts[key] = count(functions[key], (*callers, key))
                total += counts[key]
            total += sum(count(inner, (*callers, None)) for inner in subgraphs(node))
            limits.ONNX_NODES.require(total, "the model")
        return total

    return count(graph, ())


def _require_one_source_each(graph: GraphProto) -> None:
    """An initializer may be an input's default, and some exporters write one twice."""
    stored: dict[str, TensorProto] = {}
    for tensor in graph.initializer:
        limits.RANK.require(len(tensor.dims), f"the initializer {tensor.name!r}")
        if tensor.name in stored and stored[tensor.name] != tensor:
            raise ArgumentError(f"expected one initializer {tensor.name!r}, got two that differ")
        stored[tensor.name] = tensor
    fed = Counter(x.name for x in graph.input if x.name not in stored)
    for name, count in fed.items():
        if count > 1:
            raise ArgumentError(f"expected one input {name!r}, got {count}")
    for name in (name for node in graph.node for name in node.output):
        if name in fed or name in stored:
            raise ArgumentError(f"expected no node to give {name!r}, which the model is given")


def _names(model: ModelProto) -> Iterator[str | bytes]:
    for body in bodies(model.graph, *model.functions):
        for node in body.node:
            yield from (node.domain, node.op_type, *node.input, *node.output)
            yield from (attribute.name for attribute in node.attribute)
        if isinstance(body, GraphProto):
            for x in (*body.input, *body.output):
                yield from (x.name, *(dim.dim_param for dim in x.type.tensor_type.shape.dim))
            for tensor in body.initializer:
                yield from (tensor.name, *(entry.value for entry in tensor.external_data))
