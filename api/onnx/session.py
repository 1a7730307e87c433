"""Running an ONNX model: once compiled for all sizes if it can be, and else for each call's own."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from pullback.compiler.driver import compile_graph
from pullback.compiler.frontends.onnx.importer import ImportedModel, import_model
from pullback.compiler.frontends.onnx.reading import Source
from pullback.compiler.frontends.onnx.translate import NeedsExampleError
from pullback.compiler.program import Program
from pullback.ir import Array, Graph
from pullback.ir.errors import ArgumentError, ShapeError, UnsupportedError
from pullback.ir.lazy import cached_property
from pullback.onnx.export import fits

MOST_VARIANTS = 16


class Session:
    def __init__(self, source: Source, target: str) -> None:
        self._source, self._target = source, target
        graph = source.model.graph
        stored = {x.name for x in graph.initializer}
        self._accepted = [x.name for x in graph.input]
        self.input_names = [name for name in self._accepted if name not in stored]
        self.output_names = [y.name for y in graph.output]
        self._general: _Variant | None = None
        self._special: list[_Variant] = []
        """Each for one shape of the inputs, and for those values that other shapes depend on."""
        with contextlib.suppress(NeedsExampleError):
            self._general = _Variant(import_model(source), target)

    def run(self, inputs: Sequence[ArrayLike] | Mapping[str, ArrayLike]) -> list[Array]:
        results = self._run(self._named(inputs))
        return [results[name] for name in self.output_names]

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
            if len(inputs) != len(self.input_names):
                raise ArgumentError(f"expected the inputs {self.input_names}, got {len(inputs)}")
            inputs = dict(zip(self.input_names, inputs, strict=True))
        if not set(self.input_names) <= set(inputs) <= set(self._accepted):
            raise ArgumentError(f"expected the inputs {self.input_names}, got {list(inputs)}")
        return {name: np.asarray(value) for name, value in inputs.items()}


class _Variant:
    def __init__(self, model: ImportedModel, target: str) -> None:
        if model.random_nodes:
            raise UnsupportedError(
                f"cannot run {', '.join(model.random_nodes)}: it draws random numbers, and "
                "ONNX's Backend API passes no key for them"
            )
        self._model, self._target = model, target
        self._inputs = {**model.inputs, **model.initializers}

    @cached_property
    def _program(self) -> Program:
        sides = self._inputs.values(), self._model.outputs.values()
        return compile_graph(Graph(*(tuple(x.node for x in side) for side in sides)), self._target)

    def suits(self, feed: Mapping[str, Array]) -> bool:
        values = {**self._model.values, **feed}
        return all(
            np.array_equal(values[name], value) for name, value in self._model.fixed.items()
        ) and all(fits(feed[name], x.type) for name, x in self._model.inputs.items())

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        values = {**self._model.values, **feed}
        results = self._program(*(values[name] for name in self._inputs))
        return dict(zip(self._model.outputs, results, strict=True))
