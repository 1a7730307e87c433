"""An ONNX file, to be compiled ahead of time."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from pullback.compiler.frontends.onnx.importer import import_model
from pullback.compiler.frontends.onnx.reading import Source
from pullback.compiler.training.model_file import FileModel
from pullback.ir import Tensor, as_tensor
from pullback.ir.graph import replace


def onnx_model(source: Source, sizes: Mapping[str, int]) -> FileModel:
    model = import_model(source, sizes=sizes)
    inputs = dict(model.inputs)
    key = inputs.pop("random_key") if model.random_nodes else None
    # An initializer that a shape depends on can no longer be replaced.
    fixed = {model.initializers[name].node: as_tensor(x).node for name, x in model.fixed.items()}
    outputs = map(Tensor, replace([y.node for y in model.outputs.values()], fixed))
    return FileModel(
        inputs,
        {name: x for name, x in model.initializers.items() if name not in model.fixed},
        model.values,
        model.weights,
        dict(zip(model.outputs, outputs, strict=True)),
        key,
        sizes,
        partial(onnx_model, source),
        model.axis_names,
    )
