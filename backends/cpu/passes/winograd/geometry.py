"""Recognise a 3×3 convolution of stride 1 or its weight gradient, and price the ways to do it."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from pullback.backends.cpu.passes.hoisting import is_frozen, stays_narrow
from pullback.backends.cpu.passes.panels import panel_width
from pullback.backends.cpu.passes.winograd.matrices import POINTS, TAPS
from pullback.backends.cpu.schedule import Context
from pullback.backends.runtime.workspace import round_up
from pullback.ir import sizes
from pullback.ir.kernels import Buffer, Contraction, Scalar
from pullback.ir.kernels.indexing import axes_in, extent
from pullback.ir.kernels.scalars import loads_in
from pullback.ir.sizes import Name
from pullback.ir.types import FLOAT32

# Cycles for each vector: copied, passed through a transform, and of a transformed filter, which
# seldom fits the cache.
_COPY = 3.0
_TRANSFORM = 4.0
_FILTER = 9.0
# One that was transformed ahead takes as long to fetch, but that overlaps with the products.
_EXPOSED = 0.2
# The model must promise this share of the direct time, since rounding gets worse.
_WORTHWHILE = 0.85


@dataclass(frozen=True)
class Convolution:
    """Σ image[examples, positions, channels] · other, for each of the `shared` axes."""

    kernel: Contraction
    image: Scalar
    other: Scalar
    """The filters, or in a weight gradient the cotangent."""
    positions: tuple[Name, ...]
    """Each is place + tap."""
    places: tuple[Name, ...]
    taps: tuple[Name, ...]
    channel: Name
    filter: Name
    examples: tuple[Name, ...]
    shared: tuple[Name, ...]

    @property
    def is_weight_gradient(self) -> bool:
        return self.taps[0] in self.kernel.axes


@dataclass(frozen=True)
class Tiling:
    convolution: Convolution
    side: int
    """Of a tile of outputs."""
    panel: int
    """The filters that one register tile spans."""
    is_frozen: bool
    """Whether the filters are transformed once for many calls."""


def best_tiling(kernel: Contraction, frozen: Collection[Buffer], context: Context) -> Tiling | None:
    """None if the kernel is no such convolution, or is best done directly."""
    found = _recognized(kernel)
    if found is None or kernel.left.value.dtype != FLOAT32:
        return None
    channels, filters = context.extent(found.channel), context.extent(found.filter)
    panel = panel_width(filters, FLOAT32, context)
    is_ahead = not found.is_weight_gradient and is_frozen(found.other, frozen)
    is_ahead &= not any(stays_narrow(load.buffer) for load in loads_in([found.other]))
    examples = context.volume(found.examples)
    pixels = examples * context.volume(found.places)

    def cycles(side: int) -> float:
        points = (side + TAPS - 1) ** 2
        tiles = examples * math.prod(-(-context.extent(place) // side) for place in found.places)
        weights = points * channels * round_up(filters, panel)
        moved = (channels + filters) * (tiles * points * _TRANSFORM + pixels * _COPY)
        shorter, longer = sorted([0.55 * tiles, _FILTER])
        return moved + weights * (longer + shorter * (_EXPOSED if is_ahead else 1))

    side = min(POINTS, key=cycles)
    direct = 0.5 * pixels * TAPS**2 * channels * filters
    return Tiling(found, side, panel, is_ahead) if cycles(side) < _WORTHWHILE * direct else None


def _recognized(kernel: Contraction) -> Convolution | None:
    image, other = sorted((kernel.left, kernel.right), key=lambda side: -len(side.positions))
    if len(image.positions) != 2 or other.positions:
        return None
    places, taps = [], []
    for _, index in image.positions:
        # Where both have three points, the summed one is taken for the tap.
        pair = sorted(
            axes_in(index), key=lambda axis: (extent(axis) == TAPS, axis in kernel.summed)
        )
        if len(pair) != 2 or index != sizes.total(axis.size for axis in pair):
            return None
        places.append(pair[0])
        taps.append(pair[1])
    is_gradient = taps[0] in kernel.axes
    summed, kept = (places, taps) if is_gradient else (taps, places)
    if not (set(summed) <= set(kernel.summed) and set(kept) <= set(kernel.axes)):
        return None
    if image.value.names & {*places, *taps} or other.value.names & set(kept):
        return None
    depth = [axis for axis in kernel.summed if axis not in summed]
    free = [axis for axis in kernel.axes if axis not in kept]
    rows = [axis for axis in free if axis not in other.value.names]
    filters = [axis for axis in free if axis not in image.value.names and axis not in rows]
    channels, examples = (rows, depth) if is_gradient else (depth, rows)
    is_fixed = all(isinstance(extent(axis), int) for axis in (*channels, *filters))
    is_fixed &= not is_gradient or all(isinstance(extent(axis), int) for axis in places)
    if len(channels) != 1 or len(filters) != 1 or not is_fixed or set(map(extent, taps)) != {TAPS}:
        return None
    return Convolution(
        kernel,
        image.value,
        other.value,
        tuple(name for name, _ in image.positions),
        tuple(places),
        tuple(taps),
        channels[0],
        filters[0],
        tuple(examples),
        tuple(axis for axis in free if axis not in (*rows, *filters)),
    )
