"""One convolution as ordinary kernels.

    outputs:            Aᵀ [ (Bᵀ image B) · (G filters Gᵀ) ] A       summed over the channels
    weight gradient:    Gᵀ [ (Bᵀ image B) · (A cotangent Aᵀ) ] G     summed over the tiles

Each operand is copied and transformed, a product is taken for each point of a tile, and that is
transformed back and handed to the epilogue.

The copies evaluate the operands' expressions, pad to whole tiles and put channels innermost. The
transforms between them therefore have no masks, and are the same for every layer of one shape.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from pullback.backends.arena import CACHE_LINE
from pullback.backends.cpu.schedule import Context
from pullback.backends.cpu.schedule.contraction import with_product
from pullback.backends.cpu.winograd import matrices
from pullback.backends.cpu.winograd.geometry import Tiling
from pullback.backends.cpu.winograd.matrices import TAPS, Matrix
from pullback.ir import Size, sizes
from pullback.ir.kernels import (
    Buffer,
    Contraction,
    Kernel,
    Load,
    MapReduce,
    Operand,
    Scalar,
    Store,
    scalars,
)
from pullback.ir.kernels.axes import quotients_in, refined, sizes_in
from pullback.ir.kernels.indexing import extent, flat_index
from pullback.ir.sizes import Name
from pullback.ir.types import FLOAT32

Index: TypeAlias = "Name | Size"
Square: TypeAlias = Callable[[int, int], Load]
"""The cells of one tile, by row and column."""


@dataclass(frozen=True)
class _Array:
    """A row-major temporary. Subscripts are axes or sizes."""

    buffer: Buffer
    shape: tuple[Size, ...]

    @classmethod
    def of(cls, name: str, *shape: Index) -> _Array:
        lengths = tuple(extent(n) if isinstance(n, Name) else n for n in shape)
        return cls(Buffer(name, FLOAT32, sizes.product(lengths)), lengths)

    def __call__(self, *index: Index) -> Load:
        at = [_position(i) if isinstance(i, Name) else i for i in index]
        return Load(self.buffer, flat_index(at, self.shape), ())


def winograd_kernels(tiling: Tiling, context: Context) -> list[Kernel]:
    builder = _Builder(tiling, context)
    builder.weight_gradient() if tiling.convolution.is_weight_gradient else builder.outputs()
    origin = tiling.convolution.kernel.origin
    return [dataclasses.replace(kernel, origin=origin) for kernel in builder.kernels]


class _Builder:
    def __init__(self, tiling: Tiling, context: Context) -> None:
        self.conv = conv = tiling.convolution
        self.context, self.side, self.panel = context, tiling.side, tiling.panel
        self.span = tiling.side + TAPS - 1
        self.transforms = matrices.transforms(tiling.side)
        self.kernels: list[Kernel] = []
        self.images = (*conv.shared, *conv.examples)
        self.tiles = tuple(
            Name(f"%tile{i}", sizes.ceil_divide(extent(place), tiling.side))
            for i, place in enumerate(conv.places)
        )
        self.point = Name("%point", self.span**2)
        self.panels = Name("%panels", sizes.ceil_divide(extent(conv.filter), tiling.panel))
        self.lane = Name("%lane", tiling.panel)
        self.wide = self.panels, self.lane
        self.filter = Name("%filter", extent(self.panels) * tiling.panel)
        self.in_panel = _position(self.panels) * tiling.panel + self.lane.size

    def outputs(self) -> None:
        conv, images, tiles, wide = self.conv, self.images, self.tiles, self.wide
        image, filters = self._image(), self._filters()
        products = self._by_point("products", (*images, *tiles), self.filter)
        axes = (*images, *tiles, self.point, *wide)
        self._product(
            axes, [conv.channel], image, filters, products(self.point.size, self.in_panel)
        )
        padded = _Array.of("outputs", *images, *(extent(t) * self.side for t in tiles), self.filter)
        self._transform(
            (*images, *tiles, *wide),
            matrices.transposed(self.transforms.outputs),
            lambda i, j: products(i * self.span + j, self.in_panel),
            lambda i, j: padded(*images, *self._pixel(i, j), self.in_panel),
        )
        self._epilogue(padded(*images, *conv.places, conv.filter))

    def weight_gradient(self) -> None:
        conv, context = self.conv, self.context
        image = self._image()
        whole = self._tiled(
            "cotangent", conv.other, conv.places, conv.filter, self.transforms.outputs
        )
        cotangent = scalars.Substitution({self.filter: self.in_panel}).scalar(whole)
        # Where an image outweighs a gradient, each gets its own, and so needs no other core's work.
        widths = context.extent(conv.channel), context.extent(conv.filter)
        is_apart = 2 * TAPS**2 * math.prod(widths) <= context.volume(conv.places) * sum(widths)
        apart, together = (conv.examples, ()) if is_apart else ((), conv.examples)
        inner = (*conv.shared, self.panels, conv.channel)
        outer = (*apart, *inner)
        products = self._by_point("products", outer, self.lane)
        axes = (*outer, self.point, self.lane)
        self._product(
            axes,
            (*together, *self.tiles),
            image,
            cotangent,
            products(self.point.size, self.lane.size),
        )
        taps = _Array.of("taps", *outer, TAPS, TAPS, self.lane)
        self._transform(
            (*outer, self.lane),
            matrices.transposed(self.transforms.filters),
            lambda i, j: products(i * self.span + j, self.lane.size),
            lambda i, j: taps(*outer, i, j, self.lane),
        )
        axes = (*inner, *conv.taps, self.lane)
        gradient = taps(*apart, *axes)
        if apart:
            total = _Array.of("total", *axes)(*axes)
            store = Store(total.buffer, total.index, gradient, "add")
            self.kernels.append(MapReduce(_real((*apart, *axes)), (store,)))
            gradient = total
        position = conv.filter.size
        self._epilogue(
            scalars.Substitution(
                {self.panels: position // self.panel, self.lane: position % self.panel}
            ).scalar(gradient)
        )

    def _image(self) -> Load:
        conv = self.conv
        return self._tiled(
            "image", conv.image, conv.positions, conv.channel, self.transforms.inputs
        )

    def _tiled(
        self, name: str, value: Scalar, grid: Sequence[Name], channel: Name, matrix: Matrix
    ) -> Load:
        """An operand over pixels, cut into tiles and transformed. Returns it at `self.point`."""
        halo = len(matrix[0]) - self.side
        pixels = [
            Name(f"%pixel{i}", extent(t) * self.side + halo) for i, t in enumerate(self.tiles)
        ]
        wide = self.filter if channel == self.conv.filter else channel
        padded = _Array.of(name, *self.images, *pixels, wide)
        positions = {
            old: new.size for old, new in zip((*grid, channel), (*pixels, wide), strict=True)
        }
        axes = (*self.images, *pixels, wide)
        self._map(axes, [(padded(*axes), _within(value, positions))])
        transformed = self._by_point(f"{name}.transformed", (*self.images, *self.tiles), wide)
        self._transform(
            (*self.images, *self.tiles, wide),
            matrix,
            lambda i, j: padded(*self.images, *self._pixel(i, j), wide),
            lambda i, j: transformed(i * self.span + j, wide.size),
        )
        return transformed(self.point.size, wide.size)

    def _filters(self) -> Load:
        """Transformed, and laid out in the panels that the product reads."""
        conv = self.conv
        outer, inner = (*conv.shared, self.panels), (conv.channel, self.lane)
        source = max(scalars.loads_in([conv.other]), key=lambda x: len(x.names), default=None)
        # The copy walks its source forwards, so that flipped filters are still read in vectors.
        is_flipped = source is not None and self.context.stride(source.index, conv.taps[1]) < 0

        def tap(i: Size) -> Size:
            return TAPS - 1 - i if is_flipped else i

        plain = _Array.of("filters", *outer, conv.channel, TAPS, TAPS, self.lane)
        axes = (*outer, conv.channel, *conv.taps, self.lane)
        positions = {conv.filter: self.in_panel} | {axis: tap(axis.size) for axis in conv.taps}
        self._map(axes, [(plain(*axes), _within(conv.other, positions))])
        transformed = self._by_point("filters.transformed", (*outer, conv.channel), self.lane)
        self._transform(
            (*outer, *inner),
            self.transforms.filters,
            lambda i, j: plain(*outer, conv.channel, tap(i), tap(j), self.lane),
            lambda i, j: transformed(i * self.span + j, self.lane.size),
        )
        return transformed(self.point.size, self.lane.size)

    def _by_point(
        self, name: str, squares: Sequence[Name], channel: Name
    ) -> Callable[[Size, Size], Load]:
        """A temporary with a row of channels for each point of each transformed square."""
        # One spare cache line keeps neighbouring squares out of each other's cache sets.
        pitch = extent(self.point) * extent(channel) + CACHE_LINE // FLOAT32.itemsize
        array = _Array.of(name, *squares, pitch)
        return lambda point, at: array(*squares, point * extent(channel) + at)

    def _pixel(self, i: int, j: int) -> list[Size]:
        return [_position(tile) * self.side + k for tile, k in zip(self.tiles, (i, j), strict=True)]

    def _transform(self, axes: Sequence[Name], matrix: Matrix, old: Square, new: Square) -> None:
        given, made = range(len(matrix[0])), range(len(matrix))
        values = matrices.on_both_axes(matrix, [[old(i, j) for j in given] for i in given])
        self._map(axes, [(new(i, j), values[i][j]) for i, j in itertools.product(made, made)])

    def _product(
        self, axes: Sequence[Name], summed: Sequence[Name], left: Scalar, right: Scalar, into: Load
    ) -> None:
        operands = (load.buffer.count for load in scalars.loads_in([left, right]))
        store = Store(into.buffer, into.index, scalars.Product(FLOAT32))
        if max(map(self.context.size, operands)) > 1.5 * self.context.size(into.buffer.count):
            # As a running sum, it can take its operands a strip of the depth at a time.
            self._map(axes, [(into, scalars.literal(0, FLOAT32))])
            store = dataclasses.replace(store, combine="add")
        sides = Operand(left), Operand(right)
        self.kernels.append(Contraction(_real(axes), (store,), _real(summed), *sides))

    def _map(self, axes: Sequence[Name], writes: Sequence[tuple[Load, Scalar]]) -> None:
        stores = tuple(Store(place.buffer, place.index, value) for place, value in writes)
        self.kernels.append(MapReduce(_real(axes), stores))

    def _epilogue(self, product: Scalar) -> None:
        kernel = self.conv.kernel
        whole = with_product(MapReduce(kernel.axes, kernel.stores), product)
        filters = self.conv.filter
        if extent(filters) % self.panel and any(map(any, map(quotients_in, sizes_in(whole)))):
            # The last panel is short.
            inside = {filters: scalars.in_range(self.in_panel, extent(filters))}
            masked = whole.rewritten(scalars.MaskedSubstitution({filters: self.in_panel}, inside))
            stores = tuple(dataclasses.replace(s, when=inside[filters]) for s in masked.stores)
            axes = _real([*(axis for axis in whole.axes if axis != filters), *self.wide])
            whole = MapReduce(axes, stores)
        self.kernels.append(refined(whole))


def _position(axis: Name) -> Size:
    return 0 if extent(axis) == 1 else axis.size


def _real(axes: Sequence[Name]) -> tuple[Name, ...]:
    return tuple(axis for axis in axes if extent(axis) != 1)


def _within(value: Scalar, positions: Mapping[Name, Size]) -> Scalar:
    """The value at these positions of its axes, and zero beyond their ends."""
    limits = {axis: scalars.in_range(at, extent(axis)) for axis, at in positions.items()}
    inside = scalars.conditions(itertools.chain(*limits.values()))
    moved = scalars.MaskedSubstitution(positions, limits).scalar(value)
    if isinstance(moved, Load) and set(inside) <= set(moved.when):
        return moved
    return scalars.apply("select", scalars.holds(inside), moved, scalars.literal(0, FLOAT32))
