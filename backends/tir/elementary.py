"""Elementary functions of float32 as polynomials, since the C library takes one lane at a time.

Each is within a few units in the last place, and keeps NaN, the infinities and subnormal numbers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pullback.backends.tir.builder import Builder, Value, constant
from pullback.backends.tir.llvm import LlvmBuilder
from pullback.ir import Array, DType
from pullback.ir.types import FLOAT32, FLOAT64, INT32

# Adding this rounds a float32 to an integer, which then stands in the low bits.
_ROUNDER = 1.5 * 2**23
_BIAS = 127
# The high part has few bits, so that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Below this, an angle can be reduced in float64 with digits to spare.
_LARGEST_ANGLE = 2.0**20
# Chebyshev's, at which least squares come close to the least greatest error.
_NODES = np.cos(np.pi * (np.arange(200) + 0.5) / 200)


@dataclass(frozen=True)
class _Number:
    """A value with operators."""

    b: LlvmBuilder
    value: Value

    def node(self, node: str, *others: _Number | float) -> _Number:
        return _Number(self.b, self.b.operation(node, self.value, *map(self._lifted, others)))

    def intrinsic(self, name: str, *others: _Number | float) -> _Number:
        return _Number(self.b, self.b.intrinsic(name, self.value, *map(self._lifted, others)))

    def _lifted(self, other: _Number | float) -> Value:
        return other.value if isinstance(other, _Number) else constant(other, self.value.dtype)

    def unless(self, condition: _Number, other: _Number | float) -> _Number:
        chosen = self.b.operation("Select", condition.value, self._lifted(other), self.value)
        return _Number(self.b, chosen)

    def cast(self, dtype: DType) -> _Number:
        return _Number(self.b, self.b.cast(self.value, dtype))

    def bits_as(self, dtype: DType) -> _Number:
        return _Number(self.b, self.b.reinterpret(self.value, dtype))

    def fma(self, factor: _Number | float, addend: _Number | float) -> _Number:
        return self.intrinsic("fmuladd", factor, addend)

    def polynomial(self, ascending: Sequence[float]) -> _Number:
        total = self.fma(ascending[-1], ascending[-2])
        for coefficient in reversed(ascending[:-2]):
            total = total.fma(self, coefficient)
        return total

    def __add__(self, other: _Number | float) -> _Number:
        return self.node("Add", other)

    def __sub__(self, other: _Number | float) -> _Number:
        return self.node("Sub", other)

    def __mul__(self, other: _Number | float) -> _Number:
        return self.node("Mul", other)

    def __truediv__(self, other: _Number | float) -> _Number:
        return self.node("Div", other)

    def __lt__(self, other: _Number | float) -> _Number:
        return self.node("LT", other)

    def __gt__(self, other: _Number | float) -> _Number:
        return self.node("GT", other)


def _split(x: _Number, bias: int) -> tuple[_Number, _Number]:
    """With eˣ = (1 + q)·2ⁿ: q, and an integer whose low bits hold n + bias."""
    rounded = x.fma(1 / math.log(2), _ROUNDER + bias)
    n = rounded - (_ROUNDER + bias)
    rest = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    # In pairs of terms, since one long chain of multiply-adds would wait for its own results.
    c, square = _exp_remainder(), rest * rest
    higher = square.fma(square.fma(c[4], rest.fma(c[3], c[2])), rest.fma(c[1], c[0]))
    return square.fma(higher, rest), rounded.bits_as(INT32)


@functools.cache
def _exp_remainder() -> list[float]:
    """(eˣ − 1 − x) / x², for x up to half of log 2 in size."""
    at = math.log(2) / 2 * _NODES
    return _fitted(at, (np.expm1(at) - at) / at**2, 4, np.abs(at))


def _fitted(at: Array, values: Array, degree: int, weights: Array) -> list[float]:
    return [float(c) for c in np.polynomial.polynomial.polyfit(at, values, degree, w=weights)]


def _power_of_two(biased: _Number) -> _Number:
    return biased.node("LShift", 23).bits_as(FLOAT32)


def _exp(x: _Number) -> _Number:
    """2ⁿ takes two factors to span the range. At −176 both are zero, which is quick."""
    x = x.unless(x > 89, 89)
    q, n = _split(x.unless(x < -176, -176), 2 * _BIAS)
    half = n.node("RShift", 1)
    first = _power_of_two(half)
    return q.fma(first, first) * _power_of_two(n - half)


def _small_expm1(x: _Number) -> _Number:
    """For x below 88."""
    q, n = _split(x.unless(x < -20, -20), _BIAS)
    scale = _power_of_two(n)
    return q.fma(scale, scale - 1)


def _expm1(x: _Number) -> _Number:
    return _small_expm1(x).unless(x > 20, _exp(x)).intrinsic("copysign", x)


def _tanh(x: _Number) -> _Number:
    e = _small_expm1(x.intrinsic("fabs") * -2)
    return (e / (e + 2)).intrinsic("copysign", x)


def _erf(x: _Number) -> _Number:
    """1 − erf x = exp(x·R(x)), where R is smooth. From 4 on, erf rounds to 1."""
    size = x.intrinsic("fabs")
    size = size.unless(size > 4, 4)
    return _small_expm1(size * size.polynomial(_erf_exponent())).intrinsic("copysign", x)


@functools.cache
def _erf_exponent() -> list[float]:
    at = 2 - 2 * _NODES
    tail = np.array([math.erfc(x) for x in at])
    # Weighted by what an error in R does to erf, relative to its value.
    weights = np.maximum(at * tail / (1 - tail), 1e-4)
    return _fitted(at, np.log(tail) / at, 9, weights)


def _log(x: _Number) -> _Number:
    """With x = m·2ⁿ, m in [√½, √2) and s = (m − 1) / (m + 1): log m = 2·artanh s."""
    is_tiny = x < float(np.finfo(FLOAT32).tiny)
    bits = x.unless(is_tiny, x * 2.0**24).bits_as(INT32).node("BitwiseAnd", 2**31 - 1)
    n = (bits - int(np.float32(math.sqrt(0.5)).view(INT32))).node("RShift", 23)
    m = (bits - n.node("LShift", 23)).bits_as(FLOAT32)
    s, exponent = (m - 1) / (m + 1), n.unless(is_tiny, n - 24).cast(FLOAT32)
    series = s * (s * s).polynomial([2 / k for k in (1, 3, 5, 7, 9)])
    y = exponent.fma(_LN2_HIGH, exponent.fma(_LN2_LOW, series))
    y = x.unless(x < math.inf, y)
    return y.unless(x.node("EQ", 0), -math.inf).unless(x < 0, math.nan)


def _log1p(x: _Number) -> _Number:
    """The ratio makes up for what rounding took from 1 + x."""
    u = x + 1
    return (_log(u) * (x / (u - 1))).unless(u.node("EQ", 1), x).unless(x.node("EQ", math.inf), x)


def _wave(name: str, quarter_turns: int) -> Callable[[_Number], _Number]:
    """sin(x + quarter_turns·π/2)."""

    def function(x: _Number) -> _Number:
        b, is_far = x.b, x.intrinsic("fabs") > _LARGEST_ANGLE
        wide = x.cast(FLOAT64)
        rounded = wide.fma(1 / math.pi, quarter_turns / 2) + _ROUNDER * 2**29
        turns = rounded - _ROUNDER * 2**29 - quarter_turns / 2
        # sin(π) is the part of π that float64 lacks.
        rest = turns.fma(-math.sin(math.pi), turns.fma(-math.pi, wide)).cast(FLOAT32)
        series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
        sign = rounded.bits_as(np.dtype("int64")).cast(INT32).node("LShift", 31)
        y = (rest * (rest * rest).polynomial(series)).bits_as(INT32).node("BitwiseXor", sign)
        result = b.variable(y.bits_as(FLOAT32).value)
        with b.block() as slowly:
            b.assign(result, _Number(b, b.read(result)).unless(is_far, x.intrinsic(name)).value)
        b.branch(b.any_lane(is_far.value), slowly)
        return _Number(b, b.read(result))

    return function


_FUNCTIONS: dict[str, Callable[[_Number], _Number]] = {
    "cos": _wave("cos", 1),
    "erf": _erf,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "sin": _wave("sin", 0),
    "tanh": _tanh,
}


def inlined(b: Builder, function: str, x: Value) -> Value | None:
    """None where there is no polynomial for it. A GPU has fast functions of its own."""
    if function not in _FUNCTIONS or x.dtype != FLOAT32 or not isinstance(b, LlvmBuilder):
        return None
    return _FUNCTIONS[function](_Number(b, x)).value
