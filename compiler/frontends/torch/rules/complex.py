"""Operators that take or return complex numbers, which a storage holds as pairs of reals.

These have a table of their own, so no rule can mistake pairs for real numbers. A rule here gets
each complex tensor as a `Complex`, and the type of one part of a complex result.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from pullback import ops
from pullback.compiler.frontends.torch.rules.movement import VIEWS
from pullback.compiler.frontends.torch.rules.table import RULES, R, Rule, arithmetic, with_an_axis
from pullback.compiler.transforms.autodiff import rerouted
from pullback.ir import Tensor, TensorType, as_tensor
from pullback.ir.errors import DTypeError, UnsupportedError
from pullback.ir.tensor import broadcast
from pullback.ops import complex as cx
from pullback.ops.complex import Complex, Number
from pullback.ops.pointwise import root, with_gradient_of

COMPLEX_RULES: dict[str, Rule] = {}


def complex_rule(overloads: str) -> Callable[[R], R]:
    def register(function: R) -> R:
        COMPLEX_RULES.update({f"aten::{name}": function for name in overloads.split()})
        return function

    return register


def _direct(overloads: str, function: Callable[..., Any]) -> None:
    complex_rule(overloads)(lambda out, *arguments: function(*arguments))


def _arithmetic(overloads: str, function: Callable[..., Any]) -> None:
    """Its first argument becomes complex, and all tensors get the result's precision."""

    @complex_rule(overloads)
    def _(out: TensorType, first: Number, *rest: Any) -> Any:
        return function(Complex.of(first, out.dtype), *(_cast(x, out) for x in rest))


def _cast(x: Any, out: TensorType) -> Any:
    if isinstance(x, Complex):
        return Complex.of(x, out.dtype)
    return x.astype(out.dtype) if isinstance(x, Tensor) else x


def _part(x: Any, name: str) -> Any:
    if isinstance(x, list | tuple):
        return [_part(item, name) for item in x]
    if isinstance(x, Complex | complex):
        return getattr(x, name)
    if name == "real" or x is None:
        return x
    return ops.zeros_like(x) if isinstance(x, Tensor) else 0


def _by_parts(overloads: str, *values: int) -> None:
    """An operator that is real and linear in the arguments at those positions, taken together."""

    def apply(name: str, out: Any, *arguments: Any) -> Any:
        if any(isinstance(x, complex) and i not in values for i, x in enumerate(arguments)):
            raise UnsupportedError("with a complex factor")

        def part(which: str) -> Any:
            given = (_part(x, which if i in values else "real") for i, x in enumerate(arguments))
            return RULES[f"aten::{name}"](out, *given)

        real, imag = part("real"), part("imag")
        return Complex(real, imag) if isinstance(real, Tensor) else list(map(Complex, real, imag))

    for name in overloads.split():
        complex_rule(name)(functools.partial(apply, name))


def _of_real_numbers(name: str, out: TensorType, *arguments: Any) -> Tensor:
    if any(isinstance(x, complex) for x in arguments):
        raise UnsupportedError("of complex numbers")
    result: Tensor = RULES[f"aten::{name}"](out, *_part(arguments, "real"))
    return result


def alone(part: Tensor, other: Tensor) -> Tensor:
    """What only the other part depends on gets a gradient of zeros, and so still decays."""
    return rerouted(part, part, other)


# Movement, indexing and sums

for _view in VIEWS.split():
    _name, _dot, _overload = _view.partition(".")
    _by_parts(f"{_view} {_name}_copy{_dot}{_overload}", 0)
_by_parts("_unsafe_view as_strided clone _to_copy lift_fresh_copy detach neg", 0)
_by_parts("unsafe_split.Tensor unsafe_split_with_sizes cat stack block_diag", 0)
_by_parts("flip roll rot90 repeat tril triu diag_embed pixel_shuffle pixel_unshuffle", 0)
_by_parts("index.Tensor index_select gather take masked_select scalar_tensor", 0)
_by_parts("sum sum.dim_IntList mean mean.dim cumsum trace", 0)
_by_parts(" ".join(f"{x}_pad{n}d" for x in ("reflection", "replication") for n in (1, 2, 3)), 0)
_by_parts("copy fill.Scalar fill.Tensor fill_diagonal full_like", 0, 1)
_by_parts("slice_scatter select_scatter diagonal_scatter", 0, 1)
_by_parts("masked_fill.Scalar masked_fill.Tensor masked_scatter index_put put", 0, 2)
_by_parts("constant_pad_nd new_full", 0, 2)
_by_parts("pad scatter.src scatter.value scatter_add index_add index_copy", 0, 3)
_by_parts("index_fill.int_Scalar index_fill.int_Tensor", 0, 3)
_by_parts("full", 1)
_by_parts("where.self", 1, 2)

_NEW = "zeros zeros_like new_zeros zero ones ones_like new_ones eye eye.m linspace"
for _name in f"{_NEW} empty.memory_format empty_like new_empty".split():
    complex_rule(_name)(functools.partial(_of_real_numbers, _name))


def _drawn(name: str, spread: float, key: Tensor, out: TensorType, *arguments: Any) -> Complex:
    pairs = RULES[f"aten::{name}"](key, out.with_shape((2, *out.shape)), *arguments)
    return Complex(*(pairs * spread))


for _name, _spread in ("rand", 1.0), ("randn", math.sqrt(0.5)):
    complex_rule(f"{_name} {_name}_like")(functools.partial(_drawn, _name, _spread))

# Parts

# Of real numbers too. `_neg_view` is the imaginary part of a conjugate.
arithmetic("angle", lambda x: ops.where(ops.isnan(x), math.nan, math.pi * (x < 0).astype(x.dtype)))
arithmetic("_neg_view", ops.negative)

_direct("view_as_complex", Complex.from_pairs)
_direct("view_as_real", lambda z: z.pairs)
_direct("complex", lambda real, imag: Complex(*broadcast(real, imag)))
# torch's gradient takes the length for a magnitude, even if it is negative.
_direct("polar", lambda length, turn: cx.polar(with_gradient_of(length, abs(length)), turn))
_direct("real", lambda z: alone(z.real, z.imag))
_direct("imag", lambda z: alone(z.imag, z.real))
_direct("_conj _conj_physical conj_physical", Complex.conj)
_direct("abs", cx.magnitude)
_direct("angle", cx.angle)
_direct("sgn", cx.direction)
_direct("isnan", lambda z: ops.isnan(z.real) | ops.isnan(z.imag))
_direct("isinf", lambda z: (abs(z.real) == math.inf) | (abs(z.imag) == math.inf))


@complex_rule("eq.Tensor eq.Scalar")
def _equal(out: TensorType, a: Number, b: Number) -> Tensor:
    equal = functools.partial(RULES["aten::eq.Tensor"], out)
    real, imag = (equal(_part(a, name), _part(b, name)) for name in ("real", "imag"))
    return as_tensor(real & imag)


complex_rule("ne.Tensor ne.Scalar")(lambda out, a, b: ~_equal(out, a, b))

# Arithmetic


def _scaled(x: Any, alpha: Any) -> Any:
    if isinstance(alpha, int | float) and alpha == 1:
        return x
    is_mixed = isinstance(x, Tensor) and isinstance(alpha, complex)
    return (Complex.of(x, x.dtype) if is_mixed else x) * alpha


def _power(z: Complex, exponent: Number) -> Complex:
    if isinstance(exponent, int | float) and abs(exponent) in (0.5, 1, 2, 3, 4):
        times = int(abs(exponent))
        y = functools.reduce(operator.mul, [z] * times) if times else cx.sqrt(z)
        return y if exponent > 0 else 1 / y
    return cx.power(z, Complex.of(exponent, z.real.dtype))


def _turned(z: Complex) -> Complex:
    """i·z."""
    return Complex(-z.imag, z.real)


@complex_rule("mul.Tensor mul.Scalar")
def _multiply(out: TensorType, a: Number, b: Number) -> Complex:
    a, b = (b, a) if isinstance(b, Complex) and not isinstance(a, Complex) else (a, b)
    return Complex.of(a, out.dtype) * _cast(b, out)  # type: ignore[no-any-return]


_arithmetic("add.Tensor add.Scalar", lambda a, b, alpha: a + _scaled(b, alpha))
_arithmetic("sub.Tensor sub.Scalar", lambda a, b, alpha: a - _scaled(b, alpha))
_arithmetic("rsub.Tensor rsub.Scalar", lambda a, b, alpha: -_scaled(a, alpha) + b)
_arithmetic("div.Tensor div.Scalar", operator.truediv)
_arithmetic("reciprocal", lambda z: 1 / z)
_arithmetic("addcmul", lambda z, a, b, value: z + Complex.of(a, z.real.dtype) * value * b)
_arithmetic("addcdiv", lambda z, a, b, value: z + Complex.of(a, z.real.dtype) * value / b)
_arithmetic("lerp.Scalar lerp.Tensor", lambda a, b, weight: a + (b - a) * weight)
_arithmetic("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", _power)
_arithmetic("rsqrt", lambda z: 1 / cx.sqrt(z))
_arithmetic("cos", lambda z: cx.cosh(_turned(z)))
_arithmetic("sin", lambda z: -_turned(cx.sinh(_turned(z))))
_arithmetic("tan", lambda z: -_turned(cx.tanh(_turned(z))))
_arithmetic("log2", lambda z: cx.log(z) / math.log(2))
_arithmetic("log10", lambda z: cx.log(z) / math.log(10))
for _name in ("exp", "expm1", "log", "log1p", "sqrt", "sinh", "cosh", "tanh", "sigmoid"):
    _arithmetic(_name, getattr(cx, _name))

# Products and norms


def _bilinear(name: str, out: TensorType, a: Complex, b: Complex, *rest: Any) -> Complex:
    if not (isinstance(a, Complex) and isinstance(b, Complex)):
        raise DTypeError(f"{name}: expected one dtype, got a real and a complex tensor")
    return cx.product(lambda x, y: RULES[f"aten::{name}"](out, x, y, *rest), a, b)


def _convolution(
    name: str, out: TensorType, z: Complex, weight: Complex, bias: Complex | None, *rest: Any
) -> Complex:
    y, spatial = _bilinear(name, out, z, weight, None, *rest), len(weight.shape) - 2
    return y if bias is None else y + bias.map(lambda x: x.reshape(x.size, [1] * spatial))


_matmul = complex_rule("matmul mm bmm mv dot")(functools.partial(_bilinear, "matmul"))
_TRANSPOSED = "conv_transpose1d conv_transpose2d.input conv_transpose3d.input"
for _name in f"conv1d conv2d conv3d convolution {_TRANSPOSED}".split():
    complex_rule(_name)(functools.partial(_convolution, _name))

complex_rule("vdot")(lambda out, a, b: _matmul(out, a.conj(), b))


@complex_rule("addmm baddbmm addmv")
def _add_product(
    out: TensorType, z: Complex, a: Complex, b: Complex, beta: Number, alpha: Number
) -> Any:
    # A beta of zero ignores z, NaN included.
    z = cx.select(Complex.of(beta, out.dtype).equals(0), 0, z)
    return _scaled(_matmul(out, a, b), alpha) + _scaled(z, beta)


@complex_rule("cumprod")
def _running_product(out: TensorType, z: Number, axis: int, _: object) -> Complex:
    """After each round, a cell holds the product of twice as many as before."""
    rows = Complex.of(z, out.dtype).map(lambda x: ops.moveaxis(with_an_axis(x), axis, -1))
    for doubling in range(max(int(rows.shape[-1]) - 1, 0).bit_length()):
        shift = [(2**doubling, -(2**doubling))]
        rows *= Complex(ops.pad(rows.real, shift, 1), ops.pad(rows.imag, shift))
    return rows.map(lambda x: ops.moveaxis(x, -1, axis).reshape(out.shape))


@complex_rule("prod prod.dim_int")
def _product(out: TensorType, z: Number, *options: Any) -> Complex:
    def as_rows(x: Tensor) -> Tensor:
        return ops.moveaxis(with_an_axis(x), options[0], -1) if options[1:] else x.reshape(x.size)

    rows = Complex.of(z, out.dtype).map(as_rows)
    while (length := int(rows.shape[-1])) != 1:
        spare = [(0, length % 2 if length else 2)]
        rows = Complex(ops.pad(rows.real, spare, 1), ops.pad(rows.imag, spare))
        rows = rows.map(lambda x: x[..., ::2]) * rows.map(lambda x: x[..., 1::2])
    return rows.map(lambda x: x.reshape(out.shape))


@complex_rule("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype")
def _norm(out: TensorType, z: Complex, *options: Sequence[Any]) -> Any:
    return RULES["aten::linalg_vector_norm"](out, cx.magnitude(Complex.of(z, out.dtype)), *options)


@complex_rule("var.correction")
def _variance(out: TensorType, z: Complex, *options: Any) -> Any:
    variance = RULES["aten::var.correction"]
    return variance(out, z.real, *options) + variance(out, z.imag, *options)


complex_rule("std.correction")(lambda *arguments: root(_variance(*arguments), 2))
complex_rule("dist")(lambda out, a, b, order: _norm(out, Complex.of(a, out.dtype) - b, order))
