"""RoiAlign: a box of an image is cut into bins, and each pools a grid of bilinear samples."""

from __future__ import annotations

from dataclasses import dataclass

from pullback.ir import Operand, Size, Tensor, as_tensor, sizes
from pullback.ir import primitives as p
from pullback.ir.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from pullback.ops.halves import in_float32_like_input
from pullback.ops.indexing import check, check_index, gather, scatter_add
from pullback.ops.movement import arange, stack
from pullback.ops.pointwise import ceil, clip, floor, maximum, minimum, where

__all__ = ["roi_align"]

# Adaptive samples lie over half a pixel apart, so four reach a pixel. One is spare at each end.
_SAMPLES_BY_A_PIXEL = 6


@dataclass(frozen=True)
class _Side:
    """One axis of all boxes. Its tensors are `[boxes, 1, 1]`."""

    start: Tensor
    step: Tensor
    """A bin's width."""
    count: Tensor
    """Of the samples in a bin."""
    bins: int
    length: Size

    def position(self, bin: Tensor, sample: Operand) -> Tensor:
        within = (as_tensor(sample) + 0.5) * self.step / maximum(self.count, 1)
        return self.start + bin * self.step + within

    def clamped(self, position: Tensor) -> Tensor:
        return clip(position, 0, self.length - 1)

    def is_near(self, position: Tensor) -> Tensor:
        """Up to a pixel outside, a sample reads the edge. Beyond, it is zero."""
        return (position >= -1) & (position <= self.length)

    def taps(self, count: int) -> tuple[Tensor, Tensor]:
        """Two pixels and their weights for each of so many samples: `[boxes, bins, 2 * count]`."""
        dtype = self.start.dtype
        position = self.position(arange(self.bins, dtype)[:, None], arange(count, dtype))
        low = floor(at := self.clamped(position))
        pixels = stack([low, minimum(low + 1, self.length - 1)], -1)
        pixels = where(self.is_near(position)[..., None], pixels, -1).astype("int64")
        shape = (*position.shape[:2], 2 * count)
        return pixels.reshape(shape), stack([1 - (at - low), at - low], -1).reshape(shape)

    def overlaps(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each bin, pixel and weight that meet, as `[boxes, pairs]`. An unused pair has no pixel.

        Neighbouring bins share at most two pixels, so `pixel + 2 * bin` numbers the pairs,
        however many samples a box has.
        """
        dtype = self.start.dtype
        later, pair = arange(self.bins, dtype)[1:], arange(self.length + 2 * self.bins - 2, dtype)
        firsts = floor(self.clamped(self.position(later, 0))) + 2 * later
        bin = (firsts <= pair[:, None]).sum(-1, keepdims=True).astype(dtype)
        pixel = pair[:, None] - 2 * bin
        before = floor((pixel - 1 - self.position(bin, 0)) * self.count / self.step)
        first = where(self.count > 1, clip(before, 0, self.count - 1), 0)
        sample = first + arange(_SAMPLES_BY_A_PIXEL, dtype)
        position = self.position(bin, sample)
        is_taken = self.is_near(position) & (sample < self.count)
        weights = where(is_taken, maximum(1 - abs(self.clamped(position) - pixel), 0), 0).sum(-1)
        pixels = where(weights > 0, pixel[..., 0], -1).astype("int64")
        return bin[..., 0].astype("int64"), pixels, weights / maximum(self.count[..., 0], 1)


@in_float32_like_input
def roi_align(
    x: Operand,
    boxes: Operand,
    images: Operand,
    size: tuple[int, int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = False,
    mode: str = "avg",
) -> Tensor:
    """Pool `boxes[K, 4]`, as (x₁, y₁, x₂, y₂), from `x[images[k]]` into `[K, C, *size]`.

    A bin has `sampling_ratio`² samples, or if that is not positive about one a pixel. `aligned`
    puts the first pixel's centre at ½. The mode "max" is ONNX's: the greatest weighted pixel of any
    sample.
    """
    x, boxes, images = as_tensor(x), as_tensor(boxes), as_tensor(images)
    _check_arguments(x, boxes, images, size, mode)
    count, (batch, channels, height, width) = boxes.shape[0], x.shape
    images = check_index(images.astype("int64"), batch, "roi_align: a box's image")
    corners = check(boxes, boxes - boxes == 0, "roi_align: expected finite boxes") * spatial_scale
    corners = corners[:, :, None, None] - (0.5 if aligned else 0)
    sides = []
    for axis, bins, length in (1, size[0], height), (0, size[1], width):
        extent = corners[:, axis + 2] - corners[:, axis]
        step = (extent if aligned else maximum(extent, 1)) / bins
        samples = as_tensor(sampling_ratio, x.dtype) if sampling_ratio > 0 else ceil(step)
        sides.append(_Side(corners[:, axis], step, samples, bins, length))
    table = x.transpose(0, 2, 3, 1).reshape(sizes.product((batch, height, width)), channels)

    def cells(row: Tensor, column: Tensor) -> Tensor:
        image = images.reshape(count, [1] * (row.ndim - 1))
        return where((row >= 0) & (column >= 0), (image * height + row) * width + column, -1)

    if sampling_ratio > 0:
        (rows, down), (columns, across) = (side.taps(sampling_ratio) for side in sides)
        pixels = gather(table, cells(rows[:, :, None, :, None], columns[:, None, :, None]))
        weights = down[:, :, None, :, None] * across[:, None, :, None]
        if mode == "max":
            return (pixels * weights[..., None]).max((3, 4)).transpose(0, 3, 1, 2)
        return pixels.apply(p.Contract("khwyxc", "khwyx", "kchw"), weights / sampling_ratio**2)
    if mode == "max":
        raise UnsupportedError("roi_align in the mode max, without a sampling_ratio")
    (tiers, rows, down), (slots, columns, across) = (side.overlaps() for side in sides)
    index = cells(rows[:, :, None], columns[:, None])
    terms = gather(table, index) * (down[:, :, None] * across[:, None])[..., None]
    places = where(index >= 0, tiers[:, :, None] * size[1] + slots[:, None], -1)
    pooled = scatter_add(terms, places, size[0] * size[1], batch=1)
    return pooled.transpose(0, 2, 1).reshape(count, channels, size)


def _check_arguments(
    x: Tensor, boxes: Tensor, images: Tensor, size: tuple[int, int], mode: str
) -> None:
    if x.ndim != 4 or images.ndim != 1 or boxes.shape != (*images.shape, 4):
        raise ShapeError(
            "roi_align: expected an input [N, C, H, W], boxes [K, 4] and images [K], "
            f"got {x.type}, {boxes.type} and {images.type}"
        )
    if not x.type.is_float or x.dtype != boxes.dtype:
        raise DTypeError(f"roi_align: expected floats of one dtype, got {x.type} and {boxes.type}")
    if len(size) != 2 or min(size) < 1:
        raise ArgumentError(f"roi_align: expected a positive height and width, got {size}")
    if mode not in ("avg", "max"):
        raise ArgumentError(f"roi_align: expected the mode 'avg' or 'max', got {mode!r}")
