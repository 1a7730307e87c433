"""Pointwise functions. They broadcast, and promote their operands to one dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from numpy.typing import DTypeLike

from pullback.ir import Composite, Operand, Tensor, as_tensor
from pullback.ir.tensor import elementwise
from pullback.ops.halves import in_float32

__all__ = [
    "abs",
    "add",
    "arctan",
    "cast",
    "ceil",
    "clip",
    "cos",
    "divide",
    "erf",
    "exp",
    "expm1",
    "floor",
    "gelu",
    "isnan",
    "leaky_relu",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "power",
    "relu",
    "round",
    "rsqrt",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "sqrt",
    "square",
    "stop_gradient",
    "subtract",
    "tanh",
    "where",
]

Unary: TypeAlias = Callable[[Tensor], Tensor]


def _unary(name: str, meaning: str) -> Callable[[Operand], Tensor]:
    return _documented(lambda x: elementwise(name, x), name, meaning)


def _binary(name: str, meaning: str) -> Callable[[Operand, Operand], Tensor]:
    return _documented(lambda a, b: elementwise(name, a, b), name, meaning)


def _documented(function: Callable[..., Tensor], name: str, meaning: str) -> Callable[..., Tensor]:
    function.__name__, function.__qualname__, function.__doc__ = name, name, meaning
    return function


abs = _unary("abs", "|x|.")
arctan = _unary("arctan", "The inverse tangent, in radians.")
ceil = _unary("ceil", "Round up to a whole number.")
cos = _unary("cos", "The cosine of an angle in radians.")
erf = _unary("erf", "The error function.")
exp = _unary("exp", "eˣ.")
expm1 = _unary("expm1", "eˣ − 1, accurate near zero.")
floor = _unary("floor", "Round down to a whole number.")
isnan = _unary("isnan", "Whether x is NaN.")
log = _unary("log", "The natural logarithm.")
log1p = _unary("log1p", "log(1 + x), accurate near zero.")
negative = _unary("negative", "−x.")
relu = _unary("relu", "max(x, 0), with a gradient of zero at zero.")
round = _unary("round", "The nearest whole number. Halves go to the even one.")
sigmoid = _unary("sigmoid", "1 / (1 + e⁻ˣ).")
sign = _unary("sign", "−1, 0 or 1.")
sin = _unary("sin", "The sine of an angle in radians.")
sqrt = _unary("sqrt", "√x.")
stop_gradient = _unary("stop_gradient", "x itself, but a constant to differentiation.")
tanh = _unary("tanh", "The hyperbolic tangent.")

add = _binary("add", "a + b.")
divide = _binary("divide", "a / b, as floats.")
maximum = _binary("maximum", "The greater of two. NaN wins, and a tie splits the gradient.")
minimum = _binary("minimum", "The lesser of two. NaN wins, and a tie splits the gradient.")
multiply = _binary("multiply", "a · b.")
power = _binary("power", "aᵇ, as floats.")
subtract = _binary("subtract", "a − b.")


def with_slope(value: Unary, slope: Unary) -> Unary:
    """For a formula whose own derivative would cancel or overflow where the function's does not."""
    function = Composite(value)
    function.backward(lambda grad, x: grad * slope(x))
    return function


@Composite
def with_gradient_of(value: Tensor, other: Tensor) -> Tensor:
    return value


with_gradient_of.backward(lambda grad, value, other: (None, grad))


def cast(x: Operand, dtype: DTypeLike) -> Tensor:
    """Convert to `dtype`. A float is cut towards zero for an integer, and rounded for a float."""
    return as_tensor(x, dtype)


def as_float64(x: Tensor) -> Tensor:
    """For a formula whose steps leave float32's range or digits where its result does not."""
    return x.astype("float64") if x.type.is_float else x


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Tensor:
    """`if_true` where the condition holds, and `if_false` elsewhere."""
    return as_tensor(condition).select(if_true, if_false)


def square(x: Operand) -> Tensor:
    """x²."""
    return multiply(x, x)


@in_float32
def rsqrt(x: Operand) -> Tensor:
    """1 / √x."""
    return 1 / sqrt(x)


def clip(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    """Limit x to [low, high]. As in torch, the gradient passes at the limits themselves."""
    x = as_tensor(x)
    if low is not None:
        x = where(x < low, low, x)
    if high is not None:
        x = where(x > high, high, x)
    return x


def clip_flat(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    """As `clip`, but no gradient passes at the limits themselves."""
    x = x if low is None else where(x <= low, low, x)
    return x if high is None else where(x >= high, high, x)


def trunc(x: Tensor) -> Tensor:
    return where(x < 0, ceil(x), floor(x)) if x.type.is_float else x


def divide_toward_zero(a: Tensor, b: Tensor) -> Tensor:
    if a.type.is_float:
        return trunc(a / b)
    return a // b + ((a % b != 0) & ((a < 0) != (b < 0))).astype(a.dtype)


def root(x: Tensor, degree: float) -> Tensor:
    return x if degree == 1 else flat_power(x, 1 / degree)


def flat_power(x: Tensor, exponent: float) -> Tensor:
    """With a gradient of zero at zero, as torch's norms have."""
    safe = where(x == 0, 1, x)
    at_zero = 0 if exponent > 0 else math.inf
    return where(x == 0, at_zero, sqrt(safe) if exponent == 0.5 else safe**exponent)


def lerp(start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """From the nearer end, so that the other one leaves no rounding error at 0 and 1."""
    weight = as_tensor(weight, start.dtype)
    is_near = abs(weight) < 0.5
    return where(is_near, start, end) + where(is_near, weight, weight - 1) * (end - start)


def leaky_relu(x: Operand, slope: float = 0.01) -> Tensor:
    """x where it is positive, and `slope * x` elsewhere."""
    x = as_tensor(x)
    return where(x > 0, x, x * slope)


def prelu(x: Tensor, slope: Tensor) -> Tensor:
    """The choice is between the factors, so that no unused product spoils a gradient."""
    return x * where(x > 0, 1, slope)


def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    # Masking the argument too keeps an overflow in the unused branch out of the gradient.
    negative = alpha * expm1(where(x > 0, 0, x) * input_scale)
    return scale * where(x > 0, x, negative)


@in_float32
def silu(x: Operand) -> Tensor:
    """`x * sigmoid(x)`."""
    return _silu(as_tensor(x))


_silu = with_slope(lambda x: sigmoid(x) * x, lambda x: sigmoid(x) * (1 + x * (1 - sigmoid(x))))


def _mish_gate(x: Tensor) -> Tensor:
    # From 40 on it rounds to 1. An overflow would spoil the second derivative.
    return tanh(log1p(exp(clip(x, high=40))))


mish = with_slope(
    lambda x: x * _mish_gate(x), lambda x: _mish_gate(x) + x * sigmoid(x) * (1 - _mish_gate(x) ** 2)
)


@in_float32
def gelu(x: Operand, approximate: bool = False) -> Tensor:
    """x times the normal distribution function of x, or if `approximate`, its formula with tanh."""
    x = as_tensor(x)
    if approximate:
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))
