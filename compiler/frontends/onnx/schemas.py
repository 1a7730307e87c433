"""What ONNX itself knows of an operator: which nodes are valid, and its definition in others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import onnx
from onnx import NodeProto, TypeProto, helper

from pullback.compiler.frontends.onnx.reading import plain_domain
from pullback.ir import Tensor
from pullback.ir.errors import ArgumentError, ShapeError, UnsupportedError

OpSchema: TypeAlias = Any
"""onnx's own class, whose stubs lack all that concerns functions."""

_FIRST_RIGHT_BODIES = {"Attention": (1, 23)}
"""Earlier releases of onnx get grouped heads, softcap or causal masks wrong."""


def schema_of(node: NodeProto, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(node.op_type, opset, plain_domain(node.domain))
    except onnx.defs.SchemaError:
        return None


def has_body(schema: OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def check_node(
    schema: OpSchema, node: NodeProto, inputs: Sequence[Tensor | None], opsets: Mapping[str, int]
) -> None:
    """Raise unless the node has the inputs, attributes and element types that its schema asks."""
    # ONNX cannot check these apart from their surroundings: outer names, or a folder.
    if any(a.HasField("g") or a.t.external_data for a in node.attribute):
        return
    types = {name: _type(x) for name, x in zip(node.input, inputs, strict=True) if x is not None}
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    try:
        onnx.shape_inference.infer_node_outputs(schema, node, types, opset_imports=imports)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        got = ", ".join(str(x.type) for x in inputs if x is not None)
        kind = ArgumentError if isinstance(error, onnx.checker.ValidationError) else ShapeError
        raise kind(f"ONNX refuses it on ({got}): {error}") from None


def body_of(
    schema: OpSchema, node: NodeProto, inputs: Sequence[Tensor | None], opset: int
) -> onnx.FunctionProto:
    least = _FIRST_RIGHT_BODIES.get(node.op_type, (0, 0))
    if tuple(map(int, onnx.__version__.split(".")[:2])) < least:
        raise UnsupportedError(
            f"under onnx {onnx.__version__}, which defines it wrongly; "
            f"install onnx>={least[0]}.{least[1]}"
        )
    if schema.has_function:
        data = schema.get_function_with_opset_version(_best(schema.function_opset_versions, opset))
    else:
        data = schema.get_context_dependent_function_with_opset_version(
            _best(schema.context_dependent_function_opset_versions, opset),
            node.SerializeToString(),
            [(TypeProto() if x is None else _type(x)).SerializeToString() for x in inputs],
        )
    if not data:
        raise UnsupportedError("in a form for which ONNX gives no definition")
    body: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    return body


def _best(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type(x: Tensor) -> TypeProto:
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)
