"""Rewriting a kernel's axes and accesses: splitting, unrolling and redirecting them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from pullback.ir import sizes
from pullback.ir.kernels import scalars
from pullback.ir.kernels.indexing import extent
from pullback.ir.kernels.plan import Contraction, Loops, MapReduce, Scatter, Store
from pullback.ir.kernels.scalars import Buffer, Load, Scalar, Substitution
from pullback.ir.sizes import Name, Quotient, Size

K = TypeVar("K", bound=Loops)


def accesses(kernel: Loops) -> list[Store | Load]:
    return [*kernel.stores, *kernel.loads]


def sizes_in(kernel: Loops) -> list[Size]:
    """Every index and condition."""
    inner = (size for s in scalars.subexpressions(kernel.roots) for size in s.indices)
    return list(dict.fromkeys([*(i for s in kernel.stores for i in (s.index, *s.when)), *inner]))


def quotients_in(size: Size) -> Iterator[Quotient]:
    atoms = () if isinstance(size, int) else size.all_atoms
    return (atom for atom in atoms if isinstance(atom, Quotient))


def all_axes(kernel: Loops) -> tuple[Name, ...]:
    return kernel.axes + (kernel.summed if isinstance(kernel, Contraction) else ())


def replaced(kernel: K, old: Name, new: Sequence[Name], value: Size) -> K:
    """The kernel with the axes `new` in the place and the role of `old`, which equals `value`."""

    def swapped(axes: Sequence[Name]) -> tuple[Name, ...]:
        return tuple(name for axis in axes for name in (new if axis == old else [axis]))

    kernel = kernel.reindexed(swapped(kernel.axes), {old: value})
    if isinstance(kernel, Contraction):
        return dataclasses.replace(kernel, summed=swapped(kernel.summed))
    if isinstance(kernel, Scatter):
        return dataclasses.replace(kernel, colliding=swapped(kernel.colliding))
    return kernel


def redirected(kernel: K, places: Mapping[Load | Store, tuple[Buffer, Size]]) -> K:
    """The kernel with some accesses moved to another buffer and index."""
    stores = [
        dataclasses.replace(s, buffer=places[s][0], index=places[s][1]) if s in places else s
        for s in kernel.stores
    ]
    return dataclasses.replace(kernel, stores=tuple(stores)).rewritten(_Redirection(places))


class _Redirection(scalars.Rewriter):
    def __init__(self, places: Mapping[Load | Store, tuple[Buffer, Size]]) -> None:
        super().__init__()
        self._places = places

    def scalar(self, old: Scalar) -> Scalar:
        if isinstance(old, Load) and old in self._places:
            old = Load(*self._places[old], old.when)
        return super().scalar(old)


def refined(kernel: K) -> K:
    """Split axes where an index divides them: `i // 4` becomes the outer part of i."""
    for quotient in (q for size in sizes_in(kernel) for q in quotients_in(size)):
        for axis in all_axes(kernel):
            step = sizes.slope(quotient.dividend, axis)
            if not isinstance(step, int) or step == 0 or quotient.divisor % abs(step) != 0:
                continue
            factor = quotient.divisor // abs(step)
            if factor not in (1, extent(axis)) and extent(axis) % factor == 0:
                outer = Name(axis.text + "h", extent(axis) // factor)
                inner = Name(axis.text + "l", factor)
                value = outer.size * factor + inner.size
                return refined(replaced(kernel, axis, (outer, inner), value))
    return kernel


def points_of(axes: Sequence[Name]) -> Iterator[Mapping[Name, Size]]:
    for point in itertools.product(*(range(extent(axis)) for axis in axes)):
        yield dict(zip(axes, point, strict=True))


def unrolled(kernel: MapReduce, axes: Sequence[Name]) -> MapReduce:
    """A map without `axes`, and with a store for each of their points."""
    copies = [Substitution(point) for point in points_of(axes)]
    stores = tuple(store.rewritten(copy) for store in kernel.stores for copy in copies)
    kept = tuple(axis for axis in kernel.axes if axis not in axes)
    return dataclasses.replace(kernel, axes=kept, stores=stores)
