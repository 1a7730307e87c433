"""ONNX's own Backend API, on pullback's kernels.

    outputs = pullback.onnx_backend.prepare(onnx.load("model.onnx")).run([x])

`target` chooses another of pullback's targets than the device's own.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper
from onnx.backend import base

from pullback.backends.runtime.calls import read_sizes
from pullback.compiler.compiled_graph import CompiledGraph
from pullback.compiler.driver import compile_graph
from pullback.compiler.frontends.onnx.importer import OnnxModel, import_model
from pullback.compiler.frontends.onnx.reading import Source, read
from pullback.compiler.frontends.onnx.schemas import tensor_type
from pullback.compiler.frontends.onnx.translate import NeedsExampleError
from pullback.ir import Array
from pullback.ir.errors import ArgumentError, PullbackError, ShapeError, UnsupportedError
from pullback.onnx.export import fits

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

Model = onnx.ModelProto | str | os.PathLike[str]

MOST_VARIANTS = 16


class PreparedModel(base.BackendRep):
    """Compiled once for all sizes if it can be, and else for each call's own."""

    def __init__(self, source: Source, target: str) -> None:
        self._source, self._target = source, target
        graph = source.model.graph
        self._stored = {x.name for x in graph.initializer} & {x.name for x in graph.input}
        self._required = [x.name for x in graph.input if x.name not in self._stored]
        self._outputs = base.namedtupledict("Outputs", [y.name for y in graph.output])
        self._general: _Variant | None = None
        self._special: list[_Variant] = []
        """Each for one shape of the inputs, and for those values that other shapes depend on."""
        with contextlib.suppress(NeedsExampleError):
            self._general = _Variant(import_model(source), target)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` are in the model's order, or by name. So are the results, in one tuple."""
        results = self._run(self._named([inputs] if isinstance(inputs, np.ndarray) else inputs))
        return self._outputs(*(results[y.name] for y in self._source.model.graph.output))

    def _run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        if self._general and self._general.suits(feed):
            # Sizes of one name may differ after all, or one be 1 and broadcast.
            with contextlib.suppress(ShapeError):
                return self._general.run(feed)
        variant = next((known for known in self._special if known.suits(feed)), None)
        if variant is None:
            variant = _Variant(import_model(self._source, example=feed), self._target)
            self._special = [variant, *self._special][:MOST_VARIANTS]
        return variant.run(feed)

    def _named(self, inputs: Sequence[ArrayLike] | Mapping[str, ArrayLike]) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(self._required):
                raise ArgumentError(f"expected the inputs {self._required}, got {len(inputs)}")
            inputs = dict(zip(self._required, inputs, strict=True))
        if set(inputs) - self._stored != set(self._required):
            raise ArgumentError(f"expected the inputs {self._required}, got {list(inputs)}")
        return {name: np.asarray(value) for name, value in inputs.items()}


class _Variant:
    def __init__(self, model: OnnxModel, target: str) -> None:
        if model.key is not None:
            raise UnsupportedError(
                f"cannot run {', '.join(model.random_nodes)}: it draws random numbers, and "
                "ONNX's Backend API passes no key for them"
            )
        self._model, self._target = model, target
        self._inputs, self._defaults = model.leaves, model.values
        self._programs: dict[bool, CompiledGraph] = {}

    def _program(self, feed: Mapping[str, Array]) -> CompiledGraph:
        """Initializers are frozen, unless a call overrides some. Schedules suit the first call."""
        is_overridden = not feed.keys().isdisjoint(self._defaults)
        if is_overridden not in self._programs:
            fed = self._model.inputs
            typical = read_sizes([x.type for x in fed.values()], [feed[x].shape for x in fed])
            frozen = () if is_overridden else range(len(fed), len(self._inputs))
            self._programs[is_overridden] = compile_graph(
                self._model.graph, self._target, typical_sizes=typical, frozen=frozen
            )
        return self._programs[is_overridden]

    def suits(self, feed: Mapping[str, Array]) -> bool:
        values = {**self._defaults, **feed}
        return all(
            np.array_equal(values.get(name, value), value)
            for name, value in self._model.fixed.items()
        ) and all(fits(feed[name], x.type) for name, x in self._model.inputs.items())

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        values = {**self._defaults, **feed}
        results = self._program(feed)(*(values[name] for name in self._inputs))
        return dict(zip(self._model.outputs, results, strict=True))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU"

    @classmethod
    def prepare(
        cls, model: Model, device: str = "CPU", *, target: str = "cpu", **kwargs: Any
    ) -> PreparedModel:
        if not cls.supports_device(device):
            raise UnsupportedError(f"expected the device CPU, got {device!r}")
        return PreparedModel(read(model), target)

    @classmethod
    def is_compatible(cls, model: Model, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except PullbackError:
            return False
        return True

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: object = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        feed = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        fed = [helper.make_value_info(name, tensor_type(x)) for name, x in feed.items()]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = helper.make_graph([node], node.op_type, fed, results)
        opset = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
        return cls.run_model(model, feed, device, **kwargs)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
