"""Pointwise functions. They broadcast, and promote their operands to one dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from numpy.typing import DTypeLike

from pullback.ir import Composite, Operand, Tensor, as_tensor
from pullback.ir.tensor import elementwise

Unary: TypeAlias = Callable[[Tensor], Tensor]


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


def with_slope(value: Unary, slope: Unary) -> Unary:
    """For a formula whose own derivative would cancel or overflow where the function's does not."""
    function = Composite(value)
    function.backward(lambda grad, x: grad * slope(x))
    return function


def cast(x: Operand, dtype: DTypeLike) -> Tensor:
    return as_tensor(x, dtype)


def widened(x: Tensor) -> Tensor:
    """For a formula whose steps leave float32's range or digits where its result does not."""
    return x.astype("float64") if x.type.is_float else x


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


def lerp(start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """From the nearer end, so that the other one leaves no rounding error at 0 and 1."""
    weight = as_tensor(weight, start.dtype)
    is_near = abs(weight) < 0.5
    return where(is_near, start, end) + where(is_near, weight, weight - 1) * (end - start)


def leaky_relu(x: Operand, slope: float = 0.01) -> Tensor:
    x = as_tensor(x)
    return where(x > 0, x, x * slope)


def prelu(x: Tensor, slope: Tensor) -> Tensor:
    """The choice is between the factors, so that no unused product spoils a gradient."""
    return x * where(x > 0, 1, slope)


def silu(x: Operand) -> Tensor:
    return _silu(as_tensor(x))


_silu = with_slope(lambda x: sigmoid(x) * x, lambda x: sigmoid(x) * (1 + x * (1 - sigmoid(x))))


def _mish_gate(x: Tensor) -> Tensor:
    # From 40 on it rounds to 1. An overflow would spoil the second derivative.
    return tanh(log1p(exp(clip(x, high=40))))


mish = with_slope(
    lambda x: x * _mish_gate(x), lambda x: _mish_gate(x) + x * sigmoid(x) * (1 - _mish_gate(x) ** 2)
)


def gelu(x: Operand, approximate: bool = False) -> Tensor:
    x = as_tensor(x)
    if approximate:
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))
