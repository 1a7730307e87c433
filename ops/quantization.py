"""Fake quantisation: rounding to a grid in the forward pass, and ignoring that in the backward.

A level q between `low` and `high` stands for (q − zero)·scale. Which level a value gets can turn on
its last bit, so every step here has the precision that it has in torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from numpy.typing import DTypeLike

from pullback.ir import Composite, Tensor
from pullback.ops import reduction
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


class Observer(NamedTuple):
    """Two switches, then the range that it has seen and its grid: for all, or for each channel."""

    observes: Tensor
    quantizes: Tensor
    least: Tensor
    most: Tensor
    scale: Tensor
    zero: Tensor


def observed(
    x: Tensor, old: Observer, rate: float, axis: int | None, low: int, high: int, is_symmetric: bool
) -> Observer:
    """Once its range has moved towards that of x. An infinite one has yet to begin."""

    def averaged(end: Tensor, extreme: Callable[..., Tensor]) -> Tensor:
        seen = extreme(x, [a for a in range(x.ndim) if a != axis])
        seen = seen.astype(end.dtype).reshape(end.shape)
        new = where(abs(end) == math.inf, seen, end + rate * (seen - end))
        return where(old.observes, new, end)

    least, most = averaged(old.least, reduction.min), averaged(old.most, reduction.max)
    grid = _grid_for(least.astype("float32"), most.astype("float32"), low, high, is_symmetric)
    scale, zero = (
        where(old.quantizes, new.astype(own.dtype).reshape(own.shape), own)
        for new, own in zip(grid, (old.scale, old.zero), strict=True)
    )
    return old._replace(least=least, most=most, scale=scale, zero=zero)


@Composite
def grid_of_batch(
    x: Tensor, old: Observer, rate: float, axis: int | None, low: int, high: int, is_symmetric: bool
) -> list[Tensor]:
    """Each element's scale and zero. As in batch norm, each micro-batch has its own."""
    new = observed(x, old, rate, axis, low, high, is_symmetric)
    shape = [n if a == axis else 1 for a, n in enumerate(x.shape)]
    return [y.reshape(shape).broadcast_to(x.shape) for y in (new.scale.astype("float32"), new.zero)]


def _grid_for(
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
