"""Arithmetic, comparisons and activations. At a kink, each has the gradient that torch picks."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import torch

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import arithmetic, rule
from pullback.ir import Operand, Tensor, TensorType, as_tensor
from pullback.ir.tensor import promote
from pullback.ir.types import kind
from pullback.ops.pointwise import clip_flat, elu, lerp, mish, prelu


def _comparison(name: str) -> None:
    @rule(f"{name}.Tensor {name}.Scalar")
    def _(out: TensorType, a: Tensor, b: Operand) -> Tensor:
        if (
            isinstance(b, Tensor)
            and kind(a.dtype) == kind(b.dtype)
            and bool(a.ndim) != bool(b.ndim)
        ):
            # In torch, a tensor without axes does not widen one with axes.
            dtype = a.dtype if a.ndim else b.dtype
            a, b = a.astype(dtype), b.astype(dtype)
        elif type(b) is int and kind(a.dtype) in "iu":
            b = as_tensor(b, "int64").astype(a.dtype)  # It wraps around.
        result: Tensor = getattr(operator, name)(a, b)
        return result.astype(out.dtype)  # as `gt_` needs it


def _scaled(x: Operand, alpha: Operand) -> Operand:
    return x if isinstance(alpha, int | float) and alpha == 1 else operator.mul(alpha, x)


def _add(a: Tensor, b: Operand, alpha: Operand) -> Tensor:
    return a | (as_tensor(b) & bool(alpha)) if a.dtype == bool else a + _scaled(b, alpha)


def _power(x: Operand, exponent: Operand) -> Tensor:
    like = next(y for y in (x, exponent) if isinstance(y, Tensor))
    if not like.type.is_float and not (type(exponent) is int and 1 <= exponent <= 4):
        return _whole_power(as_tensor(x, like.dtype), as_tensor(exponent, like.dtype))
    if not isinstance(x, Tensor):
        return ops.power(x, exponent)
    if type(exponent) is float and abs(exponent) == 0.5:
        return ops.sqrt(x) if exponent > 0 else ops.rsqrt(x)
    # Small whole exponents become products, which they do only as ints.
    return x ** (int(exponent) if type(exponent) is float and exponent.is_integer() else exponent)


def _whole_power(x: Tensor, exponent: Tensor) -> Tensor:
    """By squaring, for each bit of the exponent. With a negative one, only ±1 do not give 0."""
    y = ops.where((exponent < 0) & (abs(x) != 1), 0, ops.ones_like(exponent))
    for bit in range(8 * exponent.dtype.itemsize):
        y, x = ops.where(((exponent >> bit) & 1) == 1, y * x, y), x * x
    return y


def _clamping(form: str) -> None:
    # The overload tells what the limits were, since a number that changes arrives as a tensor too.
    clamp = functools.partial(_clamp, form == ".Tensor")
    arithmetic(f"clamp{form} clamp_min{form}", clamp)
    arithmetic(f"clamp_max{form}", lambda x, high: clamp(x, None, high))


def _clamp(by_tensors: bool, x: Tensor, low: Operand | None, high: Operand | None = None) -> Tensor:
    slope = _slope_at_limits(by_tensors)
    if slope == 0.5:
        x = x if low is None else ops.maximum(x, low)
        return x if high is None else ops.minimum(x, high)
    y = ops.clip(x, low, high) if slope else clip_flat(x, low, high)
    if not y.type.is_float:
        return y
    # A NaN on any side is the result, and passes no gradient.
    sides = (ops.isnan(side) for side in (x, low, high) if side is not None)
    return ops.where(functools.reduce(operator.or_, sides), math.nan, y)


@functools.cache
def _slope_at_limits(are_tensors: bool) -> float:
    """Releases of torch disagree on whether it is 0, ½ or 1, so ask the one that is installed."""
    with torch.inference_mode(False):
        x = torch.zeros((), device="cpu", requires_grad=True)
        y = x.clamp(min=x.detach()) if are_tensors else x.clamp(min=0)
        return float(torch.autograd.grad(y, x)[0])


def _hardsigmoid(x: Tensor) -> Tensor:
    return clip_flat(x + 3, 0, 6) / 6


def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    is_linear = x * beta > threshold
    return ops.where(is_linear, x, ops.log1p(ops.exp(ops.where(is_linear, 0, x * beta))) / beta)


def _shrink(x: Tensor, width: float, inwards: float) -> Tensor:
    return ops.where(abs(x) <= width, 0, x - ops.sign(x) * inwards)


def _logical(name: str, function: Callable[..., Tensor]) -> None:
    @rule(f"logical_{name}")
    def _(out: TensorType, *operands: Tensor) -> Tensor:
        return function(*(x.astype(bool) for x in operands)).astype(out.dtype)

    forms = ("", ".Tensor", ".Scalar", ".Scalar_Tensor")
    arithmetic(" ".join(f"bitwise_{name}{form}" for form in forms), function)


def _shift(side: str, name: str) -> None:
    forms = (f"bitwise_{side}_shift.{x}" for x in ("Tensor", "Tensor_Scalar", "Scalar_Tensor"))
    overloads = f"__{name}__.Tensor __{name}__.Scalar {' '.join(forms)}"
    arithmetic(overloads, lambda a, b: getattr(operator, name)(*promote(a, b)))


def _rounding(name: str) -> None:
    arithmetic(name, lambda x: x.map(name) if x.type.is_float else x)


_NAMESAKES = "abs cos erf exp expm1 log log1p maximum minimum rsqrt sin sqrt"
_ACTIVATIONS = "leaky_relu log_sigmoid relu sigmoid silu tanh"
for _name in f"{_NAMESAKES} {_ACTIVATIONS}".split():
    arithmetic(_name, getattr(ops, _name))
for _name in ("ceil", "floor", "round"):
    _rounding(_name)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _comparison(_name)

arithmetic("add.Tensor add.Scalar", _add)
arithmetic("sub.Tensor sub.Scalar", lambda a, b, alpha: a - _scaled(b, alpha))
arithmetic("rsub.Tensor rsub.Scalar", lambda a, b, alpha: b - _scaled(a, alpha))
arithmetic("mul.Tensor mul.Scalar", lambda a, b: a & b if a.dtype == bool else a * b)
arithmetic("neg", ops.negative)
arithmetic("reciprocal", lambda x: 1 / x)
arithmetic("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", _power)
arithmetic("lerp.Scalar lerp.Tensor", lerp)
arithmetic("addcmul", lambda x, a, b, value: x + _scaled(a, value) * b)
arithmetic("addcdiv", lambda x, a, b, value: x + _scaled(a, value) / b)
arithmetic("prims::fma", lambda a, b, c: a * b + c)
_clamping("")
_clamping(".Tensor")
arithmetic("sign sgn", lambda x: x if x.dtype == bool else ops.where(ops.isnan(x), 0, ops.sign(x)))
_shift("left", "lshift")
_shift("right", "rshift")
_logical("not", operator.invert)
_logical("and", operator.and_)
_logical("or", operator.or_)
_logical("xor", operator.xor)

arithmetic("_prelu_kernel", prelu)
arithmetic("threshold", lambda x, threshold, value: ops.where(x <= threshold, value, x))
arithmetic("hardtanh", clip_flat)
# Unlike hardswish, it passes no gradient at NaN.
arithmetic("hardsigmoid", lambda x: _hardsigmoid(ops.where(ops.isnan(x), ops.stop_gradient(x), x)))
arithmetic("hardswish", lambda x: x * _hardsigmoid(x))
arithmetic("hardshrink", lambda x, width: _shrink(x, width, 0))
arithmetic("softshrink", lambda x, width: _shrink(x, width, width))
arithmetic("elu", elu)
arithmetic("celu", lambda x, alpha: elu(x, alpha, 1, 1 / alpha))
arithmetic("softplus", _softplus)
arithmetic("mish", mish)
arithmetic("gelu", lambda x, approximate: ops.gelu(x, approximate == "tanh"))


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
