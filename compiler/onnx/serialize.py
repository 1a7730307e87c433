"""Write a lowered graph as a ModelProto, and have onnx check it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import count

import numpy as np
import onnx
from onnx import helper, numpy_helper

from pullback.compiler.onnx.standard import IR_VERSION, OPSET, Standard
from pullback.ir import Array, Graph, Node, TensorType
from pullback.ir import primitives as p
from pullback.ir.errors import UnsupportedError, VerificationError


def serialize(
    graph: Graph,
    input_names: Sequence[str],
    output_names: Sequence[str],
    initializers: Mapping[str, Array],
) -> bytes:
    names = _value_names(graph, input_names, output_names)
    constants = {names[x]: x.op.value for x in graph.nodes if isinstance(x.op, p.Const)}
    # An initializer that is also an input is a default. The others are true constants.
    stored = {**initializers, **constants}
    if (size := sum(array.nbytes for array in stored.values())) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise UnsupportedError(
            f"export: expected less than 2 GiB of weights and constants, got {size} bytes"
        )
    computed = [node for node in graph.nodes if not isinstance(node.op, p.Input | p.Const)]
    nodes = [_node(node, names) for node in computed]
    nodes += [
        helper.make_node("Identity", [names[node]], [name])
        for node, name in zip(graph.outputs, output_names, strict=True)
        if names[node] != name
    ]
    body = helper.make_graph(
        nodes,
        "pullback",
        [_value_info(name, x.type) for name, x in zip(input_names, graph.inputs, strict=True)],
        [_value_info(name, y.type) for name, y in zip(output_names, graph.outputs, strict=True)],
        [numpy_helper.from_array(array, name) for name, array in stored.items()],
    )
    model = helper.make_model(
        body,
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="pullback",
    )
    data: bytes = model.SerializeToString()
    try:
        onnx.checker.check_model(data, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise VerificationError(f"export: the ONNX checker refuses the graph: {error}") from error
    return data


def _value_names(
    graph: Graph, input_names: Sequence[str], output_names: Sequence[str]
) -> dict[Node, str]:
    names = dict(zip(graph.inputs, input_names, strict=True))
    for node, name in zip(graph.outputs, output_names, strict=True):
        if isinstance(node.op, Standard):
            names.setdefault(node, name)
    fresh = _fresh_names(taken={*input_names, *output_names})
    return names | {node: next(fresh) for node in graph.nodes if node not in names}


def _fresh_names(taken: Collection[str]) -> Iterator[str]:
    return (name for number in count() if (name := f"v{number}") not in taken)


def _node(node: Node, names: Mapping[Node, str]) -> onnx.NodeProto:
    if not isinstance(op := node.op, Standard):
        raise UnsupportedError(f"export: the primitive {op.name} ({node.type}) has no ONNX form")
    inputs = [names[source] for source in node.inputs]
    # Runtimes want node names to be unique, and two checks may have one message.
    title = f"{op.title} ({names[node]})" if op.title else None
    proto = helper.make_node(op.op_type, inputs, [names[node]], title)
    for key, value in op.attributes:
        plain = helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value
        proto.attribute.append(helper.make_attribute(key, plain))
    return proto


def _value_info(name: str, type: TensorType) -> onnx.ValueInfoProto:
    shape = [size if isinstance(size, int) else str(size) for size in type.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(type.dtype), shape)
