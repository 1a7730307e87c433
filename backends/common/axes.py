"""Reshaping a kernel's iteration space: merging, ordering and blocking its axes."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from pullback.ir import Size, sizes
from pullback.ir.kernels import Estimator, MapReduce, scalars
from pullback.ir.kernels.axes import accesses, quotients_in, sizes_in
from pullback.ir.kernels.indexing import axes_in, extent
from pullback.ir.sizes import Name


def merge_values(outer: Name, inner: Name) -> tuple[Name, dict[Name, Size]]:
    """One axis for both, and each of them in terms of it."""
    both = Name(outer.text + inner.text.lstrip("%"), extent(outer) * extent(inner))
    return both, {outer: both.size // extent(inner), inner: both.size % extent(inner)}


def moves_as_one(size: Size, outer: Name, inner: Name) -> bool:
    """Whether `size` depends on the two axes only through `outer * extent(inner) + inner`."""
    # What an index reads from memory is a load of its own, with its own index.
    size = sizes.total(
        sizes.Symbolic({monomial: c}) if monomial else c
        for monomial, c in sizes.terms_of(size).items()
        if not (len(monomial) == 1 and isinstance(monomial[0], scalars.Data))
    )
    step = sizes.slope(size, inner)
    return step is not None and sizes.slope(size, outer) == step * extent(inner)


def coalesced(kernel: MapReduce, lanes: int) -> MapReduce:
    """Merge axes that every access walks as one, so that short rows still fill vectors."""
    everything = sizes_in(kernel)
    addresses = {access.index for access in accesses(kernel)}
    for outer, inner in itertools.permutations(kernel.axes, 2):
        if not all(moves_as_one(address, outer, inner) for address in addresses):
            continue
        # A condition on the outer axis alone survives merging, at the price of a vector mask.
        is_short = isinstance(length := extent(inner), int) and length < lanes
        if not is_short and not all(moves_as_one(size, outer, inner) for size in everything):
            continue
        both, values = merge_values(outer, inner)
        merged = kernel.reindexed(
            [both if a is outer else a for a in kernel.axes if a is not inner], values
        )
        if not any(both in q.names for size in sizes_in(merged) for q in quotients_in(size)):
            return coalesced(merged, lanes)
    return kernel


def in_memory_order(kernel: MapReduce, estimate: Estimator) -> MapReduce:
    """Outermost first, by each axis's smallest stride among the accesses that carry the traffic."""
    indices = {access.index for access in accesses(kernel)}
    reach = {index: estimate.volume(axes_in(index) & set(kernel.axes)) for index in indices}
    heavy = [index for index in indices if 16 * reach[index] >= max(reach.values())]

    def strides(axis: Name) -> tuple[float, float]:
        moving = [abs(s) for index in heavy if (s := estimate.stride(index, axis))]
        written = abs(estimate.stride(kernel.stores[0].index, axis))
        return min(moving, default=0), written

    return dataclasses.replace(kernel, axes=tuple(sorted(kernel.axes, key=strides, reverse=True)))


@dataclass(frozen=True)
class Block:
    """An axis cut into blocks: `axis = origin + inner`. The last block may be short."""

    outer: Name | None
    """Counts the blocks, unless there is only one."""
    inner: Name | None
    """Counts within a block, unless it has only one point."""
    origin: Size
    length: Size

    @property
    def offset(self) -> Size:
        return self.inner.size if self.inner else 0

    @property
    def number(self) -> Size:
        return self.outer.size if self.outer else 0

    @property
    def count(self) -> Size:
        return extent(self.outer) if self.outer else 1


def cut(axis: Name, length: int | None) -> Block:
    """Blocks of `length`. None keeps the axis whole."""
    whole = extent(axis)
    if length is None or sizes.at_most(whole, length):
        return Block(None, axis, 0, whole)
    outer = Name(axis.text + "o", sizes.ceil_divide(whole, length))
    origin = outer.size * length
    actual = length if whole % length == 0 else sizes.minimum(length, whole - origin)
    return Block(outer, Name(axis.text + "i", actual) if length > 1 else None, origin, actual)


def within(blocks: Mapping[Name, Block]) -> dict[Name, Size]:
    """Each axis in terms of its block."""
    return {axis: block.origin + block.offset for axis, block in blocks.items()}


def inner_axes(blocks: Mapping[Name, Block], axes: Sequence[Name]) -> tuple[Name, ...]:
    return _present(blocks, axes, lambda block: block.inner)


def outer_axes(blocks: Mapping[Name, Block], axes: Sequence[Name]) -> tuple[Name, ...]:
    return _present(blocks, axes, lambda block: block.outer)


def _present(
    blocks: Mapping[Name, Block], axes: Sequence[Name], pick: Callable[[Block], Name | None]
) -> tuple[Name, ...]:
    return tuple(name for axis in axes if (name := pick(blocks[axis])) is not None)
