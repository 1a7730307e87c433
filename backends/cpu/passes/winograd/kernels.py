"""One convolution as ordinary kernels.

    outputs:            Aᵀ [ (Bᵀ image B) · (G filters Gᵀ) ] A       summed over the channels
    weight gradient:    Gᵀ [ (Bᵀ image B) · (A cotangent Aᵀ) ] G     summed over the tiles

Each operand is copied and transformed, a product is taken for each point of a tile, and that is
transformed back and handed to the epilogue.

The copies evaluate the operands' expressions, pad to whole tiles and put channels innermost. The
transforms between them therefore have no masks, and are the same for every layer of one shape.

The last transform also tests each tile of results, and a repair sums those that fail directly.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from pullback.backends.cpu.passes.winograd import matrices, spoilage
from pullback.backends.cpu.passes.winograd.geometry import Tiling
from pullback.backends.cpu.passes.winograd.matrices import TAPS, Matrix
from pullback.backends.cpu.schedule import Context
from pullback.backends.cpu.schedule.repairs import Repair
from pullback.backends.runtime.workspace import CACHE_LINE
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
from pullback.ir.kernels.scalars import Conditions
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
        self.is_frozen = tiling.is_frozen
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
        (pixels, image), (weight, filters) = self._image(), self._filters()
        products = self._by_point("products", (*images, *tiles), self.filter)
        axes = (*images, *tiles, self.point, *wide)
        self._product(
            axes, [conv.channel], image, filters, products(self.point.size, self.in_panel)
        )
        padded = _Array.of("outputs", *images, *(extent(t) * self.side for t in tiles), self.filter)

        def output(i: Size, j: Size) -> Load:
            return padded(*images, *self._pixel(i, j), self.in_panel)

        def exists(i: int, j: int) -> Conditions:
            limits = map(scalars.in_range, self._pixel(i, j), map(extent, conv.places))
            return scalars.conditions(itertools.chain(*limits))

        results, scale = self._transformed_back(self.transforms.outputs, products, self.in_panel)
        patches = (*images, *tiles, self.panels)
        is_spoiled = self._test(
            patches,
            spoilage.margins([(value, exists(*cell)) for cell, value in results.items()], scale),
            [_storing(output(*cell), value) for cell, value in results.items()],
        )
        row, column = (Name(f"%cell{i}", self.side) for i in range(2))
        under = self._pixel(row.size + conv.taps[0].size, column.size + conv.taps[1].size)
        self._repair(
            (*patches, row, column, conv.channel, *conv.taps),
            output(row.size, column.size),
            scalars.apply("multiply", pixels(*images, *under, conv.channel), weight),
            is_spoiled,
        )
        self._epilogue(padded(*images, *conv.places, conv.filter))

    def weight_gradient(self) -> None:
        conv, context = self.conv, self.context
        _, image = self._image()
        _, whole = self._tiled(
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
        results, scale = self._transformed_back(self.transforms.filters, products, self.lane.size)
        stores = [_storing(taps(*outer, *cell, self.lane), x) for cell, x in results.items()]
        axes = (*inner, *conv.taps, self.lane)
        if apart:
            scales = _Array.of("scales", *outer, self.lane)(*outer, self.lane)
            stores.append(_storing(scales, scale))
            self.kernels.append(MapReduce(_real((*outer, self.lane)), tuple(stores)))
            taps, stores = self._over_examples("total", "add", taps(*apart, *axes), axes), []
            largest = self._over_examples("scale", "maximum", scales, (*inner, self.lane))
            scale = largest(*inner, self.lane)
            results = {cell: taps(*inner, *cell, self.lane) for cell in results}
        gradient = taps(*axes)
        margins = spoilage.margins([(value, ()) for value in results.values()], scale)
        is_spoiled = self._test(inner, margins, stores)
        # The copies have gone with their strips, so this evaluates the operands again.
        slid = zip(conv.positions, conv.places, conv.taps, strict=True)
        under = scalars.Substitution({name: place.size + tap.size for name, place, tap in slid})
        term = scalars.apply("multiply", under.scalar(conv.image), self._other())
        self._repair((*inner, *conv.taps, *conv.examples, *conv.places), gradient, term, is_spoiled)
        position = conv.filter.size
        self._epilogue(
            scalars.Substitution(
                {self.panels: position // self.panel, self.lane: position % self.panel}
            ).scalar(gradient)
        )

    def _other(self) -> Scalar:
        return _within(self.conv.other, {self.conv.filter: self.in_panel})

    def _image(self) -> tuple[_Array, Load]:
        conv = self.conv
        return self._tiled(
            "image", conv.image, conv.positions, conv.channel, self.transforms.inputs
        )

    def _tiled(
        self, name: str, value: Scalar, grid: Sequence[Name], channel: Name, matrix: Matrix
    ) -> tuple[_Array, Load]:
        """The copy of an operand over pixels, and its transformed tiles at `self.point`."""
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
        return padded, transformed(self.point.size, wide.size)

    def _filters(self) -> tuple[Scalar, Load]:
        """By panel and lane: as they are at `conv.taps`, and transformed at `self.point`."""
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
        if self.is_frozen:
            # They come from far away, so each product's are one run of memory.
            shape = (*conv.shared, self.point, self.panels, *inner)
            array = _Array.of("filters.transformed", *shape)

            def transformed(point: Size, at: Size) -> Load:
                return array(*conv.shared, point, self.panels, conv.channel, at)

        self._transform(
            (*outer, *inner),
            self.transforms.filters,
            lambda i, j: plain(*outer, conv.channel, tap(i), tap(j), self.lane),
            lambda i, j: transformed(i * self.span + j, self.lane.size),
        )
        weight: Scalar = plain(*outer, conv.channel, *(tap(a.size) for a in conv.taps), self.lane)
        room = self.context.machine.cache_bytes // FLOAT32.itemsize
        if self.is_frozen or self.context.size(plain.buffer.count) > 4 * room:
            # The copy should be free to go: with the preparation, or if large with its strip.
            weight = self._other()
        return weight, transformed(self.point.size, self.lane.size)

    def _by_point(
        self, name: str, squares: Sequence[Name], channel: Name
    ) -> Callable[[Size, Size], Load]:
        """A temporary with a row of channels for each point of each transformed square."""
        # One spare cache line keeps neighbouring squares out of each other's cache sets.
        pitch = extent(self.point) * extent(channel) + CACHE_LINE // FLOAT32.itemsize
        array = _Array.of(name, *squares, pitch)
        return lambda point, at: array(*squares, point * extent(channel) + at)

    def _pixel(self, i: Size, j: Size) -> list[Size]:
        return [_position(tile) * self.side + k for tile, k in zip(self.tiles, (i, j), strict=True)]

    def _transform(self, axes: Sequence[Name], matrix: Matrix, old: Square, new: Square) -> None:
        values = _transformed(matrix, old)
        self._map(axes, [(new(*cell), value) for cell, value in values.items()])

    def _transformed_back(
        self, matrix: Matrix, products: Callable[[Size, Size], Load], at: Size
    ) -> tuple[dict[tuple[int, int], Scalar], Scalar]:
        """The results by row and column, and the scale of what they come from."""

        def product(i: int, j: int) -> Load:
            return products(i * self.span + j, at)

        results = _transformed(matrices.transposed(matrix), product)
        return results, spoilage.scale(product, self.span)

    def _over_examples(self, name: str, combine: str, term: Scalar, axes: Sequence[Name]) -> _Array:
        result = _Array.of(name, *axes)
        store = _storing(result(*axes), term, combine)
        self.kernels.append(MapReduce(_real((*self.conv.examples, *axes)), (store,)))
        return result

    def _test(
        self, patches: Sequence[Name], margins: Sequence[Scalar], besides: Sequence[Store]
    ) -> Conditions:
        """Where a patch is spoiled. That is one tile of results, for one panel of filters."""
        # A panel apart, like all else, so that strips can be as short as without them.
        array = _Array.of("margins", *patches, self.panel)
        sums = [array(*patches, i) for i in range(len(margins))]
        adding = (_storing(*pair, "add") for pair in zip(sums, margins, strict=True))
        self.kernels.append(MapReduce(_real((*patches, self.lane)), (*besides, *adding)))
        return spoilage.is_spoiled(sums)

    def _repair(self, axes: Sequence[Name], into: Load, term: Scalar, when: Conditions) -> None:
        store = Store(into.buffer, into.index, term, "add", when)
        self.kernels.append(Repair(_real((*axes, self.lane)), (store,)))

    def _product(
        self, axes: Sequence[Name], summed: Sequence[Name], left: Scalar, right: Scalar, into: Load
    ) -> None:
        operands = (load.buffer.count for load in scalars.loads_in([left, right]))
        store = _storing(into, scalars.Product(FLOAT32))
        is_deep = max(map(self.context.size, operands)) > 1.5 * self.context.size(into.buffer.count)
        if is_deep and not self.is_frozen:
            # As a running sum, it can take its operands a strip of the depth at a time.
            self._map(axes, [(into, scalars.literal(0, FLOAT32))])
            store = dataclasses.replace(store, combine="add")
        sides = Operand(left), Operand(right)
        self.kernels.append(Contraction(_real(axes), (store,), _real(summed), *sides))

    def _map(self, axes: Sequence[Name], writes: Sequence[tuple[Load, Scalar]]) -> None:
        stores = tuple(_storing(place, value) for place, value in writes)
        self.kernels.append(MapReduce(_real(axes), stores))

    def _epilogue(self, product: Scalar) -> None:
        kernel = self.conv.kernel
        whole = MapReduce(kernel.axes, kernel.stores).rewritten(scalars.product_as(product))
        filters = self.conv.filter
        if extent(filters) % self.panel and any(map(any, map(quotients_in, sizes_in(whole)))):
            # The last panel is short.
            inside = {filters: scalars.in_range(self.in_panel, extent(filters))}
            masked = whole.rewritten(scalars.MaskedSubstitution({filters: self.in_panel}, inside))
            stores = tuple(dataclasses.replace(s, when=inside[filters]) for s in masked.stores)
            axes = _real([*(axis for axis in whole.axes if axis != filters), *self.wide])
            whole = MapReduce(axes, stores)
        self.kernels.append(refined(whole))


def _transformed(matrix: Matrix, old: Square) -> dict[tuple[int, int], Scalar]:
    given, made = range(len(matrix[0])), range(len(matrix))
    values = matrices.on_both_axes(matrix, [[old(i, j) for j in given] for i in given])
    return {(i, j): values[i][j] for i, j in itertools.product(made, made)}


def _storing(place: Load, value: Scalar, combine: str | None = None) -> Store:
    return Store(place.buffer, place.index, value, combine)


def _position(axis: Name) -> Size:
    return 0 if extent(axis) == 1 else axis.size


def _real(axes: Sequence[Name]) -> tuple[Name, ...]:
    return tuple(axis for axis in axes if extent(axis) != 1)


def _within(value: Scalar, positions: Mapping[Name, Size]) -> Scalar:
    """The value at these positions of its axes, and zero beyond their ends."""
    limits = {axis: scalars.in_range(at, extent(axis)) for axis, at in positions.items()}
    inside = scalars.conditions(itertools.chain(*limits.values()))
    moved = scalars.MaskedSubstitution(positions, limits).scalar(value)
    if scalars.is_masked(moved, inside):
        return moved
    return scalars.apply("select", scalars.holds(inside), moved, scalars.literal(0, FLOAT32))
