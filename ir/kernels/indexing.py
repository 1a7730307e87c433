"""Questions about axes and indices that both the planner and the backends ask."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from pullback.ir import sizes
from pullback.ir.interning import memoized
from pullback.ir.kernels.scalars import Buffer, Data, Load
from pullback.ir.sizes import Atom, Name, Size
from pullback.ir.types import DType

_FAR = 1e4
_TINY_AXIS = 4


def extent(axis: Name) -> Size:
    assert axis.extent is not None
    return axis.extent


def is_tiny(axis: Name) -> bool:
    """Whether it is better unrolled than looped over."""
    return isinstance(length := extent(axis), int) and 0 < length <= _TINY_AXIS


@memoized
def axes_in(index: Size) -> frozenset[Name]:
    """The loop axes, as opposed to the named sizes."""
    return frozenset(name for name in sizes.names_in(index) if name.extent is not None)


def volume(axes: Iterable[Name]) -> Size:
    return sizes.product(map(extent, axes))


def flat_index(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    flat: Size = 0
    for position, length in zip(index, shape, strict=True):
        flat = flat * length + position
    return flat


def dense_index(axes: Sequence[Name]) -> Size:
    """The number of the present point of the axes, counted row-major."""
    return flat_index([axis.size for axis in axes], list(map(extent, axes)))


def temporary(name: str, dtype: DType, axes: Sequence[Name]) -> Load:
    """This point's element of a new buffer that has one for each point of the axes."""
    return Load(Buffer(name, dtype, volume(axes)), dense_index(axes), ())


def unflatten(flat: Size, shape: Sequence[Size]) -> tuple[Size, ...]:
    """The inverse of `flat_index`."""
    index: list[Size] = []
    outer: Size = 0
    for axis, length in enumerate(shape):
        prefix = flat // sizes.product(shape[axis + 1 :])
        index.append(0 if length == 1 else prefix - outer * length)
        outer = outer if length == 1 else prefix
    return tuple(index)


def dense_axes_at(index: Size, count: Size, address: Size) -> dict[Name, Size] | None:
    """The axes' values where `index` equals `address`, if it visits each of `count` places once."""
    axes = axes_in(index)
    by_stride = {sizes.slope(index, axis): axis for axis in axes}
    values: dict[Name, Size] = {}
    stride: Size = 1
    while (axis := by_stride.pop(stride, None)) is not None:
        values[axis] = address % extent(axis) if by_stride else address
        index, address = index - axis.size * stride, address // extent(axis)
        stride *= extent(axis)
    return values if index == 0 and stride == count else None


class Estimator:
    """Numbers for decisions about speed, from the typical value of each named size.

    A result may depend on them only through the order of its sums.
    """

    def __init__(self, typical_sizes: Mapping[str, int]) -> None:
        self.typical_sizes = typical_sizes

    def at_least(self, least: int) -> Estimator:
        """For choices that must still hold when the named sizes have grown."""
        return Estimator({name: max(n, least) for name, n in self.typical_sizes.items()})

    def size(self, size: Size) -> int:
        """The typical value, with every loop axis at zero."""
        values = {axis.text: 0 for axis in axes_in(size)}
        return sizes.evaluate(size, {**self.typical_sizes, **values})

    def extent(self, axis: Name) -> int:
        return max(self.size(extent(axis)), 1)

    def volume(self, axes: Iterable[Name]) -> int:
        return math.prod(map(self.extent, axes))

    def stride(self, index: Size, axis: Name) -> float:
        """How far `index` moves, on average, for one step of `axis`."""
        if axis not in sizes.names_in(index):
            return 0
        stride = 0.0
        for monomial, coefficient in sizes.terms_of(index).items():
            for atom in monomial:
                if axis in atom.names:
                    others = sizes.product(a.size for a in monomial if a is not atom)
                    stride += coefficient * self._rate(atom, axis) * self._factor(others)
        return stride

    def _factor(self, size: Size) -> int:
        is_data = any(isinstance(atom, Data) for atom in sizes.atoms_in(size))
        return 1 if is_data else max(self.size(size), 1)

    def _rate(self, atom: Atom, axis: Name) -> float:
        if isinstance(atom, sizes.Quotient):
            return self.stride(atom.dividend, axis) / self._factor(atom.divisor)
        if isinstance(atom, sizes.Extremum):
            return self.stride(atom.left, axis) or self.stride(atom.right, axis)
        return _FAR if isinstance(atom, Data) else 1
