"""Check a gradient graph against the ONNX model that it came from, which has no gradients to give.

So there are two links. The imported model must match the original in onnxruntime, and its
gradients must match its own finite differences, taken in float64.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from pullback.compiler.driver import compile_graph
from pullback.compiler.frontends.onnx.reading import Source
from pullback.compiler.training.model import Model
from pullback.ir import Array, Graph
from pullback.ir.errors import VerificationError
from pullback.onnx.self_check import (
    ReferenceOracle,
    check_results,
    in_float64,
    load,
    precision_of,
    widen,
)

STEPS = (1e-7, 1e-8, 1e-9)
"""Relative to a tensor's typical element. One may cross a kink or a jump, but hardly all."""
OFFSET = 1e-3
"""How far from the given point the slope is taken. Weights of zero may sit exactly on a kink."""
TOLERANCE = 1e-4
"""Relative to the slope that a random direction has on average."""


def check_import(source: Source, model: Model, graph: Graph, inputs: Mapping[str, Array]) -> bool:
    """False if there is nothing to compare with: onnxruntime lacks a kernel, or draws by itself."""
    if model.key is not None:
        return False
    try:
        original = load(source.path or source.model.SerializeToString())
    except VerificationError:
        return False
    run = partial(original, {name: inputs[name] for name in model.inputs})
    check_results(run, inputs, ReferenceOracle(graph, "the imported model"), precision_of(graph))
    return True


def check_derivative(graph: Graph, inputs: Mapping[str, Array], variables: Sequence[str]) -> bool:
    """`graph` gives a scalar and its gradient by each of `variables`. False if it is not finite."""
    wide = in_float64(graph)
    value, derivative = (
        compile_graph(Graph(wide.inputs, outputs), "reference")
        for outputs in (wide.outputs[:1], wide.outputs[1:])
    )
    start = dict(zip(inputs, widen(list(inputs.values())), strict=True))
    scales = {name: _typical(start[name]) for name in variables}

    def moved(ways: Mapping[str, Array], distance: float) -> list[Array]:
        return [np.asarray(x + distance * ways[n]) if n in ways else x for n, x in start.items()]

    random = np.random.default_rng(0)
    for step in STEPS:
        ways = {n: scale * random.standard_normal(start[n].shape) for n, scale in scales.items()}
        (behind,), (ahead,) = (value(*moved(ways, OFFSET + side)) for side in (-step, step))
        if not (np.isfinite(behind) and np.isfinite(ahead)):
            return False
        pairs = zip(derivative(*moved(ways, OFFSET)), ways.values(), strict=True)
        terms = [np.ravel(grad * way) for grad, way in pairs]
        slope, usual = sum(map(np.sum, terms)), np.sqrt(sum(term @ term for term in terms))
        measured = (ahead - behind) / (2 * step)
        rounding = 100 * np.finfo(float).eps * abs(ahead) / step
        if abs(measured - slope) <= TOLERANCE * usual + rounding:
            return True
    raise VerificationError(
        f"nothing was written, because the gradients give a slope of {slope:.6g} where finite "
        f"differences give {measured:.6g}"
    )


def _typical(x: Array) -> float:
    finite = x[np.isfinite(x)]
    return float(np.abs(finite).mean()) if finite.any() else 1
