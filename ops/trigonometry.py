"""The circular and hyperbolic functions that the IR lacks, finite wherever their values are."""

from __future__ import annotations

import math

from pullback.ir import Composite, Operand, Tensor, as_tensor
from pullback.ops.pointwise import Unary, arctan, exp, expm1, log, log1p, sqrt, where, with_slope

# From here on, 1 is lost beside x², and e⁻ˣ beside eˣ.
_LARGE, _LARGE_EXPONENT = 2.0**28, 20


def is_negative(x: Tensor) -> Tensor:
    """Also −0."""
    return (x < 0) | (1 / x < 0) if x.type.is_float else x < 0


def copysign(x: Tensor, sign: Operand) -> Tensor:
    return where(is_negative(as_tensor(sign, x.dtype)), -abs(x), abs(x))


@Composite
def arctan2(y: Tensor, x: Tensor) -> Tensor:
    is_diagonal = (abs(x) == abs(y)) & (y != 0)
    slope = where(is_diagonal, 1, where((y == 0) & (x == 0), 0, abs(y / x)))
    turn = arctan(slope)
    return copysign(where(is_negative(x), math.pi - turn, turn), y)


@arctan2.backward
def _along_the_circle(grad: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    square = x * x + y * y
    scaled = where(square == 0, 0, grad / square)
    return scaled * x, -scaled * y


def _cosine_of(sine: Tensor) -> Tensor:
    return sqrt((1 - sine) * (1 + sine))


def tan(x: Tensor) -> Tensor:
    return x.map("sin") / x.map("cos")


def _cosh(x: Tensor) -> Tensor:
    # eˣ overflows a little before half of it does.
    root = exp(abs(x) / 2)
    return root / 2 * root + 0.5 / root / root


def _sinh(x: Tensor) -> Tensor:
    far = where(x < 0, -_cosh(x), _cosh(x))
    return where(abs(x) > _LARGE_EXPONENT, far, (expm1(x) - expm1(-x)) / 2)


def _asinh(x: Tensor) -> Tensor:
    size = abs(x)
    y = _unless_large(size, log1p(size + size * size / (1 + sqrt(1 + size * size))))
    return where(x < 0, -y, y)


def _acosh(x: Tensor) -> Tensor:
    return _unless_large(x, log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


def _atanh(x: Tensor) -> Tensor:
    return (log1p(x) - log1p(-x)) / 2


def _unless_large(x: Tensor, y: Tensor) -> Tensor:
    return where(x > _LARGE, log(x) + math.log(2), y)


def _inverse_root(x: Tensor, square: Tensor) -> Tensor:
    """Of a square that is nearly x² when x is large."""
    return 1 / where(abs(x) > _LARGE, abs(x), sqrt(square))


asin = with_slope(lambda x: arctan2(x, _cosine_of(x)), lambda x: 1 / _cosine_of(x))
acos = with_slope(lambda x: arctan2(_cosine_of(x), x), lambda x: -1 / _cosine_of(x))
cosh: Unary = with_slope(_cosh, lambda x: sinh(x))
sinh: Unary = with_slope(_sinh, cosh)
asinh = with_slope(_asinh, lambda x: _inverse_root(x, 1 + x * x))
acosh = with_slope(_acosh, lambda x: _inverse_root(x, (x - 1) * (x + 1)))
atanh = with_slope(_atanh, lambda x: 1 / ((1 - x) * (1 + x)))
