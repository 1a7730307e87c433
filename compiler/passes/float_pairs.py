"""Arithmetic on the unevaluated sum of two float32, which has about 44 bits (Dekker, 1971).

Only exact products are added here, so it does not matter whether a backend fuses them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pullback.ir import Array, Tensor, as_tensor, full
from pullback.ir import primitives as p
from pullback.ir.types import FLOAT32, INT64

_BIAS, _FRACTION = 1023, 52
# From one that rounds to 0 in float32, to one that rounds to ∞.
_EXPONENTS = np.arange(-151, 129)
# Values this close count as equal. Else 10 / 100 might be below 0.1, as it is not in float64.
_TIE = 2.0**-42


@dataclass(frozen=True, eq=False)
class Pair:
    high: Tensor
    """The nearest float32."""
    low: Tensor

    @classmethod
    def of(cls, x: Tensor) -> Pair:
        """From any type but float64."""
        if x.type.is_float:
            # The select keeps a later sum from taking x unrounded, if it is a product.
            high = x.map("isnan").select(math.nan, x.astype(FLOAT32))
            return cls(high, full(x.shape, 0, FLOAT32))
        whole = x if x.dtype.itemsize == 8 else x.astype(INT64)
        return exact_sum((whole >> 24 << 24).astype(FLOAT32), (whole & 2**24 - 1).astype(FLOAT32))

    @classmethod
    def constant(cls, value: Array) -> Pair:
        with np.errstate(all="ignore"):
            high = value.astype(FLOAT32)
            low = np.where(np.isfinite(high), value - high, 0).astype(FLOAT32)
        return cls(as_tensor(high), as_tensor(low))

    @classmethod
    def from_bits(cls, bits: Tensor) -> Pair:
        """A float64, given as an int64."""
        exponent, fraction = (bits >> _FRACTION & 0x7FF) - _BIAS, bits & 2**_FRACTION - 1
        row = (exponent - int(_EXPONENTS[0])).map("maximum", 0).map("minimum", len(_EXPONENTS) - 1)
        scale = _table(_EXPONENTS).apply(p.Gather(0), row)
        scale = ((exponent > _BIAS) & (fraction != 0)).select(math.nan, _signed(scale, bits < 0))
        mantissa = exact_sum(
            1 + (fraction >> 29).astype(FLOAT32) * 2.0**-23,
            (fraction & 2**29 - 1).astype(FLOAT32) * 2.0**-_FRACTION,
        )
        high = mantissa.high * scale
        return cls(high, _is_finite(high).select(mantissa.low * scale, 0))

    def bits(self) -> Tensor:
        """The float64, as an int64."""
        is_negative, size = self.high < 0, abs(self.high)
        below = _table(_EXPONENTS[2:-1]) <= size.reshape(size.shape, 1)
        row = below.astype(INT64).sum(-1) + 1
        # In two factors, since the whole power may not exist in float32.
        shifts = _FRACTION - _EXPONENTS
        first, second = (_table(x).apply(p.Gather(0), row) for x in (shifts // 2, -(-shifts // 2)))
        parts = (x * first * second for x in (size, _signed(self.low, is_negative)))
        fraction = operator.add(*(x.astype(INT64) for x in parts)) - 2**_FRACTION
        # Just below a power of two, the unit is half as large.
        fraction = (fraction < 0).select(2 * fraction, fraction)
        bits = (row + int(_EXPONENTS[0] + _BIAS) << _FRACTION) + fraction
        special = size.map("isnan").select(0xFFF << _FRACTION - 1, 0x7FF << _FRACTION)
        bits = _is_finite(size).select((size == 0).select(0, bits), special)
        return is_negative.select(bits | -(2**63), bits)

    def __neg__(self) -> Pair:
        return Pair(-self.high, -self.low)

    def __add__(self, other: Pair) -> Pair:
        total = exact_sum(self.high, other.high)
        return exact_sum(total.high, total.low + (self.low + other.low))

    def __sub__(self, other: Pair) -> Pair:
        return self + -other

    def __mul__(self, other: Pair) -> Pair:
        (a, b), (c, d) = _halves(self.high), _halves(other.high)
        product = exact_sum(a * c, a * d + b * c)
        rest = self.high * other.low + self.low * other.high
        return exact_sum(product.high, product.low + b * d + rest)

    def __truediv__(self, other: Pair) -> Pair:
        guess = self.high / other.high
        return exact_sum(guess, (self - other * Pair.of(guess)).high / other.high)


def chosen(condition: Tensor, a: Pair, b: Pair) -> Pair:
    return Pair(condition.select(a.high, b.high), condition.select(a.low, b.low))


def compared(function: str, a: Pair, b: Pair) -> Tensor:
    gap = (a - b).high
    settled = (abs(gap) <= _TIE * abs(a.high)).select(0, gap).map(function, 0)
    return _is_finite(gap).select(settled, a.high.map(function, b.high))


def applied(function: str, operands: Sequence[Pair]) -> Pair | None:
    """None for a function that jumps, where the missing bits might decide."""
    x, definition = operands[0], p.SCALAR_FUNCTIONS[function]
    plain = x.high.map(function, *(other.high for other in operands[1:]))
    if function in _RULES:
        result = _RULES[function](*operands)
    elif definition.is_costly and definition.arity == 1 and definition.derivative:
        (change,) = definition.derivative(x.low, plain, x.high)
        assert change is not None
        result = exact_sum(plain, change)
    else:
        return None
    return chosen(_is_finite(result.low) & _is_finite(result.high), result, Pair.of(plain))


def _sqrt(x: Pair) -> Pair:
    guess = Pair.of(x.high.map("sqrt"))
    return exact_sum(guess.high, (x - guess * guess).high / (2 * guess.high))


def _log(x: Pair) -> Pair:
    """Near 1, only the terms beyond the first are in float32."""
    gap = x - _one(x)
    rest = _series(gap.high, [(-1) ** (k + 1) / k for k in range(2, 9)])
    far = exact_sum(x.high.map("log"), x.low / x.high)
    return chosen(abs(gap.high) < 1 / 8, gap + Pair.of(rest), far)


def _near_one(exponent: Pair, far: Tensor) -> Pair:
    """exp(exponent), such that its distance from 1 is accurate too: 1 − βⁿ needs that."""
    rest = _series(exponent.high, [1 / math.factorial(k) for k in range(2, 10)])
    near = _one(exponent) + (exponent + Pair.of(rest))
    return chosen(abs(exponent.high) < 1 / 2, near, Pair.of(far))


def _power(x: Pair, y: Pair) -> Pair:
    missed = y.high * (x.low / x.high) + y.low * abs(x.high).map("log")
    return _near_one(y * _log(x), x.high.map("power", y.high) * missed.map("exp"))


PRECISE: dict[str, Callable[..., Pair]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "abs": lambda x: chosen(x.high < 0, -x, x),
    "relu": lambda x: chosen(x.high < 0, x - x, x),
    "sign": lambda x: Pair.of(x.high.map("sign")),
    "maximum": lambda a, b: chosen(compared("less", a, b) | b.high.map("isnan"), b, a),
    "minimum": lambda a, b: chosen(compared("less", b, a) | b.high.map("isnan"), b, a),
    "stop_gradient": lambda x: x,
    "sqrt": _sqrt,
}
"""The functions that keep all of a pair's bits."""

_RULES: dict[str, Callable[..., Pair]] = {
    **PRECISE,
    "log": _log,
    "exp": lambda x: _near_one(x, x.high.map("exp") * (1 + x.low)),
    "power": _power,
}


def exact_sum(a: Tensor, b: Tensor) -> Pair:
    """Knuth's two-sum: the rounded sum, and what that has lost."""
    total = a + b
    taken = total - a
    return Pair(total, (a - (total - taken)) + (b - taken))


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """Of 12 bits each, so that their products are exact."""
    spread = x * 4096 + x
    high = spread - (spread - x)
    return high, x - high


def _series(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """From the term in x² on."""
    total = full(x.shape, coefficients[-1], FLOAT32)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total * x * x


def _table(exponents: Array) -> Tensor:
    with np.errstate(all="ignore"):
        return as_tensor((2.0**exponents).astype(FLOAT32))


def _one(like: Pair) -> Pair:
    return Pair.of(full(like.high.shape, 1, FLOAT32))


def _signed(x: Tensor, is_negative: Tensor) -> Tensor:
    return is_negative.select(-x, x)


def _is_finite(x: Tensor) -> Tensor:
    return abs(x) < math.inf
