"""Arithmetic, logic and activations.

ONNX's own bodies for some of these overflow in a branch that is not taken. That is harmless in the
result and NaN in the gradient, so they have rules here.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from pullback import ops
from pullback.compiler.frontends.onnx.reading import dtype_of
from pullback.compiler.frontends.onnx.rules.agreement import aligned
from pullback.compiler.frontends.onnx.rules.site import Site
from pullback.compiler.frontends.onnx.rules.table import choose, rule
from pullback.compiler.passes.simplify import splat_value
from pullback.ir import Operand, Tensor, types
from pullback.ir.errors import ShapeError
from pullback.ir.types import FLOAT64
from pullback.ops import trigonometry
from pullback.ops.pointwise import divide_toward_zero, elu, mish, prelu


def divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.type.is_float else divide_toward_zero(a, b)


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": ops.abs,
    "Acos": trigonometry.acos,
    "Acosh": trigonometry.acosh,
    "Asin": trigonometry.asin,
    "Asinh": trigonometry.asinh,
    "Atan": ops.arctan,
    "Atanh": trigonometry.atanh,
    "BitwiseNot": lambda x: ~x,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": trigonometry.cosh,
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "Identity": lambda x: x,
    "IsNaN": ops.isnan,
    "Log1p": ops.log1p,
    "Mish": mish,
    "Neg": ops.negative,
    "Not": lambda x: ~x,
    "Reciprocal": lambda x: 1 / x,
    "Relu": ops.relu,
    "Round": ops.round,
    "Sigmoid": ops.sigmoid,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": trigonometry.sinh,
    "Softplus": lambda x: -ops.log_sigmoid(-x),
    "Sqrt": ops.sqrt,
    "Tan": trigonometry.tan,
    "Tanh": ops.tanh,
}

# Those that take any number of operands fold them from the left.
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add Sum": operator.add,
    "And BitwiseAnd": operator.and_,
    "Div": divide,
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": ops.maximum,
    "Min": ops.minimum,
    "Mul": operator.mul,
    "Or BitwiseOr": operator.or_,
    "Sub": operator.sub,
    "Xor BitwiseXor": operator.xor,
}


@rule(_UNARY)
def _unary(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(x)


@rule(_BINARY)
def _binary(function: Callable[[Tensor, Tensor], Tensor], *operands: Tensor, **old: Any) -> Tensor:
    return reduce(function, _operands(*operands, **old))


def _operands(
    a: Tensor, *others: Tensor, broadcast: int = 0, axis: int | None = None
) -> list[Tensor]:
    """Before opset 7, the second one's first axis meets `axis` of the first."""
    if broadcast and axis is not None and (b := others[0]).size != 1:
        if (later := a.ndim - types.normalize_axis(axis, a.ndim) - b.ndim) < 0:
            raise ShapeError(f"expected {b.type} to fit into {a.type} from axis {axis}")
        others = (b.reshape(b.shape, [1] * later),)
    return aligned(a, *others)


@rule("PRelu")
def _prelu(x: Tensor, slope: Tensor, *, site: Site) -> Tensor:
    is_per_channel = site.opset < 7 and slope.ndim == 1 < x.ndim
    return prelu(*_operands(x, slope, broadcast=is_per_channel, axis=1))


@rule("Mean")
def _mean(*operands: Tensor) -> Tensor:
    return _binary(operator.add, *operands) / len(operands)


@rule("Pow", settings="exponent")
def _pow(base: Tensor, exponent: Tensor, **old: int) -> Tensor:
    base, exponent = _operands(base, exponent, **old)
    if (power := splat_value(exponent.node)) and power in (1, 2, 3, 4):
        return base.broadcast_to(types.broadcast_shapes(base.shape, exponent.shape)) ** int(power)
    if base.type.is_float:
        return base ** exponent.astype(base.dtype)
    real = base.astype(FLOAT64) ** exponent.astype(FLOAT64)
    is_whole = (exponent >= 0) & (ops.floor(exponent) == exponent)
    return ops.where(is_whole, ops.round(real), real).astype(base.dtype)


@rule("Mod")
def _mod(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    a, b = aligned(a, b)
    if not fmod:
        return a % b
    return a.map("fmod", b) if a.type.is_float else a - divide(a, b) * b


@rule("BitShift")
def _bit_shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    x, count = aligned(x, count)
    return choose("direction", direction, {"LEFT": x << count, "RIGHT": x >> count})


@rule("Where")
def _where(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return ops.where(*aligned(condition, if_true, if_false))


@rule("IsInf")
def _is_inf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return (x == -math.inf) & bool(detect_negative) | (x == math.inf) & bool(detect_positive)


# `saturate` and `round_mode` concern only 8-bit floats, which are refused.
@rule("Cast")
def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "") -> Tensor:
    return x.astype(dtype_of(to))


@rule("CastLike")
def _cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "") -> Tensor:
    return x.astype(like.dtype)


@rule("Clip", settings="min max")
def _clip(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    return ops.clip(x, *(v.reshape(()) if isinstance(v, Tensor) else v for v in (min, max)))


@rule("LeakyRelu")
def _leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return ops.leaky_relu(x, alpha)


@rule("Elu Selu")
def _elu(x: Tensor, *, alpha: float, gamma: float = 1.0) -> Tensor:
    return elu(x, alpha, gamma, 1)


@rule("Celu")
def _celu(x: Tensor, *, alpha: float) -> Tensor:
    return elu(x, alpha, 1, 1 / alpha)


@rule("HardSigmoid")
def _hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return ops.clip(alpha * x + beta, 0, 1)


@rule("Gelu")
def _gelu(x: Tensor, *, approximate: str) -> Tensor:
    if not choose("approximate", approximate, {"none": False, "tanh": True}):
        return ops.gelu(x)
    # (1 + tanh u) / 2 would cancel for negative u, by more than ONNX's tests allow.
    return x * ops.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
