"""Scalar functions. ONNX broadcasts by itself, so they read from beneath any broadcast:

    add(x, broadcast(reshape(bias)))   ->   Add(x, bias)

Functions that ONNX lacks, or that onnxruntime computes too coarsely, are first spelled in others.
"""

from __future__ import annotations

import math

import numpy as np

from pullback import ops
from pullback.compiler.export.standard import computable, standard
from pullback.compiler.passes.simplify import splat_value
from pullback.ir import DType, Node, Tensor, as_tensor, types
from pullback.ir import primitives as p
from pullback.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64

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
    "logical_and": "And",
    "logical_or": "Or",
    "logical_not": "Not",
    "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr",
    "bitwise_xor": "BitwiseXor",
    "arctan": "Atan",
}


def spell_out_random(node: Node) -> Node:
    """ONNX's own random operators take no key, and so could not repeat the source's numbers."""
    if not isinstance(node.op, p.Random):
        return node
    key, counter = node.inputs
    return node.op.spelled_out(_unstretched(key), Tensor(counter)).broadcast_to(node.shape).node


def expand_function(node: Node) -> Node:
    if not isinstance(node.op, p.Elementwise):
        return node
    match node.op.function, [Tensor(source) for source in node.inputs]:
        case "not_equal", [a, b]:
            return (~(a == b)).node
        case "floor_divide", [a, b]:
            return _floor_divide(a, b).node
        case "select", [dead, zero, grad] if (
            _is_of_a_relu(dead.node) and splat_value(zero.node) == 0
        ):
            return _masked(grad, dead).node if grad.type.is_float else node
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
        case "arctan", [x] if x.dtype == FLOAT64:
            return _arctan(x).node
        case ("left_shift" | "right_shift") as function, [x, count]:
            return _shift(function, x, count).node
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
        condition, a, b = operands[0], *map(computable, operands[1:])
        if condition.node.op.name == "Not":
            condition, a, b = Tensor(*condition.node.inputs), b, a
        return standard("Where", condition, a, b, shape=shape, dtype=a.dtype)
    if op.function == "isnan":
        # In OpenVINO's fused kernels, IsNaN overwrites its operand.
        return standard("Not", standard("Equal", *operands * 2, dtype=BOOL))
    if op.function == "fmod":
        return standard("Mod", *operands, shape=shape, fmod=1)
    if op.function.endswith("shift"):
        return standard("BitShift", *operands, shape=shape, direction=op.function[:-6].upper())
    # int64 would misorder a large uint64. That and uint32 have the kernels that they need anyway.
    if op.definition.accepts != "b" and operands[0].dtype not in (UINT32, UINT64):
        operands = list(map(computable, operands))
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


def _is_of_a_relu(condition: Node) -> bool:
    return bool(condition.inputs) and condition.inputs[0].op == p.Elementwise("relu")


def _masked(x: Tensor, dead: Tensor) -> Tensor:
    """Where branches on each element, which on a random mask costs 7 times what a product does.

    So it only mends the rare 0 · ∞.
    """
    product = x * (~dead).astype(x.dtype)
    return ((product == product) | ~dead).select(product, 0)


def _shift(function: str, x: Tensor, count: Tensor) -> Tensor:
    """BitShift takes unsigned integers of some widths, and counts below the width."""
    width = 8 * x.dtype.itemsize
    fixed = splat_value(count.node)
    if x.dtype in (INT32, INT64) and fixed is not None and 0 <= fixed < width - 1:
        return x * 2 ** int(fixed) if function == "left_shift" else _shifted_right(x, int(fixed))
    if x.dtype.kind == "i" and function == "right_shift":
        # Flipping the bits of a negative number before and after shifts ones in.
        flip = ops.where(x < 0, -1, 0).astype(x.dtype)
        return _shift(function, (x ^ flip).astype(f"uint{width}"), count).astype(x.dtype) ^ flip
    bits = UINT64 if width == 64 else UINT32
    if fixed is not None and 0 <= fixed < width:
        return x.astype(bits).map(function, int(fixed)).astype(x.dtype)
    is_within = (count >= 0) & (count < width)
    shifted = x.astype(bits).map(function, is_within.select(count, 0).astype(bits))
    return is_within.select(shifted.astype(x.dtype), 0)


def _shifted_right(x: Tensor, count: int) -> Tensor:
    """OpenVINO divides integers in float32, so no quotient of an int32 has more than 24 bits."""
    step = 1 << count
    if x.dtype == INT32 and 0 < count < 8:
        return _shifted_right(x, 16) * (2**16 // step) + (x & 2**16 - step) // step
    return (x & -step) // step if count else x


def _arctan(x: Tensor) -> Tensor:
    """For lack of a float64 kernel: a float32 guess a, plus the tiny angle by which it is off."""
    x = ops.clip(x, -1e30, 1e30)
    a = ops.arctan(x.astype(FLOAT32)).astype(FLOAT64)
    return a + (x * ops.cos(a) - ops.sin(a)) / (ops.cos(a) + x * ops.sin(a))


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

    Beyond |x| = 6 the result rounds to ±1, and up to there 40 Gauss–Legendre points are exact to
    rounding. The integrand is even, so half of them do.
    """
    points = np.polynomial.legendre.leggauss(40)[0][20:]
    # numpy's own weights are rescaled to add up to 2, which costs the central ones a digit.
    weights = 2 / ((1 - points**2) * np.polynomial.Legendre.basis(40).deriv()(points) ** 2)
    x = ops.clip(x, -6, 6)
    samples = ops.exp((x * x)[..., None] * as_tensor(-(points**2)))
    return x * (samples @ (weights * 2 / math.sqrt(math.pi)))
