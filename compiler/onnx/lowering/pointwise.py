"""Scalar functions. ONNX broadcasts by itself, so they read from beneath any broadcast:

    add(x, broadcast(reshape(bias)))   ->   Add(x, bias)

Functions that ONNX lacks, or that onnxruntime computes too coarsely, are first spelled in others.
"""

from __future__ import annotations

import math

import numpy as np

from pullback import ops
from pullback.compiler.onnx.standard import standard, widened
from pullback.ir import DType, Node, Tensor, as_tensor, types
from pullback.ir import primitives as p
from pullback.ir.types import BOOL, FLOAT64

# Any other scalar function has its own name, capitalised.
_OPERATORS = {
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "floor_divide": "Div",  # only ever of what `_floor_divide` has made safe to truncate
    "power": "Pow",
    "maximum": "Max",
    "minimum": "Min",
    "negative": "Neg",
    "less_equal": "LessOrEqual",
    "isnan": "IsNaN",
    "logical_and": "And",
    "logical_or": "Or",
    "logical_not": "Not",
}


def expand_function(node: Node) -> Node:
    if not isinstance(node.op, p.Elementwise):
        return node
    match node.op.function, [Tensor(source) for source in node.inputs]:
        case "not_equal", [a, b]:
            return (~(a == b)).node
        case "floor_divide", [a, b]:
            return _floor_divide(a, b).node
        case "relu", [x] if not x.type.is_float:
            return ops.maximum(x, 0).node
        case "negative", [x] if x.dtype.kind == "u":
            return (0 - x).node
        case "sigmoid", [x]:
            # onnxruntime's Sigmoid is 0 below −18, where a logarithm of it must still be finite.
            return (1 / (1 + ops.exp(-x))).node
        case "log1p", [x]:
            return _log1p(x).node
        case "expm1", [x]:
            return _expm1(x).node
        case "erf", [x] if x.dtype == FLOAT64:
            return _erf(x).node
    return node


def lower_pointwise(node: Node) -> Node:
    if not isinstance(node.op, p.Elementwise | p.Cast):
        return node
    operands = [_unstretched(source) for source in node.inputs]
    if isinstance(node.op, p.Cast):
        (result,) = operands
    else:
        result = _apply(node.op, operands)
    return result.astype(node.dtype).broadcast_to(node.shape).node


def _unstretched(node: Node) -> Tensor:
    """The smallest tensor that ONNX's broadcasting turns into `node`."""
    if isinstance(node.op, p.Broadcast):
        (node,) = node.inputs
    if isinstance(node.op, p.Reshape):
        (source,) = node.inputs
        if node.shape == (1,) * (node.type.rank - source.type.rank) + source.shape:
            return Tensor(source)
    return Tensor(node)


def _apply(op: p.Elementwise, operands: list[Tensor]) -> Tensor:
    shape = types.broadcast_shapes(*(x.shape for x in operands))
    if op.function == "select":
        condition, a, b = operands[0], *map(widened, operands[1:])
        return standard("Where", condition, a, b, shape=shape, dtype=a.dtype)
    # int64 would misorder a large uint64, which has the kernels that it needs anyway.
    if op.definition.accepts != "b" and operands[0].dtype != np.uint64:
        operands = list(map(widened, operands))
    dtype: DType = BOOL if op.definition.is_predicate else operands[0].dtype
    op_type = _OPERATORS.get(op.function, op.function.capitalize())
    return standard(op_type, *operands, shape=shape, dtype=dtype)


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """Div cuts towards zero. It fails on a zero divisor, and traps on the lowest integer by −1."""
    if a.dtype.kind == "u":
        return (b == 0).select(0, a // ops.maximum(b, 1))
    is_trivial = (b == 0) | (b == -1)
    divisor = is_trivial.select(1, b)
    cut = a // divisor
    overshot = ops.sign(a - cut * divisor) * ops.sign(divisor) < 0
    return is_trivial.select(a * b, cut - overshot.astype(a.dtype))


def _log1p(x: Tensor) -> Tensor:
    """With u = 1 + x rounded, log(u) / (u − 1) varies so slowly that the rounding is harmless."""
    u = 1 + x
    return ((u == 1) | (u == math.inf)).select(x, ops.log(u) * (x / (u - 1)))


def _expm1(x: Tensor) -> Tensor:
    """The same remedy, with u = eˣ rounded. Away from zero nothing cancels."""
    u = ops.exp(x)
    return (u == 1).select(x, (abs(x) < 1).select((u - 1) * (x / ops.log(u)), u - 1))


def _erf(x: Tensor) -> Tensor:
    """erf(x) = x/√π · ∫ exp(−x²t²) dt over [−1, 1], for lack of a float64 kernel.

    Beyond |x| = 6 the result rounds to ±1, and up to there 48 Gauss–Legendre points are exact to
    rounding. The integrand is even, so half of them do.
    """
    points, weights = (half[24:] for half in np.polynomial.legendre.leggauss(48))
    x = ops.clip(x, -6, 6)
    samples = ops.exp((x * x)[..., None] * as_tensor(-(points**2)))
    return x * (samples @ (weights * 2 / math.sqrt(math.pi)))
