"""Fake quantisation: rounding to a grid in the forward pass, and ignoring that in the backward.

A level q between `low` and `high` stands for (q − zero)·scale. Which level a value gets can turn on
its last bit, so every step here has the precision that it has in torch.
"""

from __future__ import annotations

import math

from numpy.typing import DTypeLike

from pullback.ir import Tensor
from pullback.ops.pointwise import (
    clip,
    maximum,
    minimum,
    round,
    stop_gradient,
    where,
    with_gradient_of,
)

SMALLEST_SCALE = 6.1e-5
"""The least normal number of float16."""


def saturated(levels: Tensor, low: int, high: int) -> Tensor:
    """NaN gets the lowest."""
    return where(levels >= low, clip(levels, high=high), low)


def levels_of(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """Before saturation. A zero that is a float may lie between two levels."""
    steps = x * (1 / scale)
    return round(steps + zero) if zero.type.is_float else round(steps) + zero


def fake_quantize(
    x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, precision: DTypeLike
) -> Tensor:
    """The gradient goes to x alone, wherever that is not saturated."""
    scale, zero = stop_gradient(scale), stop_gradient(zero)
    levels = levels_of(stop_gradient(x), scale, zero)
    kept = saturated(levels, low, high)
    y = (kept - zero).astype(precision) * scale
    return with_gradient_of(y.astype(x.dtype), where(kept == levels, x, 0))


def learned_step(
    x: Tensor, scale: Tensor, zero: Tensor, level: Tensor, low: int, high: int
) -> Tensor:
    """Has the gradients of learned step size quantisation, where the zero is rounded to `level`."""
    fixed = stop_gradient(scale)
    levels = levels_of(stop_gradient(x), fixed, level)
    kept = saturated(levels, low, high)
    error = ((kept - level) * fixed - stop_gradient(x)) * (1 / fixed)
    is_inside = kept == levels
    slope = where(is_inside, error, kept - level)
    return where(is_inside, x, -zero * fixed) + slope * scale


def grid_for(
    least: Tensor, most: Tensor, low: int, high: int, is_symmetric: bool
) -> tuple[Tensor, Tensor]:
    """The scale and the zero whose levels span those values and 0."""
    is_centred = (least < 0) & (most > 0) & is_symmetric
    below, above = -((high - low) // 2 + 1), (high - low) // 2
    step = maximum(abs(least / below), abs(most / above))
    least = where(is_centred, step * below, minimum(least, 0))
    most = where(is_centred, step * above, maximum(most, 0))
    exact = ((most.astype("float64") - least) / (high - low)).astype(least.dtype)
    exact = where(1 / exact == math.inf, 0.1, exact)
    scale = maximum(exact, SMALLEST_SCALE)
    down, up = (abs(x * (scale / exact)).astype("float64") / scale for x in (least, most))
    # Either end gives the zero, and the one with the smaller terms rounds less.
    zero = where(abs(low) + down < abs(high) + up, low + down, high - up)
    return scale, round(clip(where(is_centred, (low + high) / 2, zero), low, high))
