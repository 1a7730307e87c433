"""Quantised tensors: integers q that stand for (q − zero)·scale. No gradient passes through them.

The operators of the domain com.microsoft are those that onnxruntime's quantiser writes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback import ops
from pullback.compiler.frontends.onnx.reading import dtype_of
from pullback.compiler.frontends.onnx.rules.agreement import aligned
from pullback.compiler.frontends.onnx.rules.site import Site
from pullback.compiler.frontends.onnx.rules.table import RULES, rule
from pullback.ir import Tensor, types
from pullback.ir.errors import UnsupportedError
from pullback.ops.movement import repeat_each
from pullback.ops.quantization import saturated


def _plain(operator: str, *inputs: Tensor, **attributes: Any) -> Tensor:
    versions = RULES[operator]
    result = versions[max(versions)].function(*inputs, **attributes)
    assert isinstance(result, Tensor)
    return result


def _spread(values: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """From one for all of x, for each slice across `axis`, or for each block along it."""
    if values.size == 1:
        return values.reshape()
    axis = types.normalize_axis(axis, x.ndim)
    if block:
        return repeat_each(values, axis, block)[(*[slice(None)] * axis, slice(x.shape[axis]))]
    # Only a batch of matrices has more axes.
    return values if values.ndim > 1 else values.reshape(-1, [1] * (x.ndim - 1 - axis))


def _rounded(steps: Tensor, zero: Tensor) -> Tensor:
    limits = np.iinfo(zero.dtype)
    return saturated(ops.round(steps) + zero, limits.min, limits.max).astype(zero.dtype)


# `saturate` concerns only 8-bit floats, which are refused.
@rule("QuantizeLinear com.microsoft.QuantizeLinear", settings="scale")
def _quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    if zero is None:
        zero = ops.as_tensor(0, dtype_of(output_dtype) if output_dtype else "uint8")
    scale, zero = (_spread(values, x, axis, block_size) for values in (scale, zero))
    dtype = dtype_of(precision) if precision else scale.dtype
    return _rounded((x.astype(dtype) / scale.astype(dtype)).widened(), zero)


@rule("DequantizeLinear com.microsoft.DequantizeLinear", settings="scale")
def _dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    steps = x.astype(types.widened(dtype))
    steps = steps if zero is None else steps - _spread(zero, x, axis, block_size)
    return (steps * _spread(scale, x, axis, block_size).astype(steps.dtype)).astype(dtype)


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """float64 holds the sums of products exactly, and has matrix kernels where integers do not."""
    return x.astype("float64") if zero is None else x.astype("float64") - _spread(zero, x, axis)


@rule("MatMulInteger")
def _integer_product(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return _plain("MatMul", _centred(a, a_zero, -2), _centred(b, b_zero, -1)).astype("int32")


@rule("ConvInteger")
def _integer_convolution(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **options: Any
) -> Tensor:
    sums = _plain("Conv", _centred(x, x_zero, 1), _centred(w, w_zero, 0), **options)
    return ops.round(sums).astype("int32")  # Winograd's algorithm has fractions.


@rule("QLinearMatMul", settings="a_scale b_scale scale")
def _quantized_product(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    sums = _integer_product(a, b, a_zero, b_zero)
    unit = _spread(a_scale, sums, -2) * _spread(b_scale, sums, -1)
    return _rounded(sums * (unit / _spread(scale, sums, -2)), _spread(zero, sums, -2))


@rule("QLinearConv", settings="x_scale w_scale scale")
def _quantized_convolution(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    sums = _integer_convolution(x, w, x_zero, w_zero, **options)
    sums = sums if bias is None else sums + _spread(bias, sums, 1)
    unit = x_scale.reshape() * _spread(w_scale, sums, 1)
    return _rounded(sums * (unit / scale.reshape()), zero.reshape())


@rule("com.microsoft.QGemm", settings="a_scale b_scale scale")
def _quantized_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    sums = _integer_product(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    sums, unit = sums if bias is None else ops.add(*aligned(sums, bias)), alpha * a_scale * b_scale
    return sums * unit if scale is None or zero is None else _rounded(sums * (unit / scale), zero)


def _between(function: Callable[..., Tensor], *inputs: Tensor | None, **attributes: Any) -> Tensor:
    """A float operator. Each operand comes with its scale and zero; the result's come last."""
    if attributes.pop("channels_last", 0):
        raise UnsupportedError("with the attribute channels_last")
    given: list[Any] = [*inputs, None][: len(inputs) // 3 * 3 + 2]
    *operands, scale, zero = given
    floats = [_dequantize(*operands[i : i + 3]) for i in range(0, len(operands), 3)]
    zero = ops.as_tensor(0, operands[0].dtype) if zero is None else zero
    return _quantize(function(*floats, **attributes), scale, zero)


for _name in ("Add", "Mul", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"):
    rule({f"com.microsoft.QLinear{_name}": functools.partial(_plain, _name)})(_between)


@rule("com.microsoft.QLinearConcat")
def _quantized_concat(scale: Tensor, zero: Tensor, *pieces: Tensor, axis: int) -> Tensor:
    return _between(functools.partial(_plain, "Concat"), *pieces, scale, zero, axis=axis)


@rule("com.microsoft.QLinearSoftmax")
def _quantized_softmax(*inputs: Tensor, axis: int = -1, opset: int, site: Site) -> Tensor:
    site.opset = opset  # that of the Softmax which it replaces
    return _between(functools.partial(_plain, "Softmax"), *inputs, axis=axis, site=site)
