"""The files in which an ONNX model keeps tensors, whether or not anything uses those."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import onnx

from pullback.compiler.frontends.onnx.reading import Source


def external_files(source: Source) -> set[Path]:
    if source.path is None:
        return set()
    locations = {
        entry.value
        for tensor in _tensors(source.model)
        for entry in tensor.external_data
        if entry.key == "location"
    }
    # A damaged name is left for the importer to refuse.
    return {source.path.parent / x for x in locations if isinstance(x, str) and "\0" not in x}


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    sparse: list[onnx.SparseTensorProto] = []
    while pending:
        if isinstance(body := pending.pop(), onnx.GraphProto):
            yield from body.initializer
            sparse += body.sparse_initializer
        for attribute in (attribute for node in body.node for attribute in node.attribute):
            yield from (attribute.t, *attribute.tensors)
            sparse += (attribute.sparse_tensor, *attribute.sparse_tensors)
            pending += (attribute.g, *attribute.graphs)
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)
