"""Pointwise functions. They broadcast, and promote their operands to one dtype."""

from __future__ import annotations

import math
from collections.abc import Callable

from numpy.typing import DTypeLike

from pullback.ir import Operand, Tensor, as_tensor
from pullback.ir.tensor import elementwise


def _unary(name: str) -> Callable[[Operand], Tensor]:
    def function(x: Operand) -> Tensor:
        return elementwise(name, x)

    function.__name__ = function.__qualname__ = name
    return function


def _binary(name: str) -> Callable[[Operand, Operand], Tensor]:
    def function(a: Operand, b: Operand) -> Tensor:
        return elementwise(name, a, b)

    function.__name__ = function.__qualname__ = name
    return function


abs = _unary("abs")
arctan = _unary("arctan")
ceil = _unary("ceil")
cos = _unary("cos")
erf = _unary("erf")
exp = _unary("exp")
expm1 = _unary("expm1")
floor = _unary("floor")
isnan = _unary("isnan")
log = _unary("log")
log1p = _unary("log1p")
negative = _unary("negative")
relu = _unary("relu")
round = _unary("round")
sigmoid = _unary("sigmoid")
sign = _unary("sign")
sin = _unary("sin")
sqrt = _unary("sqrt")
stop_gradient = _unary("stop_gradient")
tanh = _unary("tanh")

add = _binary("add")
divide = _binary("divide")
maximum = _binary("maximum")
minimum = _binary("minimum")
multiply = _binary("multiply")
power = _binary("power")
subtract = _binary("subtract")


def cast(x: Operand, dtype: DTypeLike) -> Tensor:
    return as_tensor(x, dtype)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Tensor:
    return as_tensor(condition).select(if_true, if_false)


def square(x: Operand) -> Tensor:
    return multiply(x, x)


def rsqrt(x: Operand) -> Tensor:
    return 1 / sqrt(x)


def clip(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    """Limit x to [low, high]. As in torch, the gradient passes at the limits themselves."""
    x = as_tensor(x)
    if low is not None:
        x = where(x < low, low, x)
    if high is not None:
        x = where(x > high, high, x)
    return x


def leaky_relu(x: Operand, slope: float = 0.01) -> Tensor:
    x = as_tensor(x)
    return where(x > 0, x, x * slope)


def silu(x: Operand) -> Tensor:
    return sigmoid(x) * x


def gelu(x: Operand, approximate: bool = False) -> Tensor:
    x = as_tensor(x)
    if approximate:
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))
