"""Running traced functions on arrays, and checking their derivatives by finite differences."""

import itertools

import numpy as np

from pullback import ir
from pullback.compiler.driver import compile_graph
from pullback.compiler.transforms.autodiff import gradients, tangents


def types_of(arrays):
    return [ir.TensorType(x.shape, x.dtype) for x in arrays]


def program_for(function, types, target="reference"):
    graph = ir.trace(function, {f"x{i}": type for i, type in enumerate(types)})
    return compile_graph(graph, target)


def run(function, *arrays, target="reference"):
    """The function's results, as a flat list."""
    return program_for(function, types_of(arrays), target)(*arrays)


def check_derivatives(function, arrays, types=None, order=2, step=1e-6, others=()):
    """Compare both modes with central differences along random directions, up to `order`.

    The backward pass is itself a function of the inputs and the cotangents, so the next order
    is the same check of that function. `others` holds more arrays for the same programs.
    """
    rng = np.random.default_rng(order)
    types = types or types_of(arrays)
    count = len(types)
    program = program_for(function, types)
    output_types = [y.type for y in program.graph.outputs]

    def flat(inputs):
        return [ir.as_tensor(y) for y in ir.trees.flatten(function(*inputs))[0]]

    def backward(*tensors):
        return gradients(flat(tensors[:count]), tensors[count:], tensors[:count])

    def forward(*tensors):
        return tangents(flat(tensors[:count]), tensors[:count], tensors[count:])

    pull = program_for(backward, types + output_types)
    push = program_for(forward, types + types)
    following = {}
    for (number, point), _ in itertools.product(enumerate([arrays, *others]), range(3)):
        directions = [_noise(rng, x) for x in point]
        ahead, behind = (program(*_moved(point, directions, d)) for d in (step, -step))
        slopes = [_slope(a, b, step) for a, b in zip(ahead, behind, strict=True)]
        for found, slope in zip(push(*point, *directions), slopes, strict=True):
            np.testing.assert_allclose(found, slope, rtol=1e-6, atol=1e-6)
        cotangents = [_noise(rng, y) for y in ahead]
        grads = pull(*point, *cotangents)
        assert types_of(grads) == types_of(point)
        np.testing.assert_allclose(
            _inner(grads, directions), _inner(cotangents, slopes), rtol=1e-6, atol=1e-6
        )
        following[number] = [*point, *cotangents]
    if order > 1:
        first, *rest = following.values()
        check_derivatives(backward, first, types + output_types, order - 1, step, rest)


def _is_float(x):
    return x.dtype.kind == "f"


def _noise(rng, like):
    return np.asarray(rng.standard_normal(like.shape) * _is_float(like)).astype(like.dtype)


def _moved(arrays, directions, distance):
    pairs = zip(arrays, directions, strict=True)
    return [np.asarray(x + distance * d) if _is_float(x) else x for x, d in pairs]


def _slope(ahead, behind, step):
    if not _is_float(ahead):
        return np.zeros(ahead.shape)
    return (ahead.astype(float) - behind) / (2 * step)


def _inner(left, right):
    return sum(np.sum(a.astype(float) * b) for a, b in zip(left, right, strict=True))
