"""The hyperbolic functions, finite wherever their values are."""

from __future__ import annotations

import math

from pullback.ir import Tensor
from pullback.ops.pointwise import Unary, abs, exp, expm1, log, log1p, sqrt, where, with_slope

# From here on, 1 is lost beside x², and e⁻ˣ beside eˣ.
_LARGE, _LARGE_EXPONENT = 2.0**28, 20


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


cosh: Unary = with_slope(_cosh, lambda x: sinh(x))
sinh: Unary = with_slope(_sinh, cosh)
asinh = with_slope(_asinh, lambda x: _inverse_root(x, 1 + x * x))
acosh = with_slope(_acosh, lambda x: _inverse_root(x, (x - 1) * (x + 1)))
atanh = with_slope(_atanh, lambda x: 1 / ((1 - x) * (1 + x)))
