"""Resizing the last axes, one at a time: each new cell is a weighted sum of a few old ones.

Positions and weights depend on the sizes alone, so they are tables. They are worked out in the
tensor's own precision, as torch's are: that decides which cell is the nearest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from pullback.ir import Array, DType, Operand, Size, Tensor, as_tensor
from pullback.ir.errors import ArgumentError
from pullback.ir.types import FLOAT32
from pullback.ops.indexing import gather
from pullback.ops.movement import moveaxis

MODES = ("nearest", "nearest-exact", "linear", "cubic")


def interpolate(
    x: Operand,
    size: Sequence[Size],
    mode: str = "linear",
    align_corners: bool = False,
    scales: Sequence[float | None] | None = None,
    antialias: bool = False,
) -> Tensor:
    """Give the last axes that size. `scales` replaces the ratios of new to old sizes."""
    x = as_tensor(x)
    if mode not in MODES or len(size) > x.ndim:
        raise ArgumentError(
            f"interpolate: expected a mode among {MODES} and at most {x.ndim} sizes, "
            f"got {mode!r} and {list(size)}"
        )
    for axis, new, scale in zip(
        range(-len(size), 0), size, scales or [None] * len(size), strict=True
    ):
        old = x.shape[axis]
        times = int(scale) if scale else new // old
        if mode.startswith("nearest") and times * old == new and scale in (None, times):
            x = _repeated(x, axis, times)
        elif mode.startswith("nearest"):
            picks = _nearest(int(old), int(new), scale, is_exact=mode != "nearest")
            x = moveaxis(gather(moveaxis(x, axis, 0), picks), 0, axis)
        else:
            step = _step(int(old), int(new), scale, align_corners, x.dtype)
            taps = _smoothed if antialias else _sampled
            x = _weighted(x, axis, *taps(mode, int(old), int(new), step, align_corners))
    return x


def _repeated(x: Tensor, axis: int, times: Size) -> Tensor:
    before, after = x.shape[: x.ndim + axis + 1], x.shape[x.ndim + axis + 1 :]
    copies = x.reshape(before, 1, after).broadcast_to((*before, times, *after))
    return copies.reshape(before[:-1], before[-1] * times, after)


def _weighted(x: Tensor, axis: int, picks: Array, weights: Array) -> Tensor:
    taps = gather(moveaxis(x, axis, 0), picks.astype("int64"))
    shares = as_tensor(weights, x.dtype).reshape(weights.shape, [1] * (x.ndim - 1))
    return moveaxis((taps * shares).sum(1), 0, axis)


def _step(old: int, new: int, scale: float | None, align_corners: bool, dtype: DType) -> Array:
    """How many old cells one new cell spans."""
    if align_corners:
        return np.asarray((old - 1) / (new - 1) if new > 1 else 0, dtype)
    return np.asarray(1 / scale if scale else old / new, dtype)


def _nearest(old: int, new: int, scale: float | None, is_exact: bool) -> Array:
    if not is_exact and new in (old, 2 * old):
        return np.arange(new) // (new // old)
    centres = np.arange(new, dtype=FLOAT32) + 0.5 * is_exact
    picks: Array = (centres * _step(old, new, scale, False, FLOAT32)).astype("int64")
    return picks.clip(0, old - 1)


def _sampled(
    mode: str, old: int, new: int, step: Array, align_corners: bool
) -> tuple[Array, Array]:
    """The filter has its own width, and the edge cells repeat."""
    cells = np.arange(new, dtype=step.dtype)[:, None]
    at = cells if new == old else cells * step if align_corners else (cells + 0.5) * step - 0.5
    reach, kernel = _filter(mode, sharpness=-0.75)
    picks = np.floor(at) + np.arange(1 - reach, 1 + reach)
    return picks.clip(0, old - 1), kernel(abs(picks - at))


def _smoothed(mode: str, old: int, new: int, step: Array, _: bool) -> tuple[Array, Array]:
    """The filter widens with the step, and what lies outside gets no weight."""
    reach, kernel = _filter(mode, sharpness=-0.5)
    width = max(float(step), 1)
    at = (np.arange(new)[:, None] + 0.5) * step - 0.5
    picks = np.floor(at) + np.arange(1 - math.ceil(reach * width), 1 + math.ceil(reach * width))
    weights = kernel(abs(picks - at) / width) * ((picks >= 0) & (picks < old))
    return picks.clip(0, old - 1), weights / weights.sum(1, keepdims=True)


def _filter(mode: str, sharpness: float) -> tuple[int, Callable[[Array], Array]]:
    """Its radius, and its weight at a distance."""

    def cubic(d: Array) -> Array:
        near = ((sharpness + 2) * d - (sharpness + 3)) * d * d + 1
        return np.where(d <= 1, near, sharpness * (d - 1) * (d - 2) ** 2 * (d < 2))

    return (2, cubic) if mode == "cubic" else (1, lambda d: np.maximum(1 - d, 0))
