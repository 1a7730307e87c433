"""An ONNX model as a function of the IR, with its names, its weights and its dynamic axes."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx

from pullback.compiler.frontends.onnx.constants import constants_among
from pullback.compiler.frontends.onnx.eval_mode import running_statistics
from pullback.compiler.frontends.onnx.folding import Folder
from pullback.compiler.frontends.onnx.reading import Source, dtype_of
from pullback.compiler.frontends.onnx.torch_notes import lost_names
from pullback.compiler.frontends.onnx.translate import NeedsExampleError, Translator
from pullback.compiler.training.model import Model, Variable
from pullback.ir import Array, Size, Tensor, as_tensor, named, placeholder
from pullback.ir.errors import ArgumentError, UnsupportedError
from pullback.ir.types import is_float


@dataclass(frozen=True, eq=False, kw_only=True)
class OnnxModel(Model):
    """Its weights are the float initializers that are neither scalars, settings nor constants."""

    fixed: Mapping[str, Array]
    """The inputs and initializers that a shape depends on. It holds for these values alone."""
    random_nodes: list[str]
    """The place of each node that draws random numbers."""


def import_model(
    source: Source,
    *,
    example: Mapping[str, Array] | None = None,
    sizes: Mapping[str, int] | None = None,
    variables: Collection[str] = (),
    keeps_statistics: bool = False,
) -> OnnxModel:
    """Raises one error that lists every node which cannot be imported.

    With an `example` of the inputs, the result is for its shapes, and for those of its values that
    a shape depends on. `sizes` fixes only some dynamic axes. `variables` names initializers that
    must stay inputs; by default, integers and scalars become constants. ONNX only returns batch
    norm's new statistics; if it `keeps_statistics`, they are the next values of the old ones.
    """
    graph, example = source.model.graph, example or {}
    values, axes = _initializers(source), _Axes(sizes or {})
    fed = [x for x in graph.input if x.name not in values]
    inputs = {x.name: _input(x, axes, example.get(x.name)) for x in fed}
    axes.require_all_used()
    # Before IR version 4 every initializer had to be listed as an input, which so said nothing.
    kept = {*variables, *(x.name for x in graph.input if source.model.ir_version >= 4)}
    initializers = {
        name: placeholder(name, value.shape, value.dtype)
        for name, value in values.items()
        if name in kept or (is_float(value.dtype) and value.ndim)
    }
    constants = {name: as_tensor(v) for name, v in values.items() if name not in initializers}
    leaves, given = inputs | initializers, {**values, **example}
    folder = Folder({x.node: given[name] for name, x in leaves.items() if name in given})
    translator = Translator(source, folder)
    outputs = [y.name for y in graph.output]
    successors = running_statistics(graph) if keeps_statistics else {}
    wanted = [*outputs, *successors.values()]
    try:
        results = dict(zip(wanted, translator.translate(leaves | constants, wanted), strict=True))
    except NeedsExampleError as error:
        if example or not axes.names:
            raise
        raise NeedsExampleError(f"{error}\nGiving the dynamic axes fixed sizes may help.") from None

    settings = {*translator.settings, *folder.consulted}
    fixed = {name: given[name] for name, x in leaves.items() if x.node in folder.consulted}
    if shaping := [name for name in variables if name in fixed]:
        raise ArgumentError(f"cannot differentiate by '{shaping[0]}', on which a shape depends")
    floats = {
        name: x.node
        for name, x in initializers.items()
        if x.type.is_float and x.ndim and x.node not in settings
    }
    known = constants_among(floats, values, [results[name].node for name in outputs], graph)
    model = OnnxModel(
        inputs,
        {name: results[name] for name in outputs},
        {name: Variable(x, values[name]) for name, x in initializers.items()},
        [name for name in floats if name not in known],
        updates={name: results[new] for name, new in successors.items()},
        state_dict={name: name for name in initializers if name not in fixed},
        old_names=lost_names(graph, floats),
        axis_names=axes.names,
        sizes=sizes or {},
        at=lambda others: import_model(source, sizes=others, variables=variables),
        fixed=fixed,
        random_nodes=list(translator.draws.values()),
    )
    # An initializer that a shape depends on can no longer be overridden.
    frozen = {name: as_tensor(value) for name, value in fixed.items() if name not in example}
    return model.substituting(frozen).drawing_from(translator.random_key)


class _Axes:
    """Named sizes for a model's dynamic axes, whose own names may be any text, or none."""

    def __init__(self, fixed: Mapping[str, int]) -> None:
        self.names: dict[str, str] = {}
        self._sizes: dict[str, Size] = dict(fixed)
        self._seen: dict[str, None] = {}

    def require_all_used(self) -> None:
        if unused := [text for text in self._sizes if text not in self._seen]:
            raise ArgumentError(f"expected a dynamic axis among {[*self._seen]}, got '{unused[0]}'")

    def size(self, dim: onnx.TensorShapeProto.Dimension, fallback: str) -> Size:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        text = dim.dim_param if dim.dim_param not in ("", "?") else fallback
        self._seen[text] = None
        if text not in self._sizes:
            name = re.sub(r"\W|^(?=\d)", "_", text, flags=re.ASCII)
            while name in self.names:
                name += "_"
            self.names[name], self._sizes[text] = text, named(name)
        return self._sizes[text]


def _input(info: onnx.ValueInfoProto, axes: _Axes, value: Array | None) -> Tensor:
    tensor = info.type.tensor_type
    if (kind := info.type.WhichOneof("value")) != "tensor_type":
        raise UnsupportedError(f"input {info.name!r}: expected a tensor_type, got a {kind}")
    try:
        dtype = dtype_of(tensor.elem_type)
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot import the input {info.name!r}, {error}") from None
    if not tensor.HasField("shape"):
        if value is None:
            raise NeedsExampleError(f"input {info.name!r}: expected a known rank, got none")
        return placeholder(info.name, value.shape, dtype)
    shape = [axes.size(dim, f"{info.name}_{axis}") for axis, dim in enumerate(tensor.shape.dim)]
    if value is not None and value.ndim == len(shape):
        pairs = zip(shape, value.shape, strict=True)
        shape = [size if isinstance(size, int) else length for size, length in pairs]
    return placeholder(info.name, shape, dtype)


def _initializers(source: Source) -> dict[str, Array]:
    if source.model.graph.sparse_initializer:
        raise UnsupportedError("expected dense initializers, got a sparse one")
    values = {}
    for tensor in source.model.graph.initializer:
        try:
            values[tensor.name] = source.array(tensor)
        except UnsupportedError as error:
            raise UnsupportedError(
                f"cannot import the initializer {tensor.name!r}, {error}"
            ) from None
    return values
