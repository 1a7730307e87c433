"""Fake quantisation, and the observer that quantisation-aware training fuses with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import Mutation, direct, rule
from pullback.ir import Operand, Tensor, TensorType, as_tensor, types
from pullback.ir.errors import ArgumentError, ShapeError, UnsupportedError
from pullback.ops.pointwise import trunc, with_gradient_of
from pullback.ops.quantization import Observer, fake_quantize, grid_of_batch, learned_step, observed


def _across(values: Operand, x: Tensor, axis: int | None) -> Tensor:
    """One for each slice across `axis`, or else one for all."""
    values = as_tensor(values)
    if axis is None:
        return values.reshape()
    axis = types.normalize_axis(axis, x.ndim)
    if values.shape != (count := x.shape[axis],):
        raise ShapeError(f"fake_quantize: expected {count} scales and zeros, got {values.type}")
    return values.reshape(count, [1] * (x.ndim - axis - 1))


def _quantized(
    x: Tensor, scale: Operand, zero: Operand, axis: int | None, low: int, high: int
) -> Tensor:
    if low > high:
        raise ArgumentError(f"fake_quantize: expected quant_min ≤ quant_max, got {low} and {high}")
    scale, zero = _across(scale, x, axis), _across(zero, x, axis)
    if axis is None:
        return fake_quantize(x, scale.astype("float32"), zero.astype("int32"), low, high, "float32")
    return fake_quantize(x, scale, zero, low, high, x.dtype)


def _with_zero_in_range(
    x: Tensor, scale: Operand, zero: Operand, axis: int | None, low: int, high: int
) -> Tensor:
    if not (zero := as_tensor(zero)).type.is_float:
        expected = f"fake_quantize: expected a zero_point between {low} and {high}"
        zero = ops.check(zero, (zero >= low) & (zero <= high), expected)
    return _quantized(x, scale, zero, axis, low, high)


def _learnable(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int | None, low: int, high: int, factor: float
) -> Tensor:
    level = ops.clip(ops.round(zero), low, high)
    y = ops.stop_gradient(_quantized(x, scale, level.astype("int32"), axis, low, high))
    if axis is None:  # Here torch's backward pass rounds in another way.
        level = trunc(ops.clip(zero + 0.5, low, high))
    scale, zero = (_across(with_gradient_of(v, v * factor), x, axis) for v in (scale, zero))
    level = ops.stop_gradient(_across(level, x, axis))
    return with_gradient_of(y, learned_step(x, scale, zero, level, low, high).astype(y.dtype))


def _per_tensor(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, scale, zero, *rest: function(x, scale, zero, None, *rest)


direct("fake_quantize_per_channel_affine", _with_zero_in_range)
direct("fake_quantize_per_tensor_affine", _per_tensor(_with_zero_in_range))
direct("fake_quantize_per_tensor_affine.tensor_qparams", _per_tensor(_quantized))
direct("_fake_quantize_learnable_per_channel_affine", _learnable)
direct("_fake_quantize_learnable_per_tensor_affine", _per_tensor(_learnable))


@rule("fused_moving_avg_obs_fake_quant")
def _fused(
    out: TensorType,
    x: Tensor,
    observes: Tensor,
    quantizes: Tensor,
    least: Tensor,
    most: Tensor,
    scale: Tensor,
    zero: Tensor,
    rate: float,
    low: int,
    high: int,
    channels: int,
    is_per_channel: bool,
    is_symmetric: bool,
) -> Mutation:
    if least.size == 0:
        raise UnsupportedError("at its first call, which resizes its buffers")
    axis = types.normalize_axis(channels, x.ndim) if is_per_channel else None
    observer = Observer(observes.reshape() != 0, quantizes.reshape() != 0, least, most, scale, zero)
    seen = ops.stop_gradient(x), observer, rate, axis, low, high, is_symmetric
    scales, zeros = grid_of_batch(*seen)
    y = fake_quantize(x, scales, zeros, low, high, "float32" if axis is None else x.dtype)
    names = "running_min", "running_max", "scale", "zero_point"
    writes = dict(zip(names, observed(*seen)[2:], strict=True))
    return Mutation(ops.where(observer.quantizes, y, x), writes)


@rule("resize")
def _resize(out: TensorType, x: Tensor, shape: object, memory_format: object) -> Tensor:
    """The observers that are not fused call it every time."""
    if memory_format is not None:
        raise UnsupportedError("with a memory_format")
    if x.shape != out.shape:
        raise UnsupportedError("to another shape; for an observer, call the model once first")
    return x


def _like_input(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return torch.empty_like(x)


def _with_mask(x: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


# torch cannot tell what these return without running them, so it cannot trace them for any size.
for _name, _results in {
    "fake_quantize_per_tensor_affine_cachemask": _with_mask,
    "fake_quantize_per_channel_affine_cachemask": _with_mask,
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _with_mask,
    "_fake_quantize_learnable_per_tensor_affine": _like_input,
    "_fake_quantize_learnable_per_channel_affine": _like_input,
}.items():
    if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{_name}", "Meta"):
        torch.library.impl(f"aten::{_name}", "Meta", _results)
