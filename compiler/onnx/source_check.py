"""Check a gradient graph against the ONNX model that it came from, which has no gradients to give.

So there are two links. The imported model must match the original in onnxruntime, and its
gradients must match its own finite differences, taken in float64.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pullback.compiler.driver import compile_graph
from pullback.compiler.onnx.importer import ImportedModel
from pullback.compiler.onnx.reading import Source
from pullback.compiler.onnx.self_check import (
    ReferenceOracle,
    check_model,
    in_float64,
    open_session,
    precision_of,
    widen,
)
from pullback.compiler.program import concrete_shape
from pullback.ir import Array, Graph, Tensor, sizes
from pullback.ir.errors import ArgumentError, PullbackError, VerificationError

STEP = 1e-7
"""Relative to a tensor's typical element."""
TOLERANCE = 1e-4
"""Relative to the slope that a random direction has on average."""

# An image's side must survive several strides, and some models accept only one batch size.
_SIZES = ((2, 3, 5), (2, 32, 64), (2, 2, 2), (1, 1, 1), (1, 224, 224))


def find_example(model: ImportedModel, given: Mapping[str, Array]) -> dict[str, Array]:
    """`given`, and random values for the other inputs, on which the model gives finite results."""
    for name in given.keys() - model.inputs:
        raise ArgumentError(f"expected an example of {', '.join(model.inputs)}, got '{name}'")
    given = {name: np.asarray(x) for name, x in given.items()}
    inputs = {**model.inputs, **model.initializers}
    sides = inputs.values(), model.outputs.values()
    program = compile_graph(Graph(*(tuple(x.node for x in side) for side in sides)), "reference")
    runs, faults = [], []
    for example in _candidates(model, given):
        try:
            results = program(*({**model.values, **example}[name] for name in inputs))
        except PullbackError as error:
            faults.append(error)
            continue
        if all(y.size and np.isfinite(y).all() for y in results):
            return example
        runs.append(example)
    if runs:
        return runs[0]
    raise ArgumentError(
        f"cannot make up inputs for the self-check ({faults[0]}); give some, or skip the check"
    )


def _candidates(model: ImportedModel, given: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
    missing = {name: x for name, x in model.inputs.items() if name not in given}
    for first, *later in _SIZES if missing else _SIZES[:1]:
        bound = {name: later[i % 2] if i else first for i, name in enumerate(model.axis_names)}
        bound |= _bound(model, given)
        for is_tame in (False, True):
            random = np.random.default_rng(0)
            yield {**given, **{n: _random(x, bound, random, is_tame) for n, x in missing.items()}}


def invent(x: Tensor, model: ImportedModel, example: Mapping[str, Array]) -> Array:
    """A random value of a further input, with the example's sizes."""
    random = np.random.default_rng(x.ndim + 1)
    return _random(x, _bound(model, example), random, is_tame=not x.type.is_float)


def _bound(model: ImportedModel, example: Mapping[str, Array]) -> dict[str, int]:
    return {
        atom.text: length
        for name in model.inputs.keys() & example
        for size, length in zip(model.inputs[name].shape, example[name].shape, strict=False)
        if isinstance(atom := sizes.as_atom(size), sizes.Name)
    }


def _random(x: Tensor, bound: dict[str, int], random: np.random.Generator, is_tame: bool) -> Array:
    """Tame values suit logarithms, and tables of one row."""
    shape = concrete_shape(x.type, bound)
    if x.type.is_float:
        floats = random.uniform(0.1, 0.9, shape) if is_tame else random.standard_normal(shape)
        return np.asarray(floats, x.dtype)
    bits = np.asarray(random.integers(1 if is_tame else 2, size=shape), x.dtype)
    if shape and not is_tame:
        # This may be a mask, of either sense, and must not hide a whole row.
        bits[..., -1:], bits[..., :1] = 0, 1
    return bits


def check_import(
    source: Source, model: ImportedModel, graph: Graph, inputs: Mapping[str, Array]
) -> bool:
    """False if there is nothing to compare with: onnxruntime lacks a kernel, or draws by itself."""
    original = source.path or source.model.SerializeToString()
    try:
        open_session(original)
    except VerificationError:
        return False
    if not model.random_nodes:
        check_model(
            original,
            inputs,
            list(model.inputs),
            ReferenceOracle(graph, "the imported model"),
            precision_of(graph),
        )
    return not model.random_nodes


def check_derivative(graph: Graph, inputs: Mapping[str, Array], variables: Sequence[str]) -> bool:
    """`graph` gives a scalar and its gradient by each of `variables`. False if it is not finite."""
    wide = in_float64(graph)
    value, derivative = (
        compile_graph(Graph(wide.inputs, outputs), "reference")
        for outputs in (wide.outputs[:1], wide.outputs[1:])
    )
    start = dict(zip(inputs, widen(list(inputs.values())), strict=True))
    scales = {name: _typical(start[name]) for name in variables}

    def moved(ways: Mapping[str, Array], steps: int) -> list[Array]:
        return [
            np.asarray(x + steps * STEP * ways[n]) if n in ways else x for n, x in start.items()
        ]

    # A step may cross a jump, such as a rounding or a change of rank. Three will not.
    for random in map(np.random.default_rng, range(3)):
        ways = {n: scale * random.standard_normal(start[n].shape) for n, scale in scales.items()}
        # Start a little way off: weights that are all zero may sit exactly on a kink.
        (behind,), (ahead,) = value(*moved(ways, 99)), value(*moved(ways, 101))
        if not (np.isfinite(behind) and np.isfinite(ahead)):
            return False
        pairs = zip(derivative(*moved(ways, 100)), ways.values(), strict=True)
        terms = [np.ravel(grad * way) for grad, way in pairs]
        slope, usual = sum(map(np.sum, terms)), np.sqrt(sum(term @ term for term in terms))
        measured = (ahead - behind) / (2 * STEP)
        rounding = 100 * np.finfo(float).eps * abs(ahead) / STEP
        if abs(measured - slope) <= TOLERANCE * usual + rounding:
            return True
    raise VerificationError(
        f"nothing was written, because the gradients give a slope of {slope:.6g} where finite "
        f"differences give {measured:.6g}"
    )


def _typical(x: Array) -> float:
    finite = x[np.isfinite(x)]
    return float(np.abs(finite).mean()) if finite.any() else 1
