"""Batch, group, layer and RMS normalisation. The first three share one way to standardise."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pullback.ir import Composite, Operand, Tensor, as_tensor
from pullback.ir.errors import ShapeError
from pullback.ir.types import finfo
from pullback.ops.halves import in_float32, in_float32_like_input
from pullback.ops.pointwise import rsqrt, where

__all__ = ["batch_norm", "group_norm", "layer_norm", "moments", "rms_norm", "standardize"]


@in_float32
def moments(x: Tensor, axes: Sequence[int], groups: int | None = None) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance over `axes`, which stay with size 1.

    With `groups`, the channels on axis 1 share their moments within each group.
    """
    mean = _average(x, axes, groups)
    return mean, _average((x - mean) ** 2, axes, groups)


@Composite
@in_float32
def standardize(x: Tensor, axes: Sequence[int], eps: float, groups: int | None = None) -> Tensor:
    """(x − mean) / √(variance + eps), with the `moments` over those axes and groups."""
    mean, variance = moments(x, axes, groups)
    return (x - mean) * _inverse_deviation(variance, eps)


@standardize.backward
@Composite
@in_float32
def standardize_cotangent(
    grad: Tensor, x: Tensor, axes: Sequence[int], eps: float, groups: int | None = None
) -> Tensor:
    """dx = (g − mean(g) − y·mean(g·y)) / σ.

    The derived rule also takes mean(x − μ), which is zero, and so reads x a third time.
    """
    mean, variance = moments(x, axes, groups)
    scale = _inverse_deviation(variance, eps)
    y = (x - mean) * scale
    return (grad - _average(grad, axes, groups) - y * _average(grad * y, axes, groups)) * scale


def _inverse_deviation(variance: Tensor, eps: float) -> Tensor:
    """NaN if the squares have overflowed. Zero would silently erase the input."""
    return rsqrt(where(variance == math.inf, math.nan, variance + eps))


@in_float32_like_input
def batch_norm(
    x: Operand,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
    statistics: tuple[Operand, Operand] | None = None,
) -> Tensor:
    """Normalise each channel of `[N, C, …]` by its moments, or by a given (mean, variance)."""
    x = as_tensor(x)
    if statistics is not None:
        mean, variance = (_per_channel("batch_norm", x, moment) for moment in statistics)
        return _scale_and_shift("batch_norm", (x - mean) * rsqrt(variance + eps), weight, bias)
    if weight is None:
        y = standardize(x, batch_axes(x), eps)
    else:
        y = _scaled_batch_norm(x, _per_channel("batch_norm", x, weight), eps)
    return _scale_and_shift("batch_norm", y, None, bias)


@Composite
def _scaled_batch_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return standardize(x, batch_axes(x), eps) * weight


@_scaled_batch_norm.backward
def _(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """With the weight outside the means, they are the bias's gradient and the weight's."""
    axes = batch_axes(x)
    total = (grad * standardize(x, axes, eps)).sum(axes, keepdims=True)
    return standardize_cotangent(grad, x, axes, eps) * weight, total.reshape(weight.shape)


def batch_axes(x: Tensor) -> tuple[int, ...]:
    """All axes but the channels: those that batch norm takes its moments over."""
    return (0, *range(2, x.ndim))


@in_float32_like_input
def group_norm(
    x: Operand,
    groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each example of `[N, C, …]` within each of `groups` groups of channels."""
    x = as_tensor(x)
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups != 0:
        raise ShapeError(f"group_norm: expected [N, a multiple of {groups}, …], got {x.type}")
    y = standardize(x, tuple(range(2, x.ndim)), eps, groups)
    return _scale_and_shift("group_norm", y, weight, bias)


@in_float32_like_input
def layer_norm(
    x: Operand,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
    rank: int = 1,
) -> Tensor:
    """Normalise over the last `rank` axes."""
    y = standardize(as_tensor(x), tuple(range(-rank, 0)), eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


@in_float32_like_input
def rms_norm(
    x: Operand, weight: Operand | None = None, eps: float | None = None, rank: int = 1
) -> Tensor:
    """Divide by the last `rank` axes' root mean square. eps defaults to float32's or float64's."""
    x = as_tensor(x)
    floor = float(finfo(x.dtype).eps) if eps is None else eps
    y = x * rsqrt((x * x).mean(range(-rank, 0), keepdims=True) + floor)
    return y if weight is None else y * weight


def _average(x: Tensor, axes: Sequence[int], groups: int | None) -> Tensor:
    # Channels first and groups second, so that the pass over x never sees the grouping.
    mean = x.mean(axes, keepdims=True)
    if groups is None:
        return mean
    grouped = mean.reshape(mean.shape[0], groups, mean.shape[1] // groups)
    return grouped.mean(2, keepdims=True).broadcast_to(grouped.shape).reshape(mean.shape)


def _scale_and_shift(user: str, y: Tensor, weight: Operand | None, bias: Operand | None) -> Tensor:
    y = y if weight is None else y * _per_channel(user, y, weight)
    return y if bias is None else y + _per_channel(user, y, bias)


def _per_channel(user: str, x: Tensor, values: Operand) -> Tensor:
    values = as_tensor(values)
    if values.shape != x.shape[1:2]:
        raise ShapeError(f"{user}: expected one value per channel of {x.type}, got {values.type}")
    return values.reshape(values.shape, (1,) * (x.ndim - 2))
