"""Special functions: gamma, the normal distribution's tails and quantiles, and Bessel's I.

Each works in float64 whatever its argument is, since logarithms and reflections cancel. Every
coefficient follows from a series, and is computed here.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from fractions import Fraction

from numpy.polynomial import Polynomial

from pullback.ir import Composite, Operand, Tensor
from pullback.ir.errors import ArgumentError
from pullback.ir.tensor import promote
from pullback.ops.halves import in_float32
from pullback.ops.pointwise import (
    Unary,
    as_float64,
    clip,
    cos,
    erf,
    exp,
    floor,
    log,
    log1p,
    round,
    sign,
    sin,
    sqrt,
    where,
    with_slope,
)

__all__ = [
    "digamma",
    "erfc",
    "erfcx",
    "erfinv",
    "i0",
    "i0e",
    "i1",
    "i1e",
    "lgamma",
    "log_ndtr",
    "ndtr",
    "ndtri",
    "polygamma",
]

# Stirling's series and its derivatives reach float64's precision from here on, in so many terms.
_SHIFT, _TERMS = 10, 9
# The same for Bessel's asymptotic series. Below, the power series needs twice the terms.
_BESSEL_FAR = 20
_ROOT_PI, _ROOT_2 = math.sqrt(math.pi), math.sqrt(2)


@in_float32
def lgamma(x: Operand) -> Tensor:
    """log |Γ(x)|."""
    return _in_float64(_lgamma, x)


@in_float32
def digamma(x: Operand) -> Tensor:
    """The derivative of `lgamma`."""
    return polygamma(0, x)


@in_float32
def polygamma(n: int, x: Operand) -> Tensor:
    """The n-th derivative of `digamma`."""
    if n < 0:
        raise ArgumentError(f"polygamma: expected an order of at least 0, got {n}")
    return _in_float64(lambda y: _polygamma(y, n), x)


@in_float32
def erfc(x: Operand) -> Tensor:
    """1 − erf(x), accurate where that is tiny."""
    return _in_float64(_erfc, x)


@in_float32
def erfcx(x: Operand) -> Tensor:
    """`exp(x²) * erfc(x)`, without overflow."""
    return _in_float64(_erfcx, x)


@in_float32
def erfinv(x: Operand) -> Tensor:
    """The inverse of `erf`."""
    return _in_float64(_erfinv, x)


@in_float32
def ndtr(x: Operand) -> Tensor:
    """The standard normal distribution function."""
    return _in_float64(lambda y: _erfc(-y / _ROOT_2) / 2, x)


@in_float32
def log_ndtr(x: Operand) -> Tensor:
    """`log(ndtr(x))`, accurate in both tails."""
    return _in_float64(_log_ndtr, x)


@in_float32
def ndtri(x: Operand) -> Tensor:
    """The inverse of `ndtr`."""
    return _in_float64(_ndtri, x)


@in_float32
def i0(x: Operand) -> Tensor:
    """The modified Bessel function of the first kind and of order 0."""
    return _in_float64(lambda y: _bessel_i(y, 0, False), x)


@in_float32
def i1(x: Operand) -> Tensor:
    """The modified Bessel function of the first kind and of order 1."""
    return _in_float64(lambda y: _bessel_i(y, 1, False), x)


@in_float32
def i0e(x: Operand) -> Tensor:
    """`exp(-abs(x)) * i0(x)`, without overflow."""
    return _in_float64(lambda y: _bessel_i(y, 0, True), x)


@in_float32
def i1e(x: Operand) -> Tensor:
    """`exp(-abs(x)) * i1(x)`, without overflow."""
    return _in_float64(lambda y: _bessel_i(y, 1, True), x)


def _in_float64(function: Unary, x: Operand) -> Tensor:
    (x,) = promote(x, to_float=True)
    return function(as_float64(x)).astype(x.dtype)


def _polynomial(coefficients: Iterable[float], x: Tensor) -> Tensor:
    """By Horner's rule. The constant term comes first."""
    *lower, second, highest = map(float, coefficients)
    return functools.reduce(lambda y, c: y * x + c, reversed(lower), highest * x + second)


# The gamma function


@functools.cache
def _bernoulli(n: int) -> Fraction:
    earlier = sum(math.comb(n + 1, k) * _bernoulli(k) for k in range(n))
    return -Fraction(earlier) / (n + 1) if n else Fraction(1)


def _stirling(z: Tensor, order: int) -> Tensor:
    """Σ B₂ₖ · (2k + order − 2)! / (2k)! / z²ᵏ, as in that derivative of `lgamma`."""
    terms = (
        float(_bernoulli(m) * math.factorial(m + order - 2) / math.factorial(m))
        for m in range(2, 2 * _TERMS + 1, 2)
    )
    return _polynomial([0, *terms], 1 / (z * z))


@Composite
def _lgamma(x: Tensor) -> Tensor:
    size = abs(x)
    is_far = size >= _SHIFT
    z = where(is_far, size, size + _SHIFT)
    rising = functools.reduce(Tensor.__mul__, (size + k for k in range(_SHIFT)))
    y = (z - 0.5) * (log(z) - 1) + (math.log(2 * math.pi) - 1) / 2
    y = y + where(z < math.inf, z * _stirling(z, 0), 0) - log(where(is_far, 1, rising))
    # Γ(x) · Γ(−x) = −π / (x · sin(πx))
    reflected = log(math.pi / abs(sin(math.pi * (x - round(x))))) - log(size) - y
    y = where(x < 0, where(x == round(x), math.inf, reflected), y)
    return where((x == 1) | (x == 2), 0, y)


_lgamma.backward(lambda grad, x: grad * digamma(x))


@Composite
def _polygamma(x: Tensor, n: int) -> Tensor:
    size, factorial = where(x < 0, 1 - x, x), float(math.factorial(n))
    z = size + _SHIFT
    steps = sum(((1 / (size + k)) ** (n + 1) for k in range(1, _SHIFT)), (1 / size) ** (n + 1))
    tail = factorial / (2 * z) + _stirling(z, n + 1)
    tail = (tail + factorial / n) * (1 / z) ** n if n else tail - log(z)
    y = tail + factorial * steps
    # ψ(x) = ψ(1 − x) − π·cot(πx), and each derivative of the cotangent is a polynomial in it.
    in_cotangent = Polynomial([0, math.pi])
    for _ in range(n):
        in_cotangent = in_cotangent.deriv() * Polynomial([-math.pi, 0, -math.pi])
    turn = math.pi * (x - round(x))
    poles = _polynomial(in_cotangent.coef, cos(turn) / sin(turn))
    poles = poles if n else where(turn == 0, math.nan, poles)
    return where(x < 0, -y - poles, y if n % 2 else -y)


_polygamma.backward(lambda grad, x, n: grad * _polygamma(x, n + 1))


def zeta(s: Tensor, q: Tensor) -> Tensor:
    """Hurwitz's Σ (q + k)⁻ˢ, by Euler and Maclaurin's formula."""

    def of_positive(a: Tensor) -> Tensor:
        z = a + _SHIFT
        tail, factor = z / (s - 1) + 0.5, s / z
        for m in range(2, 2 * _TERMS + 1, 2):
            tail = tail + float(_bernoulli(m) / math.factorial(m)) * factor
            factor = factor * ((s + m - 1) / z) * ((s + m) / z)
        return sum(((a + k) ** -s for k in range(_SHIFT)), where(z == math.inf, 0, tail * z**-s))

    dtype, s, q = s.dtype, as_float64(s), as_float64(q)
    # A negative q needs a whole s. Its negative bases run from part − 1 down to q.
    part, below = where(q < 0, q - floor(q), q), where(q < 0, q, -0.5)
    negative = of_positive(floor(below) + 1 - below) - of_positive(1 - below)
    y = of_positive(part) + where(q < 0, (-1.0) ** s, 0) * where(q < 0, negative, 0)
    return where(s < 1, math.nan, where((s == 1) | (part == 0), math.inf, y)).astype(dtype)


# The error function


def _erfcx_of_positive(x: Tensor) -> Tensor:
    """The midpoint rule for 2x/π · ∫ exp(−t²) / (t² + x²) dt, and the residue at its pole t = ix.

    With steps of h = ½, the error is exp(−π²/h²), or 7e-18.
    """
    squares = [((k + 0.5) / 2) ** 2 for k in range(13)]
    terms = (math.exp(-square) / math.pi / (square * (1 / x) + x) for square in squares)
    residue = 2 * exp(x * x) / (1 + exp(4 * math.pi * x))
    return sum(terms, where(x < 2 * math.pi, residue, 0))


@Composite
def _erfcx(x: Tensor) -> Tensor:
    y = _erfcx_of_positive(abs(x))
    return where(x < 0, 2 * exp(x * x) - y, y)


@Composite
def _erfc(x: Tensor) -> Tensor:
    y = exp(-x * x) * _erfcx_of_positive(abs(x))
    return where(x < 0, 2 - y, y)


@Composite
def _log_ndtr(x: Tensor) -> Tensor:
    half = _erfcx_of_positive(abs(x) / _ROOT_2) / 2
    return where(x < 0, log(half) - x * (x / 2), log1p(-exp(-x * (x / 2)) * half))


_erfcx.backward(lambda grad, x: grad * (2 * x * _erfcx(x) - 2 / _ROOT_PI))
_erfc.backward(lambda grad, x: grad * (-2 / _ROOT_PI) * exp(-x * x))
# The slope is below 1e-290 where the limit sets in, which keeps the next derivative finite.
_log_ndtr.backward(lambda grad, x: grad * (_ROOT_2 / _ROOT_PI) / _erfcx(clip(-x / _ROOT_2, -26)))


def _inverse_of_erf(y: Tensor, log_rest: Tensor) -> Tensor:
    """For y in [0, 1], and log(1 − y), which tells the tail apart where y rounds to 1."""
    # Winitzki's erf(x)² ≈ 1 − exp(−x² · (4/π + ax²) / (1 + ax²)) is a quadratic in x².
    a, depth = 0.147, abs(log_rest + log1p(y))
    middle = 2 / (math.pi * a) - depth / 2
    x = sqrt(depth / a / (sqrt(middle * middle + depth / a) + middle))
    for _ in range(2):  # Halley's steps on log(erfc(x)): 3 digits become 9, and then all.
        scaled = _erfcx_of_positive(x)
        excess = where(x < 0.5, log1p(-erf(x)), log(scaled) - x * x) - log_rest
        hazard = 2 / _ROOT_PI / scaled
        x = x + excess / (hazard + excess * (hazard / 2 - x))
    return where(log_rest == -math.inf, math.inf, x)


def _quantile(p: Tensor) -> Tensor:
    rest = 2 * where(p < 0.5, p, 1 - p)
    return sign(p - 0.5) * _ROOT_2 * _inverse_of_erf(1 - rest, log(rest))


_erfinv: Unary = with_slope(
    lambda y: sign(y) * _inverse_of_erf(abs(y), log1p(-abs(y))),
    lambda y: _ROOT_PI / 2 * exp(_erfinv(y) ** 2),
)
_ndtri: Unary = with_slope(_quantile, lambda p: _ROOT_2 * _ROOT_PI * exp(_ndtri(p) ** 2 / 2))


# Bessel's functions


@Composite
def _bessel_i(x: Tensor, n: int, is_scaled: bool) -> Tensor:
    size = abs(x)
    rising = (1 / (math.factorial(k) * math.factorial(k + n)) for k in range(2 * _BESSEL_FAR - 4))
    near = _polynomial(rising, x * x / 4) * ((size / 2) ** n if n else 1)
    falling = [1.0]
    for k in range(1, _BESSEL_FAR):
        falling.append(falling[-1] * ((2 * k - 1) ** 2 - 4 * n * n) / (8 * k))
    far = _polynomial(falling, 1 / size) / (_ROOT_2 * _ROOT_PI * sqrt(size))
    if is_scaled:
        y = where(size < _BESSEL_FAR, near * exp(-size), far)
    else:
        y = where(size < _BESSEL_FAR, near, far * exp(size))
    return where(x < 0, -y, y) if n % 2 else y


@_bessel_i.backward
def _from_the_neighbours(grad: Tensor, x: Tensor, n: int, is_scaled: bool) -> Tensor:
    slope = (_bessel_i(x, abs(n - 1), is_scaled) + _bessel_i(x, n + 1, is_scaled)) / 2
    return grad * (slope - sign(x) * _bessel_i(x, n, True) if is_scaled else slope)
