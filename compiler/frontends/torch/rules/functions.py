"""The functions of analysis that the IR has no scalar for, and rounding division."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import arithmetic, direct
from pullback.ir import Composite, Operand, Tensor
from pullback.ir.tensor import broadcast, promote
from pullback.ir.types import finfo
from pullback.ops import special, trigonometry
from pullback.ops.pointwise import divide_toward_zero, trunc, with_slope


def _divide(a: Operand, b: Operand, rounding: str | None = None) -> Tensor:
    a, b = promote(a, b)
    if rounding is None:
        return a / b
    return a // _divisor(b) if rounding == "floor" else divide_toward_zero(a, _divisor(b))


def _divisor(b: Tensor) -> Tensor:
    if b.type.is_float:
        return b
    return ops.check(b, b != 0, "integer division: expected a divisor other than zero")


def _remainder(a: Operand, b: Operand) -> Tensor:
    a, b = promote(a, b)
    return a % _divisor(b)


def _fmod(a: Tensor, b: Operand) -> Tensor:
    a, b = promote(a, b)
    return _float_fmod(*broadcast(a, b)) if a.type.is_float else a - b * _divide(a, b, "trunc")


@Composite
def _float_fmod(a: Tensor, b: Tensor) -> Tensor:
    return a.map("fmod", b)


# torch takes the rounded quotient for the slope, even where that is one too many.
_float_fmod.backward(lambda grad, a, b: (grad, -grad * trunc(a / b)))


@Composite
def _hypot(a: Tensor, b: Tensor) -> Tensor:
    larger = ops.maximum(abs(a), abs(b))
    unit = ops.where(larger == 0, 1, larger)
    length = unit * ops.sqrt((a / unit) ** 2 + (b / unit) ** 2)
    return ops.where((abs(a) == math.inf) | (abs(b) == math.inf), math.inf, length)


_hypot.backward(lambda grad, a, b: (grad * (a / _hypot(a, b)), grad * (b / _hypot(a, b))))


def _sinc(x: Tensor) -> Tensor:
    # So near to zero the value rounds to 1, and the derived slope would overflow.
    is_centre = abs(x) < finfo(x.dtype).eps
    turn = math.pi * ops.where(is_centre, 1, x)
    return ops.where(is_centre, 1, ops.sin(turn) / turn)


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    is_same_infinity = (a == b) & (abs(a) == math.inf)
    return ops.maximum(a, b) + ops.log1p(ops.exp(-abs(ops.where(is_same_infinity, 0, a - b))))


_log_odds = with_slope(
    lambda x: ops.log(x / (1 - x)),
    lambda x: ops.where((x < 0) | (x > 1), math.nan, 1 / (x * (1 - x))),
)


def _logit(x: Tensor, eps: float | None) -> Tensor:
    return _log_odds(x if eps is None else ops.where(x < eps, eps, ops.clip(x, None, 1 - eps)))


def _times_log(log: Callable[[Tensor], Tensor], pole: int, x: Operand, y: Operand) -> Tensor:
    """Zero where x is, unless y is NaN."""
    x, y = promote(x, y)
    return x * log(ops.where((x == 0) & ((y <= pole) | (y == math.inf)), pole + 1, y))


_entropy = with_slope(
    lambda x: ops.where(x < 0, -math.inf, ops.where(x == 0, 0, -x * ops.log(x))),
    lambda x: -1 - ops.log(x),
)


def _mvlgamma(x: Tensor, rank: int) -> Tensor:
    terms = ops.lgamma(x[..., None] - ops.arange(rank, x.dtype) / 2)
    return terms.sum(-1) + rank * (rank - 1) / 4 * math.log(math.pi)


def _skipping_nan(extreme: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    return ops.where(ops.isnan(b), a, ops.where(ops.isnan(a), b, extreme(a, b)))


def _round_to(x: Tensor, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return ops.round(x / scale) * scale if decimals < 0 else ops.round(x * scale) / scale


def _nan_to_num(x: Tensor, nan: float | None, high: float | None, low: float | None) -> Tensor:
    if not x.type.is_float:
        return x
    largest = float(finfo(x.dtype).max)
    x = ops.where(ops.isnan(x), nan or 0, x)
    x = ops.where(x == math.inf, largest if high is None else high, x)
    return ops.where(x == -math.inf, -largest if low is None else low, x)


arithmetic("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode", _divide)
arithmetic(
    "floor_divide floor_divide.Scalar floor_divide.Tensor", lambda a, b: _divide(a, b, "floor")
)
arithmetic("fmod.Tensor fmod.Scalar", _fmod)
arithmetic("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", _remainder)
arithmetic("trunc", trunc)
arithmetic("frac", lambda x: x - trunc(x))
arithmetic("round.decimals", _round_to)
arithmetic("copysign.Tensor copysign.Scalar", trigonometry.copysign)
arithmetic("nan_to_num", _nan_to_num)
arithmetic("heaviside", lambda x, at_zero: ops.where(x == 0, at_zero, (x > 0).astype(x.dtype)))
arithmetic("fmax", lambda a, b: _skipping_nan(ops.maximum, a, b))
arithmetic("fmin", lambda a, b: _skipping_nan(ops.minimum, a, b))

for _name in ("tan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh"):
    arithmetic(_name, getattr(trigonometry, _name))
arithmetic("atan", ops.arctan)
arithmetic("atan2", lambda y, x: trigonometry.arctan2(*broadcast(y, x)))
arithmetic("sinc", _sinc)
arithmetic("hypot", lambda a, b: _hypot(*broadcast(a, b)))
arithmetic("deg2rad", lambda x: x * (math.pi / 180))
arithmetic("rad2deg", lambda x: x * (180 / math.pi))

arithmetic("exp2", lambda x: 2.0**x)
arithmetic("ldexp.Tensor", lambda x, exponent: x * 2.0**exponent)
arithmetic("log2", lambda x: ops.log(x) / math.log(2))
arithmetic("log10", lambda x: ops.log(x) / math.log(10))
arithmetic("logaddexp", _logaddexp)
arithmetic("logaddexp2", lambda a, b: _logaddexp(a * math.log(2), b * math.log(2)) / math.log(2))
arithmetic("logit", _logit)
arithmetic("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other", partial(_times_log, ops.log, 0))
arithmetic(
    "special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar",
    partial(_times_log, ops.log1p, -1),
)
arithmetic("special_entr", _entropy)

for _name in ("lgamma", "digamma", "polygamma", "erfc", "erfinv", "i0"):
    arithmetic(_name, getattr(ops, _name))
for _name in ("erfcx", "ndtri", "log_ndtr", "i0e", "i1", "i1e"):
    arithmetic(f"special_{_name}", getattr(ops, _name))
arithmetic("special_modified_bessel_i0", lambda x: ops.stop_gradient(ops.i0(x)))
arithmetic("special_modified_bessel_i1", lambda x: ops.stop_gradient(ops.i1(x)))
arithmetic(
    "special_zeta special_zeta.self_scalar special_zeta.other_scalar",
    lambda s, q: special.zeta(*promote(s, q)),
)
arithmetic("mvlgamma", _mvlgamma)
arithmetic("igamma", ops.gammainc)
arithmetic("igammac", ops.gammaincc)

direct("isnan", ops.isnan)
direct("isinf", lambda x: (x == math.inf) | (x == -math.inf))
direct("isposinf", lambda x: x == math.inf)
direct("isneginf", lambda x: x == -math.inf)
direct("signbit", trigonometry.is_negative)
