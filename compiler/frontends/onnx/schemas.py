"""What ONNX itself knows of an operator: which nodes are valid, and its definition in others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import onnx
from onnx import NodeProto, TypeProto, helper

from pullback.ir import Array, DType, Tensor
from pullback.ir.errors import ArgumentError, ShapeError, UnsupportedError

OpSchema: TypeAlias = Any
"""onnx's own class, whose stubs lack all that concerns functions."""


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {plain_domain(entry.domain): entry.version for entry in owner.opset_import}


def plain_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def schema_of(node: NodeProto, opset: int) -> OpSchema | None:
    key = node.op_type, opset, plain_domain(node.domain)
    return onnx.defs.get_schema(*key) if onnx.defs.has(*key) else None


def check_node(
    schema: OpSchema, node: NodeProto, inputs: Sequence[Tensor | None], opsets: Mapping[str, int]
) -> dict[str, DType]:
    """Raise unless the node has the inputs, attributes and element types that its schema asks.

    Returns the element types of those outputs for which ONNX can tell.
    """
    # ONNX cannot check these apart from their surroundings: outer names, or a folder.
    if any(a.HasField("g") or a.t.external_data for a in node.attribute):
        return {}
    types = {name: tensor_type(x) for name, x in zip(node.input, inputs, strict=True) if name}
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, opset_imports=imports)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        got = ", ".join(str(x.type) for x in inputs if x is not None)
        kind = ArgumentError if isinstance(error, onnx.checker.ValidationError) else ShapeError
        raise kind(f"ONNX refuses it on ({got}): {error}") from None
    codes = {name: type.tensor_type.elem_type for name, type in found.items()}
    return {name: helper.tensor_dtype_to_np_dtype(code) for name, code in codes.items() if code}


def body_versions(schema: OpSchema) -> list[int]:
    """The opsets in which ONNX writes the operator as a function of others. There may be none."""
    return list(schema.function_opset_versions or schema.context_dependent_function_opset_versions)


def body_of(
    schema: OpSchema, node: NodeProto, inputs: Sequence[Tensor | None], opset: int
) -> onnx.FunctionProto:
    # Earlier releases get grouped heads, softcap or causal masks wrong.
    if node.op_type == "Attention" and tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 23):
        raise UnsupportedError(
            f"under onnx {onnx.__version__}, which defines it wrongly; install onnx>=1.23"
        )
    versions = body_versions(schema)
    best = max((version for version in versions if version <= opset), default=min(versions))
    if schema.has_function:
        data = schema.get_function_with_opset_version(best)
    else:
        data = schema.get_context_dependent_function_with_opset_version(
            best, node.SerializeToString(), [tensor_type(x).SerializeToString() for x in inputs]
        )
    if not data:
        raise UnsupportedError("in a form for which ONNX gives no definition")
    body: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    return body


def tensor_type(x: Tensor | Array | None) -> TypeProto:
    if x is None:
        return TypeProto()
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)
