"""The functions of analysis that the IR has no scalar for, and rounding division."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from pullback import ops
from pullback.compiler.torch.rules.table import Rule, arithmetic, rule
from pullback.ir import Composite, Operand, Tensor, TensorType, as_tensor
from pullback.ir.tensor import broadcast, promote


def _is_negative(x: Tensor) -> Tensor:
    """Also −0."""
    return (x < 0) | (1 / x < 0) if x.type.is_float else x < 0


def _copysign(x: Tensor, sign: Operand) -> Tensor:
    return ops.where(_is_negative(as_tensor(sign, x.dtype)), -abs(x), abs(x))


def _trunc(x: Tensor) -> Tensor:
    return ops.where(x < 0, ops.ceil(x), ops.floor(x)) if x.type.is_float else x


def _divide(a: Tensor, b: Operand, rounding: str | None = None) -> Tensor:
    if rounding is None:
        return a / b
    b = as_tensor(b, a.dtype)
    if not a.type.is_float:
        b = ops.check(b, b != 0, "integer division: expected a divisor other than zero")
        return a // b + ((rounding == "trunc") & (a % b != 0) & ((a < 0) != (b < 0))).astype(
            a.dtype
        )
    if rounding == "trunc":
        return _trunc(a / b)
    # 1 / 0.1 rounds to 10, though 0.1 goes into 1 only nine times. Twice the precision can tell.
    return ops.floor(a.astype("float64") / b).astype(a.dtype)


def _remainder(a: Operand, b: Operand, rounding: str) -> Tensor:
    a, b = promote(a, b)
    if not a.type.is_float:
        return a - b * _divide(a, b, rounding)
    wide, divisor = a.astype("float64"), b.astype("float64")
    times = _divide(wide, divisor, rounding)
    return (wide - times * ops.where(times == 0, 0, divisor)).astype(a.dtype)


@Composite
def _angle(y: Tensor, x: Tensor) -> Tensor:
    is_diagonal = (abs(x) == abs(y)) & (y != 0)
    slope = ops.where(is_diagonal, 1, ops.where((y == 0) & (x == 0), 0, abs(y / x)))
    turn = ops.arctan(slope)
    return _copysign(ops.where(_is_negative(x), math.pi - turn, turn), y)


@_angle.backward
def _along_the_circle(grad: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    square = x * x + y * y
    scaled = ops.where(square == 0, 0, grad / square)
    return scaled * x, -scaled * y


def _with_slope(value: Callable[[Tensor], Tensor], slope: Callable[[Tensor], Tensor]) -> Rule:
    """For a formula whose own derivative would cancel or overflow where the function's does not."""
    function = Composite(value)
    function.backward(lambda grad, x: grad * slope(x))
    return function


def _cosine_of(sine: Tensor) -> Tensor:
    return ops.sqrt((1 - sine) * (1 + sine))


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    larger = ops.stop_gradient(ops.maximum(abs(a), abs(b)))
    unit = ops.where((larger == 0) | (larger == math.inf), 1, larger)
    return unit * ops.sqrt((a / unit) ** 2 + (b / unit) ** 2)


def _asinh(x: Tensor) -> Tensor:
    size = abs(x)
    excess = ops.where(size == math.inf, 0, size / (1 + _hypot(size, ops.ones_like(x))))
    return _copysign(ops.log1p(size * (1 + excess)), x)


def _cosh(x: Tensor) -> Tensor:
    return (ops.exp(x) + ops.exp(-x)) / 2


def _sinc(x: Tensor) -> Tensor:
    turn = math.pi * ops.where(x == 0, 1, x)
    return ops.where(x == 0, 1, ops.sin(turn) / turn)


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    is_same_infinity = (a == b) & (abs(a) == math.inf)
    return ops.maximum(a, b) + ops.log1p(ops.exp(-abs(ops.where(is_same_infinity, 0, a - b))))


def _logit(x: Tensor, eps: float | None) -> Tensor:
    x = x if eps is None else ops.where(x < eps, eps, ops.clip(x, None, 1 - eps))
    return ops.log(x / (1 - x))


def _xlogy(x: Operand, y: Operand) -> Tensor:
    x, y = promote(x, y)
    return x * ops.log(ops.where((x == 0) & (y <= 0), 1, y))


def _round_to(x: Tensor, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return ops.round(x / scale) * scale if decimals < 0 else ops.round(x * scale) / scale


def _nan_to_num(x: Tensor, nan: float | None, high: float | None, low: float | None) -> Tensor:
    if not x.type.is_float:
        return x
    largest = float(np.finfo(x.dtype).max)
    x = ops.where(ops.isnan(x), nan or 0, x)
    x = ops.where(x == math.inf, largest if high is None else high, x)
    return ops.where(x == -math.inf, -largest if low is None else low, x)


arithmetic("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode", _divide)
arithmetic("floor_divide", lambda a, b: _divide(a, b, "floor"))
arithmetic("fmod.Tensor fmod.Scalar", lambda a, b: _remainder(a, b, "trunc"))
arithmetic(
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor",
    lambda a, b: _remainder(a, b, "floor"),
)
arithmetic("trunc", _trunc)
arithmetic("frac", lambda x: x - _trunc(x))
arithmetic("round.decimals", _round_to)
arithmetic("copysign.Tensor copysign.Scalar", _copysign)
arithmetic("nan_to_num", _nan_to_num)
arithmetic("heaviside", lambda x, at_zero: ops.where(x == 0, at_zero, (x > 0).astype(x.dtype)))
arithmetic("fmax", lambda a, b: ops.where((a >= b) | ops.isnan(b), a, b))
arithmetic("fmin", lambda a, b: ops.where((a <= b) | ops.isnan(b), a, b))

arithmetic("tan", lambda x: ops.sin(x) / ops.cos(x))
arithmetic("atan", ops.arctan)
arithmetic("atan2", lambda y, x: _angle(*broadcast(y, x)))
arithmetic("asin", _with_slope(lambda x: _angle(x, _cosine_of(x)), lambda x: 1 / _cosine_of(x)))
arithmetic("acos", _with_slope(lambda x: _angle(_cosine_of(x), x), lambda x: -1 / _cosine_of(x)))
arithmetic("sinh", _with_slope(lambda x: (ops.expm1(x) - ops.expm1(-x)) / 2, _cosh))
arithmetic("cosh", _cosh)
arithmetic("asinh", _with_slope(_asinh, lambda x: ops.rsqrt(1 + x * x)))
arithmetic("acosh", lambda x: ops.log1p(x - 1 + ops.sqrt(x - 1) * ops.sqrt(x + 1)))
arithmetic(
    "atanh", _with_slope(lambda x: (ops.log1p(x) - ops.log1p(-x)) / 2, lambda x: 1 / (1 - x * x))
)
arithmetic("sinc", _sinc)
arithmetic("hypot", _hypot)
arithmetic("deg2rad", lambda x: x * (math.pi / 180))
arithmetic("rad2deg", lambda x: x * (180 / math.pi))

arithmetic("exp2", lambda x: 2.0**x)
arithmetic("ldexp.Tensor", lambda x, exponent: x * 2.0**exponent)
arithmetic("log2", lambda x: ops.log(x) / math.log(2))
arithmetic("log10", lambda x: ops.log(x) / math.log(10))
arithmetic("logaddexp", _logaddexp)
arithmetic("logaddexp2", lambda a, b: _logaddexp(a * math.log(2), b * math.log(2)) / math.log(2))
arithmetic("logit", _logit)
arithmetic("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other", _xlogy)


def _predicate(name: str, test: Callable[[Tensor], Tensor]) -> None:
    @rule(name)
    def _(out: TensorType, x: Tensor) -> Tensor:
        return test(x)


_predicate("isnan", ops.isnan)
_predicate("isinf", lambda x: (x == math.inf) | (x == -math.inf))
_predicate("isposinf", lambda x: x == math.inf)
_predicate("isneginf", lambda x: x == -math.inf)
_predicate("signbit", _is_negative)
