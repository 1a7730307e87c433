"""Lay out what a gather or a scatter touches, so that it moves whole rows in vectors.

    y[c, p] = x[c, i[p]] * g[c, p]   ->   x'[r, c] = x[c, r];  g'[p, c] = g[c, p]
                                          y'[p, c] = x'[i[p], c] * g'[p, c]
                                          y[c, p] = y'[p, c]

Vectors cannot run along p, where every element needs a load of its own, or may collide. A row
of three colours is padded to four, which takes the masks off every access. The copies are ordinary
maps, so fusion folds them into their neighbours.

So short a row would leave most lanes idle. A gather of those copies only its table, and names each
element of the row, for the backend to load them as one.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from pullback.ir import DType, Size, sizes
from pullback.ir.kernels import (
    Buffer,
    Contraction,
    Estimator,
    Kernel,
    Load,
    MapReduce,
    Scalar,
    Store,
    Target,
    scalars,
)
from pullback.ir.kernels.axes import (
    accesses,
    points_of,
    redirected,
    refined,
    replaced,
    unrolled,
)
from pullback.ir.kernels.indexing import axes_in, extent, flat_index, is_tiny, volume
from pullback.ir.sizes import Name


@dataclass(frozen=True)
class Staged:
    before: list[MapReduce]
    kernel: Kernel
    after: list[MapReduce]

    def filling(self, value: Scalar) -> MapReduce:
        """The map that sets all that a scatter may touch to `value`."""
        (store,) = self.kernel.stores
        cell = Name("%cell", store.buffer.count)
        region = _region(store) if scalars.data_in(store.index) else None
        region = region or _Region(cell.size, {cell: cell.size})
        return MapReduce(tuple(region.values), (Store(store.buffer, region.index, value),))


@dataclass(frozen=True)
class _Region:
    """All that an access may touch. An index that is data counts as one more axis."""

    index: Size
    values: dict[Name, Size]
    """What each axis stands for in the kernel."""


class RowStager:
    def __init__(
        self, estimate: Estimator, target: Target, new_buffer: Callable[[str, DType, Size], Buffer]
    ) -> None:
        self._estimate, self._short_row, self._new_buffer = estimate, target.short_row, new_buffer
        self._copies: dict[Hashable, Buffer] = {}

    def stage(self, kernel: Kernel) -> Staged:
        if not kernel.is_indexed_by_data:
            return Staged([], kernel, [])
        kernel = refined(kernel)
        regions = {access: _region(access) for access in accesses(kernel)}
        tables = [a for a, region in regions.items() if region and scalars.data_in(a.index)]
        main = max(tables, key=self._reach, default=None)
        row, may_copy = self._row(main, tables) if main else ([], False)
        if not row:
            return Staged([], kernel, [])
        lane = row[-1]
        # Where the lane only decides which row is picked, no copy could put it innermost.
        along = {
            access: region if region and lane in region.values else None
            for access, region in regions.items()
            if lane in axes_in(access.index)
        }
        if isinstance(kernel, Contraction):
            along = {access: along[access] for access in along if access in tables}
        may_pad = may_copy and all(along.values()) and not isinstance(kernel, Contraction)
        wide = _padded(lane, self._short_row) if may_pad else lane
        moved = {
            access: region
            for access, region in along.items()
            if region and (wide != lane or sizes.slope(access.index, lane) not in (1, -1))
        }
        is_short = may_pad and row == [lane] and is_tiny(lane)
        # If all the rest lies in rows already, nothing needs transposing.
        if is_short and isinstance(kernel, MapReduce) and moved.keys() - tables:
            only_tables = {access: moved[access] for access in moved if access in tables}
            staged = self._with_copies(kernel, only_tables, row, wide)
            return dataclasses.replace(staged, kernel=_written_out(staged.kernel, lane))
        staged = self._with_copies(kernel, moved, row, wide)
        if wide == lane:
            return staged
        return dataclasses.replace(staged, kernel=_widened(staged.kernel, lane, wide))

    def _reach(self, access: Load | Store) -> int:
        return self._estimate.volume(axes_in(access.index))

    def _row(self, main: Load | Store, tables: Sequence[Load | Store]) -> tuple[list[Name], bool]:
        """The axes within a row, the one for the lanes last; and whether a copy would pay."""
        picks = {name for value in scalars.data_in(main.index) for name in value.names}
        strides = {
            a: abs(self._estimate.stride(main.index, a)) for a in axes_in(main.index) - picks
        }
        row = sorted(strides, key=lambda axis: (-strides[axis], axis.text))
        traffic = sum(self._reach(access) for access in tables if access.buffer is main.buffer)
        may_copy = traffic >= self._estimate.size(main.buffer.count)
        by_length = sorted(row, key=self._estimate.extent)
        if row and strides[row[-1]] != 1:
            row = by_length if may_copy else []
        elif row and may_copy:
            own, longest = (self._estimate.extent(order[-1]) for order in (row, by_length))
            row = by_length if own <= self._short_row <= longest // 2 else row
        return row, may_copy

    def _with_copies(
        self, kernel: Kernel, moved: dict[Load | Store, _Region], row: Sequence[Name], wide: Name
    ) -> Staged:
        lane = row[-1]
        before, after = [], []
        places: dict[Load | Store, tuple[Buffer, Size]] = {}
        for access, region in moved.items():
            outer = sorted(
                (axis for axis in region.values if axis not in row),
                key=lambda axis: (-abs(self._estimate.stride(region.index, axis)), axis.text),
            )
            order = [*outer, *(axis for axis in row if axis in region.values)]
            # Axes named by their position, so that kernels which need the same copy share it.
            axes = [Name(f"%s{i}", extent(axis)) for i, axis in enumerate(order)]
            if isinstance(access, Load):
                axes[-1] = Name(axes[-1].text, extent(wide))
            shape = [*map(extent, axes[:-1]), extent(wide)]
            own = flat_index([axis.size for axis in axes], shape)
            renamed = {old: new.size for old, new in zip(order, axes, strict=True)}
            source = sizes.substitute(region.index, renamed)
            key = access.buffer, source, *axes
            is_new = key not in self._copies or isinstance(access, Store)
            if is_new:
                count = volume(axes[:-1]) * extent(wide)
                self._copies[key] = self._new_buffer("rows", access.buffer.dtype, count)
            copy = self._copies[key]
            if isinstance(access, Store):
                back = Store(access.buffer, source, scalars.load(copy, own))
                after.append(MapReduce(tuple(axes), (back,)))
                if volume(axes) != access.buffer.count:
                    del self._copies[key]  # It may be a carry's slot, which the loop overwrites.
            elif is_new:
                inside = scalars.in_range(axes[-1].size, extent(lane))
                element = scalars.load(access.buffer, source, inside)
                before.append(MapReduce(tuple(axes), (Store(copy, own, element),)))
            places[access] = copy, flat_index([region.values[axis] for axis in order], shape)
        return Staged(before, redirected(kernel, places), after)


def lane_axes(kernel: Kernel) -> set[Name]:
    """The axes along which the kernel moves whole rows of a table."""
    indexed = (access.index for access in accesses(kernel) if scalars.data_in(access.index))
    return {axis for index in indexed for axis in axes_in(index) if sizes.slope(index, axis) == 1}


def keeps_rows(kernel: Kernel) -> bool:
    """Whether nothing that the kernel touches lies across the rows that it moves."""
    pairs = itertools.product(lane_axes(kernel), accesses(kernel))
    return all(sizes.slope(access.index, axis) in (0, 1, -1) for axis, access in pairs)


def _region(access: Load | Store) -> _Region | None:
    """None where conditions or arithmetic on the data hide what is touched."""
    found = scalars.data_in(access.index)
    if not found:
        plain = _Region(access.index, _themselves(access.index))
        return None if access.when else plain
    data = scalars.Data(found[0]).size
    limits = [c + data + 1 for c in access.when if not axes_in(c + data) and c != data]
    if len(limits) != 1 or set(access.when) != set(scalars.in_range(data, limits[0])):
        return None
    picked = Name("%picked", limits[0])

    def with_axis(size: Size) -> Size:
        return sizes.map_atoms(size, in_atom)

    def in_atom(atom: sizes.Atom) -> Size:
        if isinstance(atom, scalars.Data):
            return picked.size if atom.size == data else atom.size
        return atom.map_sizes(with_axis)

    index = with_axis(access.index)
    if scalars.data_in(index) or scalars.data_in(limits[0]):
        return None
    return _Region(index, _themselves(index) | {picked: data})


def _themselves(index: Size) -> dict[Name, Size]:
    return {axis: axis.size for axis in sorted(axes_in(index), key=lambda axis: axis.text)}


def _padded(lane: Name, short_row: int) -> Name:
    """To a power of two, if it is short."""
    length = extent(lane)
    if not isinstance(length, int) or length >= short_row:
        return lane
    return Name(lane.text, 1 << (length - 1).bit_length())


def _written_out(kernel: Kernel, axis: Name) -> MapReduce:
    """Without the axis: a store, or a term of a sum, for each of its points."""
    assert isinstance(kernel, MapReduce)
    if axis not in kernel.reduced:
        return unrolled(kernel, [axis])
    (store,) = kernel.stores
    total, *terms = (scalars.Substitution(at).scalar(store.value) for at in points_of([axis]))
    for term in terms:
        total = scalars.combined(store.combine or "add", total, term)
    combine = store.combine if len(kernel.reduced) > 1 else None
    axes = tuple(other for other in kernel.axes if other != axis)
    return MapReduce(axes, (dataclasses.replace(store, value=total, combine=combine),))


def _widened(kernel: Kernel, lane: Name, wide: Name) -> Kernel:
    """The padding is computed along with the rest, but joins no sum."""
    is_real = scalars.holds(scalars.in_range(wide.size, extent(lane)))

    def masked(store: Store) -> Store:
        factors = scalars.float_factors(store.value)
        is_zero = factors and all(isinstance(x, Load) and wide in x.names for x in factors)
        if wide in axes_in(store.index) or (is_zero and store.combine == "add"):
            return store
        value = scalars.apply("select", is_real, store.value, store.identity)
        return dataclasses.replace(store, value=value)

    kernel = replaced(kernel, lane, [wide], wide.size)
    return dataclasses.replace(kernel, stores=tuple(map(masked, kernel.stores)))
