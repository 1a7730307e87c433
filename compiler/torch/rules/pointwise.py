"""Arithmetic, comparisons and activations. At a kink, each has the gradient that torch picks."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from pullback import ops
from pullback.compiler.torch.rules.table import rule
from pullback.ir import Operand, Tensor, TensorType, as_tensor
from pullback.ir.errors import UnsupportedError


def _arithmetic(overloads: str, function: Callable[..., Tensor]) -> None:
    """An operator that computes in the dtype of its result."""

    @rule(overloads)
    def _(out: TensorType, *arguments: Any) -> Tensor:
        return function(
            *(as_tensor(x, out.dtype) if isinstance(x, Tensor) else x for x in arguments)
        )


def _comparison(name: str) -> None:
    @rule(f"{name}.Tensor {name}.Scalar")
    def _(out: TensorType, a: Tensor, b: Operand) -> Tensor:
        if (
            isinstance(b, Tensor)
            and a.dtype.kind == b.dtype.kind
            and (a.ndim == 0) != (b.ndim == 0)
        ):
            # In torch, a tensor without axes does not widen one with axes.
            dtype = a.dtype if a.ndim else b.dtype
            a, b = a.astype(dtype), b.astype(dtype)
        result: Tensor = getattr(operator, name)(a, b)
        return result


def _scaled(x: Operand, alpha: Operand) -> Operand:
    return x if isinstance(alpha, int | float) and alpha == 1 else operator.mul(alpha, x)


def _power(x: Tensor, exponent: Operand) -> Tensor:
    """Small whole exponents become products, which they do only as ints."""
    return x ** (int(exponent) if type(exponent) is float and exponent.is_integer() else exponent)


def _divide(a: Tensor, b: Operand, rounding: str | None = None) -> Tensor:
    if rounding is None:
        return a / b
    if rounding == "floor" and not a.type.is_float:
        return a // b
    raise UnsupportedError(f"with rounding_mode={rounding!r} on {a.dtype}")


def _clamp(x: Tensor, low: Operand | None, high: Operand | None = None) -> Tensor:
    slope = _slope_at_limits(isinstance(low, Tensor) or isinstance(high, Tensor))
    if slope == 1:
        return ops.clip(x, low, high)
    if slope == 0:
        return _hardtanh(x, low, high)
    x = x if low is None else ops.maximum(x, low)
    return x if high is None else ops.minimum(x, high)


@functools.cache
def _slope_at_limits(are_tensors: bool) -> float:
    """Releases of torch disagree on whether it is 0, ½ or 1, so ask the one that is installed."""
    with torch.inference_mode(False):
        x = torch.zeros((), device="cpu", requires_grad=True)
        y = x.clamp(min=x.detach()) if are_tensors else x.clamp(min=0)
        return float(torch.autograd.grad(y, x)[0])


def _hardtanh(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    """It passes no gradient at the limits themselves."""
    x = x if low is None else ops.where(x <= low, low, x)
    return x if high is None else ops.where(x >= high, high, x)


def _hardsigmoid(x: Tensor) -> Tensor:
    return _hardtanh(x + 3, 0, 6) / 6


def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    # Masking the argument too keeps an overflow in the unused branch out of the gradient.
    negative = alpha * ops.expm1(ops.where(x > 0, 0, x) * input_scale)
    return scale * ops.where(x > 0, x, negative)


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    is_linear = x * beta > threshold
    return ops.where(is_linear, x, ops.log1p(ops.exp(ops.where(is_linear, 0, x * beta))) / beta)


def _xlogy(x: Tensor, y: Tensor) -> Tensor:
    return x * ops.log(ops.where((x == 0) & (y <= 0), 1, y))


def _namesakes(names: str) -> None:
    for name in names.split():
        _arithmetic(name, getattr(ops, name))


_namesakes("abs ceil cos erf exp expm1 floor log log1p maximum minimum round rsqrt sign sin sqrt")
_namesakes("leaky_relu log_sigmoid relu sigmoid silu tanh")
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _comparison(_name)

_arithmetic("add.Tensor add.Scalar", lambda a, b, alpha: a + _scaled(b, alpha))
_arithmetic("sub.Tensor sub.Scalar", lambda a, b, alpha: a - _scaled(b, alpha))
_arithmetic("rsub.Tensor rsub.Scalar", lambda a, b, alpha: b - _scaled(a, alpha))
_arithmetic("mul.Tensor mul.Scalar", ops.multiply)
_arithmetic("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode", _divide)
_arithmetic("floor_divide", lambda a, b: _divide(a, b, "floor"))
_arithmetic("neg", ops.negative)
_arithmetic("reciprocal", lambda x: 1 / x)
_arithmetic("pow.Tensor_Scalar pow.Tensor_Tensor", _power)
_arithmetic("pow.Scalar", ops.power)
_arithmetic("log2", lambda x: ops.log(x) / math.log(2))
_arithmetic("log10", lambda x: ops.log(x) / math.log(10))
_arithmetic("xlogy.Tensor", _xlogy)
_arithmetic("lerp.Scalar lerp.Tensor", lambda a, b, weight: a + weight * (b - a))
_arithmetic("addcmul", lambda x, a, b, value: x + _scaled(a * b, value))
_arithmetic("addcdiv", lambda x, a, b, value: x + _scaled(a / b, value))
_arithmetic("clamp clamp.Tensor clamp_min clamp_min.Tensor", _clamp)
_arithmetic("clamp_max clamp_max.Tensor", lambda x, high: _clamp(x, None, high))
_arithmetic("logical_not bitwise_not", operator.invert)
_arithmetic("logical_and bitwise_and.Tensor", operator.and_)
_arithmetic("logical_or bitwise_or.Tensor", operator.or_)

_arithmetic("_prelu_kernel", lambda x, slope: ops.where(x > 0, x, x * slope))
_arithmetic("threshold", lambda x, threshold, value: ops.where(x <= threshold, value, x))
_arithmetic("hardtanh", _hardtanh)
_arithmetic("hardsigmoid", _hardsigmoid)
_arithmetic("hardswish", lambda x: x * _hardsigmoid(x))
_arithmetic("elu", _elu)
_arithmetic("celu", lambda x, alpha: _elu(x, alpha, 1, 1 / alpha))
_arithmetic("softplus", _softplus)
_arithmetic("mish", lambda x: x * ops.tanh(_softplus(x, threshold=40)))
_arithmetic("gelu", lambda x, approximate: ops.gelu(x, approximate == "tanh"))


@rule("isnan")
def _isnan(out: TensorType, x: Tensor) -> Tensor:
    return ops.isnan(x)


@rule("where.self")
def _where(out: TensorType, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return ops.where(condition, a.astype(out.dtype), b.astype(out.dtype))


@rule("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(out: TensorType, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return ops.where(mask, as_tensor(value, out.dtype), x)


@rule("glu")
def _glu(out: TensorType, x: Tensor, axis: int) -> Tensor:
    rows, half = ops.moveaxis(x, axis, 0), out.shape[axis]
    return ops.moveaxis(rows[:half] * ops.sigmoid(rows[half:]), 0, axis)
