"""Comparing results of arbitrary graphs, where rounding may be amplified without bound.

The graph is run again and again with a little noise wherever an implementation may round in its
own way. How far an element then moves is how far it may be from the reference.
"""

import functools

import numpy as np

from pullback import ops
from pullback.backends.reference.primitives import evaluate
from pullback.compiler.passes.checks import lift_checks
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.transforms.data_sizes import resized
from pullback.ir import Graph, Node, Tensor, full, sizes
from pullback.ir import primitives as p
from pullback.ir.loops import rewrite_loops
from pullback.ir.types import finfo, is_float, widened
from pullback.onnx.self_check import in_float64

_SUMS = p.Sum | p.Contract | p.ScatterAdd | p.Unwindow
_ROUNDING = {"add", "subtract", "multiply", "divide"}
_ULPS, _MARGIN, _SAMPLES = 4, 4, 24
# Of many near ties for a maximum, each wins only now and then. Further samples count only jumps.
_MOST_SAMPLES = 200
# The errors of many equal terms do not average out.
_ULPS_OF_A_SUM = 24


def interpret(graph, arrays, n, shake=lambda x, ulps: x, inexact_inputs=()):
    checked = unrolled(graph, n)
    values = dict(zip(graph.inputs, arrays, strict=True))
    with np.errstate(all="ignore"):
        for node in checked.nodes:
            if node not in values:
                inputs, wide = [values[x] for x in node.inputs], node
                if isinstance(node.op, _SUMS | p.Max | p.ScatterMax | p.Elementwise):
                    inputs = [x.astype(widened(x.dtype), copy=False) for x in inputs]
                    wide = Node(node.op, *(Tensor(x).widened().node for x in node.inputs))
                if isinstance(node.op, _SUMS) or node.op in inexact_inputs or _may_be_fused(node):
                    inputs = [shake(x, _ULPS) for x in inputs]
                value = shake(evaluate(wide, inputs, {"n": n}), _ulps(node.op))
                values[node] = value.astype(node.dtype, copy=False)
    return [values[y] for y in checked.outputs]


@functools.lru_cache(8)
def unrolled(graph, n):
    """Without calls, checks or loops. It holds for that n alone."""
    outputs = lift_checks(inline_calls(graph))[0].outputs[: len(graph.outputs)]
    return Graph(graph.inputs, _without_loops(outputs, n))


def _without_loops(roots, n):
    def steps(loop, inputs, used):
        (carries, xs, invariants), rows = loop.split(inputs), []
        body = Graph(loop.inputs, _without_loops(loop.outputs, n))
        for t in range(sizes.evaluate(loop.length, {"n": n}))[:: -1 if loop.reverse else 1]:
            outputs = body.apply([*carries, *(Tensor(x)[t].node for x in xs), *invariants])
            carries = outputs[: loop.carries]
            rows.insert(0 if loop.reverse else len(rows), outputs)
        stacks = [
            ops.concat([full((0, *y.shape), 0, y.dtype), *(Tensor(row[i])[None] for row in rows)])
            for i, y in enumerate(loop.outputs[loop.carries :], loop.carries)
        ]
        return [*carries, *(resized(y, (loop.length, *y.shape[1:])).node for y in stacks)]

    return rewrite_loops(Graph((), tuple(roots)), steps).outputs


def _may_be_fused(node):
    """A multiply-add does not round its product, though the product's other users do."""
    return node.op == p.Elementwise("add") and any(
        isinstance(x.op, p.Contract) or x.op == p.Elementwise("multiply") for x in node.inputs
    )


def _ulps(op):
    if isinstance(op, p.Elementwise):
        return _ULPS * (op.function in _ROUNDING or op.definition.is_costly)
    return _ULPS_OF_A_SUM * isinstance(op, _SUMS)


def shaker(rng):
    def shake(x, ulps):
        if not is_float(x.dtype):
            return x
        limits = finfo(x.dtype)
        if ulps:
            x = x * (1 + ulps * limits.eps * rng.uniform(-1, 1, x.shape)).astype(x.dtype)
            x = np.where(abs(x) < limits.tiny * rng.integers(2), 0, x)
        # Nothing promises the sign of a zero.
        return np.where((x == 0) & (rng.random(x.shape) < 0.5), -x, x)

    return shake


def assert_agrees(found, graph, arrays, n, inexact_inputs=()):
    """`found` holds what some other implementation made of the graph.

    It may compute the primitives in `inexact_inputs` at a neighbouring argument.
    """
    expected = interpret(graph, arrays, n)
    assert [(y.shape, y.dtype) for y in found] == [(y.shape, y.dtype) for y in expected]
    errors = list(map(_distance, found, expected))
    allowed = [np.zeros(y.shape) for y in expected]
    rng = np.random.default_rng(0)
    for sample in range(_MOST_SAMPLES):
        if all((error <= most).all() for error, most in zip(errors, allowed, strict=True)):
            return
        if sample == 1:
            # A product that is fused into a sum does not overflow on its own.
            wide = [x.astype(float) if is_float(x.dtype) else x for x in arrays]
            others = interpret(in_float64(graph), wide, n)
        else:
            others = interpret(graph, arrays, n, shaker(rng), inexact_inputs)
        for most, y, other in zip(allowed, expected, others, strict=True):
            moved = _distance(other, y)
            if sample >= _SAMPLES:
                moved = np.where(moved > most, moved, 0)
            np.maximum(most, _MARGIN * moved if is_float(y.dtype) else _any(moved), out=most)
    for number, (error, most) in enumerate(zip(errors, allowed, strict=True)):
        for at in map(tuple, np.argwhere(error > most)[:1].tolist()):
            raise AssertionError(
                f"result {number} at {list(at)} with n = {n}: expected {expected[number][at]} "
                f"± {most[at]:.3g}, got {found[number][at]}"
            )


def _distance(a, b):
    if not is_float(a.dtype):
        return _any(a != b)
    with np.errstate(all="ignore"):
        gap = abs(a.astype(float) - b)
    is_same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(is_same, 0, np.where(np.isnan(gap), np.inf, gap))


def _any(differs):
    return np.where(differs, np.inf, 0)
