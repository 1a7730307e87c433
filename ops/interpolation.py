"""Resizing the last axes, one at a time: each new cell is a weighted sum of a few old ones.

Positions and weights depend on the sizes alone, so at fixed sizes they are numpy's tables, and at
named ones the same formulas are part of the graph. They are worked out in the tensor's own
precision, as torch's are: that decides which cell is the nearest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from pullback.ir import Array, DType, Operand, Size, Tensor, as_tensor, sizes
from pullback.ir.errors import ArgumentError, UnsupportedError
from pullback.ir.types import FLOAT32
from pullback.ops.halves import in_float32
from pullback.ops.indexing import gather, gather_across
from pullback.ops.movement import arange, moveaxis, repeat_each
from pullback.ops.pointwise import clip, floor, maximum, where, with_gradient_of

__all__ = ["interpolate"]

MODES = ("nearest", "nearest-exact", "linear", "cubic")
# Up to this sum of its two lengths, torch makes an image with its kernel for channels-last memory.
_SMALL_IMAGE = 128

Scales: TypeAlias = Sequence[float | None]
Table: TypeAlias = Any
"""An array at fixed sizes, and a tensor at named ones."""
_IN_GRAPH = SimpleNamespace(
    arange=arange, asarray=as_tensor, clip=clip, floor=floor, maximum=maximum, where=where
)


@in_float32
def interpolate(
    x: Operand,
    size: Sequence[Size],
    mode: str = "linear",
    align_corners: bool = False,
    scales: Scales | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the last axes to `size`. `mode` is "nearest", "nearest-exact", "linear" or "cubic".

    `scales` replaces the ratios of new to old sizes.
    """
    x = as_tensor(x)
    if mode not in MODES or len(size) > x.ndim:
        raise ArgumentError(
            f"interpolate: expected a mode among {MODES} and at most {x.ndim} sizes, "
            f"got {mode!r} and {list(size)}"
        )
    given = list(scales or [None] * len(size))
    forward, backward = _heeded_scales(x.shape[x.ndim - len(size) :], size, given, mode, antialias)
    y = _resized(x, size, forward, mode, align_corners, antialias)
    if forward == backward:
        return y
    return with_gradient_of(y, _resized(x, size, backward, mode, align_corners, antialias))


def _heeded_scales(
    old: Sequence[Size], new: Sequence[Size], scales: Scales, mode: str, antialias: bool
) -> tuple[Scales, Scales]:
    """For the result, and for the gradient.

    A scale such as 1.2 may keep an axis's length, and 2.2 may double it. Some of torch's CPU
    kernels then ignore it, and not the same ones in both directions.
    """

    def unless_times(*factors: int) -> Scales:
        return [
            None if any(length * n == wanted and scale != n for n in factors) else scale
            for length, wanted, scale in zip(old, new, scales, strict=True)
        ]

    if _numpy_for(*old, *new) is not np and mode != "nearest-exact":
        factors = (1, 2) if mode == "nearest" else (1,)
        for length, wanted, scale in zip(old, new, scales, strict=True):
            if scale and _may_pass_for(factors, length, wanted, scale):
                raise UnsupportedError(
                    f"by a scale of {scale}, which torch ignores at some lengths; give the size"
                )
    if antialias:
        return unless_times(1), scales
    if mode == "linear":
        return unless_times(1), unless_times(1)
    if mode == "cubic":
        return scales, unless_times(1) if tuple(old) == tuple(new) else scales
    if mode == "nearest":
        is_small_image = len(new) == 2 and sizes.at_most(sizes.total(new), _SMALL_IMAGE)
        return unless_times(1, 2) if is_small_image else scales, unless_times(1, 2)
    return scales, scales


def _may_pass_for(factors: Sequence[int], old: Size, new: Size, scale: float) -> bool:
    """Whether at some sizes `new` is `old` times a factor that is not the scale."""
    if isinstance(old, int) and isinstance(new, int):
        return any(old * n == new and scale != n for n in factors)
    return scale != int(scale) or new != old * int(scale)


def _numpy_for(*values: Size | Table) -> Any:
    return _IN_GRAPH if any(isinstance(x, sizes.Symbolic | Tensor) for x in values) else np


def _resized(
    x: Tensor, size: Sequence[Size], scales: Scales, mode: str, align_corners: bool, antialias: bool
) -> Tensor:
    for axis, new, scale in zip(range(-len(size), 0), size, scales, strict=True):
        old = x.shape[axis]
        times = int(scale) if scale else new // old
        if new == old and scale in (None, 1):
            continue
        is_repeated = isinstance(times, int) and times * old == new and scale in (None, times)
        if mode.startswith("nearest") and is_repeated:
            x = repeat_each(x, axis, times)
        elif mode.startswith("nearest"):
            x = gather_across(x, as_tensor(_nearest(old, new, scale, mode != "nearest")), axis)
        else:
            step = _step(old, new, scale, align_corners, x.dtype)
            if antialias:  # The number of taps depends on the sizes.
                x = _weighted(x, axis, *_smoothed(mode, int(old), int(new), step))
            else:
                x = _weighted(x, axis, *_sampled(mode, old, new, step, align_corners))
    return x


def _weighted(x: Tensor, axis: int, picks: Table, weights: Table) -> Tensor:
    taps = gather(moveaxis(x, axis, 0), picks.astype("int64"))
    shares = as_tensor(weights, x.dtype).reshape(weights.shape, [1] * (x.ndim - 1))
    return moveaxis((taps * shares).sum(1), 0, axis)


def _step(old: Size, new: Size, scale: float | None, align_corners: bool, dtype: DType) -> Table:
    """How many old cells one new cell spans."""
    xp = _numpy_for(old, new)
    if align_corners:
        old, new, scale = (old - 1) * sizes.minimum(new - 1, 1), sizes.maximum(new - 1, 1), None
    return xp.asarray(1 / scale if scale else xp.asarray(old, "float64") / new, dtype)


def _nearest(old: Size, new: Size, scale: float | None, is_exact: bool) -> Table:
    xp = _numpy_for(old, new)
    centres = xp.arange(new, dtype=FLOAT32) + 0.5 * is_exact
    picks = (centres * _step(old, new, scale, False, FLOAT32)).astype("int64")
    return xp.clip(picks, 0, old - 1)


def _sampled(
    mode: str, old: Size, new: Size, step: Table, align_corners: bool
) -> tuple[Table, Table]:
    """The filter has its own width, and the edge cells repeat."""
    xp = _numpy_for(old, new)
    cells = xp.arange(new, dtype=step.dtype)[:, None]
    at = cells * step if align_corners else (cells + 0.5) * step - 0.5
    reach, kernel = _filter(mode, sharpness=-0.75)
    picks = xp.floor(at).astype("int64") + xp.arange(2 * reach) + (1 - reach)
    return xp.clip(picks, 0, old - 1), kernel(abs(picks - at))


def _smoothed(mode: str, old: int, new: int, step: Array) -> tuple[Array, Array]:
    """The filter widens with the step, and what lies outside gets no weight."""
    reach, kernel = _filter(mode, sharpness=-0.5)
    width = max(float(step), 1)
    at = (np.arange(new)[:, None] + 0.5) * step - 0.5
    picks = np.floor(at) + np.arange(1 - math.ceil(reach * width), 1 + math.ceil(reach * width))
    weights = kernel(abs(picks - at) / width) * ((picks >= 0) & (picks < old))
    # A pick of −1 reads zero, where a weight of zero would let a NaN through.
    return np.where(weights == 0, -1, picks), weights / weights.sum(1, keepdims=True)


def _filter(mode: str, sharpness: float) -> tuple[int, Callable[[Table], Table]]:
    """Its radius, and its weight at a distance."""

    def cubic(d: Table) -> Table:
        near = ((sharpness + 2) * d - (sharpness + 3)) * d * d + 1
        return _numpy_for(d).where(d <= 1, near, sharpness * (d - 1) * (d - 2) ** 2 * (d < 2))

    return (2, cubic) if mode == "cubic" else (1, lambda d: _numpy_for(d).maximum(1 - d, 0))
