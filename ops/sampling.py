"""Sampling images between their pixels. Every sampler is a weighted gather:

    y = contract(weights, gather(image, index))

The gradients are derived: a scatter for the image, and for the weights a dot product at the
gathered positions, from where the chain rule leads on to the coordinates.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from pullback.ir import Composite, Operand, Size, Tensor, as_tensor, sizes, types
from pullback.ir import primitives as p
from pullback.ir.errors import ArgumentError, DTypeError, ShapeError
from pullback.ops.halves import in_float32, in_float32_like_input
from pullback.ops.indexing import gather
from pullback.ops.movement import arange, moveaxis
from pullback.ops.pointwise import clip_flat, floor, isnan, round, stop_gradient, where

__all__ = ["affine_grid", "grid_sample", "sample"]

MODES = ("bilinear", "nearest", "bicubic")
PADDING_MODES = ("zeros", "border", "reflection")


@dataclass(frozen=True)
class Taps:
    """Along one axis, the pixels that each point reads and their weights: `[taps, B, *points]`."""

    cells: Tensor
    """Whole numbers, held as floats. One outside the image, or NaN, reads zero."""
    weights: Tensor


Interpolation: TypeAlias = Callable[[Tensor], Taps]


def linear_taps(position: Tensor) -> Taps:
    """At a whole number, the slope is that to the right."""
    low = floor(position)
    fraction, tap = position - low, _tap_numbers(2, position)
    return Taps(low + tap, where(tap == 0, 1 - fraction, fraction))


def nearest_taps(position: Tensor) -> Taps:
    cells = round(position)[None]
    return Taps(cells, where(isnan(cells), cells, 1))


def cubic_taps(position: Tensor, a: float = -0.75) -> Taps:
    """Keys's kernel, with the parameter that torch and OpenCV use."""
    low = floor(position)
    fraction, step = position - low, _tap_numbers(4, position) - 1
    distance = where(step <= 0, fraction - step, step - fraction)
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return Taps(low + step, where((step == 0) | (step == 1), near, far))


@in_float32_like_input
def sample(
    image: Operand, positions: Sequence[Operand], interpolation: Interpolation = linear_taps
) -> Tensor:
    """Read `image[B, C, *lengths]`, extended by zeros, at points. The result is `[B, C, *points]`.

    `positions` holds one `[B, *points]` for each axis, in pixels: 0 is the first one's centre.
    """
    image, along = as_tensor(image), list(map(as_tensor, positions))
    shapes = {position.shape for position in along}
    if len(along) != image.ndim - 2 or len(shapes) != 1 or along[0].shape[:1] != image.shape[:1]:
        raise ShapeError(
            f"sample: expected an image [B, C, *lengths] and a position [B, *points] for each of "
            f"its axes, got {image.type} and {', '.join(str(x.type) for x in along) or 'none'}"
        )
    return weighted_gather(image, list(map(interpolation, map(near, along, image.shape[2:]))))


def weighted_gather(image: Tensor, axes: Sequence[Taps]) -> Tensor:
    """Σ weight · pixel over every combination of the axes' taps. B may be several axes."""
    rank = len(axes)
    *batch, channels = image.shape[:-rank]
    lengths, everywhere = image.shape[-rank:], axes[0].cells.shape[1:]
    pixels = sizes.product(lengths)
    integer = "int32" if sizes.at_most(rank * pixels, 2**31 - 1) else "int64"

    def on_own_axis(x: Tensor, axis: int) -> Tensor:
        return x.reshape([x.shape[0] if a == axis else 1 for a in range(rank)], everywhere)

    index, weights = as_tensor(0, integer), as_tensor(1, image.dtype)
    for axis, (taps, length) in enumerate(zip(axes, lengths, strict=True)):
        cells = on_own_axis(stop_gradient(taps.cells), axis)
        offset = cells.astype(integer) * sizes.product(lengths[axis + 1 :])
        # Outside along any one axis, the whole index is negative.
        index = index + where((cells >= 0) & (cells < length), offset, -pixels)
        weights = weights * on_own_axis(taps.weights, axis)
    t, b, q = "tuvwxyz"[:rank], "ab"[: len(batch)], "defghijklm"[: len(everywhere) - len(batch)]
    index = index.transpose([(t + b + q).index(label) for label in b + q + t])
    table = moveaxis(image.reshape(batch, channels, pixels), -2, -1)
    product = p.Contract(f"{b}{q}{t}c", f"{t}{b}{q}", f"{b}c{q}")
    return gather(table, index, len(batch)).apply(product, weights)


def near(position: Tensor, length: Size) -> Tensor:
    """Bring far positions in to where no tap meets the image yet, so that weights stay finite."""
    return clip_flat(position, -3, length + 2)


@in_float32
def grid_sample(
    x: Operand,
    grid: Operand,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """Read x `[N, C, *lengths]` at a grid `[N, *points, axes]` in [−1, 1], the last axis first.

    `mode` is "bilinear", "nearest" or "bicubic", and `padding_mode` "zeros", "border" or
    "reflection".
    """
    x, grid = as_tensor(x), as_tensor(grid)
    _check_grid(x, grid, mode, padding_mode)
    return _grid_sample(x, grid, mode, padding_mode, bool(align_corners))


@Composite
def _grid_sample(
    x: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool
) -> Tensor:
    def taps_along(coordinate: Tensor, length: Size) -> Taps:
        def padded(position: Tensor) -> Tensor:
            if padding_mode == "reflection":
                position = _reflect(position, as_tensor(length, x.dtype), align_corners)
            return position if padding_mode == "zeros" else clip_flat(position, 0, length - 1)

        span = as_tensor(length - align_corners, x.dtype)
        position = (coordinate + 1) * (span / 2) - (0 if align_corners else 0.5)
        if padding_mode != "reflection":
            position = near(position, length)
        if mode == "bicubic":
            taps = cubic_taps(position)
            return Taps(padded(taps.cells), taps.weights)
        return (linear_taps if mode == "bilinear" else nearest_taps)(padded(position))

    lengths = x.shape[2:]
    return weighted_gather(x, [taps_along(grid[..., -1 - a], n) for a, n in enumerate(lengths)])


@in_float32
def affine_grid(theta: Operand, size: Sequence[Size], align_corners: bool = False) -> Tensor:
    """The grid of the maps `theta[N, axes, axes + 1]`, for an image of `size` (N, C, *lengths)."""
    theta, size = as_tensor(theta), types.as_shape(size)
    lengths, rank = size[2:], len(size) - 2
    if rank not in (2, 3) or any(sizes.at_most(length, 0) for length in lengths):
        raise ShapeError(
            "affine_grid: expected a size (N, C, H, W) or (N, C, D, H, W) with positive lengths, "
            f"got {list(size)}"
        )
    if theta.shape != (size[0], rank, rank + 1):
        raise ShapeError(
            f"affine_grid: expected a theta of shape {[size[0], rank, rank + 1]} for the size "
            f"{list(size)}, got {theta.type}"
        )
    if not theta.type.is_float:
        raise DTypeError(f"affine_grid: expected a theta of floats, got {theta.type}")
    maps = theta.reshape(size[0], [1] * rank, rank, rank + 1)
    grid = maps[..., rank]
    for later, length in enumerate(reversed(lengths)):
        centres = 2 * arange(length, theta.dtype) + 1 - length
        centres = centres / sizes.maximum(length - bool(align_corners), 1)
        grid = grid + maps[..., later] * centres.reshape(length, [1] * (later + 1))
    return grid


def _tap_numbers(count: int, position: Tensor) -> Tensor:
    return arange(count, position.dtype).reshape(count, [1] * position.ndim)


def _reflect(position: Tensor, length: Tensor, align_corners: bool) -> Tensor:
    """Fold about the outer pixels' centres, or without `align_corners` about their edges."""
    margin = 0 if align_corners else 0.5
    period = where(length > 1, 2 * (length - 1 + 2 * margin), 1)
    distance = abs(position + margin)
    phase = distance - floor(distance / period) * period
    return where(2 * phase > period, period - phase, phase) - margin


def _check_grid(x: Tensor, grid: Tensor, mode: str, padding_mode: str) -> None:
    options = ("mode", mode, MODES), ("padding_mode", padding_mode, PADDING_MODES)
    for option, value, choices in options:
        if value not in choices:
            raise ArgumentError(f"grid_sample: expected {option} among {choices}, got {value!r}")
    if x.ndim not in (4, 5) or 0 in x.shape[2:]:
        raise ShapeError(
            "grid_sample: expected an input [N, C, H, W] or [N, C, D, H, W] with at least one "
            f"pixel, got {x.type}"
        )
    rank = x.ndim - 2
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        points = ", ".join(["D_out", "H_out", "W_out"][-rank:])
        raise ShapeError(
            f"grid_sample: expected a grid [{x.shape[0]}, {points}, {rank}] for the input "
            f"{x.type}, got {grid.type}"
        )
    if mode == "bicubic" and rank == 3:
        raise ArgumentError(f"grid_sample: bicubic expected an input [N, C, H, W], got {x.type}")
    if not x.type.is_float or x.dtype != grid.dtype:
        raise DTypeError(f"grid_sample: expected floats of one dtype, got {x.type} and {grid.type}")
