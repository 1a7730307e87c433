"""Write a lowered graph as an ONNX file, and have onnx check it."""

from __future__ import annotations

import mmap
import os
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper, numpy_helper

from pullback.compiler.export.loops import Looped
from pullback.compiler.export.named_sizes import size_text
from pullback.compiler.export.standard import Standard
from pullback.ir import Array, Graph, Node, TensorType
from pullback.ir import primitives as p
from pullback.ir.errors import UnsupportedError, VerificationError
from pullback.ir.types import BOOL

MOST_INLINE_BYTES = 2**31 - 2**26
"""Of tensors. A protobuf holds 2 GiB, and the nodes need room too."""
_LEAST_EXTERNAL_BYTES = 1024
"""Smaller tensors always stay inline, where shape inference can read them."""


def serialize(
    graph: Graph,
    path: Path,
    input_names: Sequence[str],
    output_names: Sequence[str],
    initializers: Mapping[str, Array],
    axis_names: Mapping[str, str],
    opset: int,
) -> None:
    """Tensors that would not fit in the file go to `<its name>.data`."""
    names = _value_names(graph, input_names, output_names)
    nodes, constants = _contents(graph, names, output_names, opset)
    inputs, outputs = (
        [_value_info(name, x.type, axis_names) for name, x in zip(labels, side, strict=True)]
        for labels, side in ((input_names, graph.inputs), (output_names, graph.outputs))
    )
    # An initializer that is also an input is a default. The others are true constants.
    stored = _tensors({**initializers, **constants}, path)
    model = helper.make_model_gen_version(
        helper.make_graph(nodes, "pullback", inputs, outputs, stored),
        opset_imports=[helper.make_opsetid("", opset)],
        producer_name="pullback",
    )
    path.write_bytes(model.SerializeToString())
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise VerificationError(f"export: the ONNX checker refuses the graph: {error}") from error


def data_file(path: str | os.PathLike[str]) -> Path:
    """Where a model that is written to `path` would keep its external data."""
    return Path(f"{os.path.realpath(path)}.data")


def fit_inline(arrays: Mapping[str, Array]) -> bool:
    return sum(array.nbytes for array in arrays.values()) <= MOST_INLINE_BYTES


def _tensors(arrays: Mapping[str, Array], path: Path) -> list[onnx.TensorProto]:
    if fit_inline(arrays):
        return [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    with data_file(path).open("wb") as file:
        return [
            numpy_helper.from_array(array, name)
            if array.nbytes < _LEAST_EXTERNAL_BYTES
            else _external(array, name, file)
            for name, array in arrays.items()
        ]


def _external(array: Array, name: str, file: BinaryIO) -> onnx.TensorProto:
    # On a page boundary, a runtime can map the data instead of reading it.
    file.write(bytes(-file.tell() % mmap.ALLOCATIONGRANULARITY))
    place = {"location": Path(file.name).name, "offset": file.tell(), "length": array.nbytes}
    file.write(np.ascontiguousarray(array).data)
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_location=onnx.TensorProto.EXTERNAL)
    tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def _value_names(
    graph: Graph, input_names: Sequence[str], output_names: Sequence[str]
) -> dict[Node, str]:
    names = dict(zip(graph.inputs, input_names, strict=True))
    for node, name in zip(graph.outputs, output_names, strict=True):
        if isinstance(node.op, Standard | Looped):
            names.setdefault(node, name)
    taken = {*input_names, *output_names}
    fresh = (name for number in count() if (name := f"v{number}") not in taken)
    return names | {node: next(fresh) for node in graph.nodes if node not in names}


def _contents(
    graph: Graph, names: Mapping[Node, str], output_names: Sequence[str], opset: int
) -> tuple[list[onnx.NodeProto], dict[str, Array]]:
    """Its operators and its constants."""
    nodes, constants, given = [], {}, set(graph.inputs)
    runs: dict[tuple[Graph, tuple[Node, ...]], onnx.NodeProto] = {}
    for node in (x for x in graph.nodes if x not in given):
        if isinstance(op := node.op, p.Const):
            constants[names[node]] = op.value
        elif isinstance(op, Looped):
            if (run := (op.body, node.inputs)) not in runs:
                runs[run] = _loop(op, [names[x] for x in node.inputs], names[node], opset)
                nodes.append(runs[run])
            runs[run].output[op.output] = names[node]
        else:
            nodes.append(_node(node, names, opset))
    nodes += [
        helper.make_node("Identity", [names[node]], [name])
        for node, name in zip(graph.outputs, output_names, strict=True)
        if names[node] != name
    ]
    return nodes, constants


def _loop(op: Looped, inputs: Sequence[str], title: str, opset: int) -> onnx.NodeProto:
    """The names within begin with `title`, so that they hide none from outside."""
    body, own = op.body, op.carries + 1
    names = {x: f"{title}/v{i}" for x, i in body.numbers.items()}
    names |= zip(body.inputs[own:], inputs[own:], strict=True)
    results = [f"{title}/y{i}" for i in range(len(body.outputs))]
    nodes, constants = _contents(body, names, results, opset)
    was_true, is_true = (
        _value_info(f"{title}/{name}", TensorType((), BOOL)) for name in ("went_on", "goes_on")
    )
    number, *carries = (_value_info(names[x], x.type) for x in body.inputs[:own])
    graph = helper.make_graph(
        [*nodes, helper.make_node("Identity", [was_true.name], [is_true.name])],
        title,
        [number, was_true, *carries],
        [is_true, *map(_value_info, results, (y.type for y in body.outputs))],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    unused = [f"{title}.unused{i}" for i in range(len(results))]
    return helper.make_node("Loop", [inputs[0], "", *inputs[1:own]], unused, body=graph)


def _node(node: Node, names: Mapping[Node, str], opset: int) -> onnx.NodeProto:
    if not isinstance(op := node.op, Standard):
        raise UnsupportedError(f"export: the primitive {op.name} ({node.type}) has no ONNX form")
    if not _exists(op, opset):
        needed = next(later for later in count(opset) if _exists(op, later))
        raise UnsupportedError(
            f"export: expected an opset of at least {needed}, for {op.op_type}, got {opset}"
        )
    inputs = [names[source] for source in node.inputs]
    # Runtimes want node names to be unique, and two checks may have one message.
    title = f"{op.title} ({names[node]})" if op.title else None
    unused = [f"{names[node]}.unused{i}" for i in range(op.output)]
    attributes: dict[str, Any] = dict(op.attributes)
    if op.op_type == "Cast":
        attributes["to"] = helper.np_dtype_to_tensor_dtype(node.dtype)
    return helper.make_node(op.op_type, inputs, [*unused, names[node]], title, **attributes)


def _exists(op: Standard, opset: int) -> bool:
    if not onnx.defs.has(op.op_type, opset):
        return False
    known = onnx.defs.get_schema(op.op_type, opset).attributes
    # Scatters could add two opsets before they could take a maximum.
    is_early = ("reduction", "max") in op.attributes and opset < 18
    return not is_early and all(key in known for key, _ in op.attributes)


def _value_info(
    name: str, type: TensorType, axis_names: Mapping[str, str] | None = None
) -> onnx.ValueInfoProto:
    """Without `axis_names`, dynamic axes get no name."""
    shape = [
        n if isinstance(n, int) else None if axis_names is None else size_text(n, axis_names)
        for n in type.shape
    ]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(type.dtype), shape)
