"""Primitives that move elements without changing them. All are linear."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING

from pullback.ir import sizes
from pullback.ir.graph import Cotangents, Primitive
from pullback.ir.sizes import Size
from pullback.ir.types import Shape, TensorType

if TYPE_CHECKING:
    from pullback.ir.tensor import Tensor


@dataclass(frozen=True)
class Reshape(Primitive):
    """The same elements, in row-major order, under another shape."""

    shape: Shape

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (x,) = inputs
        result = x.with_shape(self.shape)
        if result.count != x.count:
            self.refuse(f"{result.count} elements for shape {list(self.shape)}", x)
        return result

    def pullback(self, grad: Tensor, result: Tensor, inputs: Sequence[Tensor]) -> Cotangents:
        return [grad.apply(Reshape(inputs[0].shape))]


@dataclass(frozen=True)
class Transpose(Primitive):
    """Axis i of the result is axis `order[i]` of the input."""

    order: tuple[int, ...]

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(map(self.order.index, range(len(self.order))))

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (x,) = inputs
        if sorted(self.order) != list(range(x.rank)):
            self.refuse(f"a permutation of the axes of {x}", list(self.order))
        return x.with_shape(x.shape[axis] for axis in self.order)

    def pullback(self, grad: Tensor, result: Tensor, inputs: Sequence[Tensor]) -> Cotangents:
        return [grad.transpose(self.inverse)]


@dataclass(frozen=True)
class Flip(Primitive):
    axes: tuple[int, ...]

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (x,) = inputs
        require_axes(self, self.axes, x)
        return x

    def pullback(self, grad: Tensor, result: Tensor, inputs: Sequence[Tensor]) -> Cotangents:
        return [grad.apply(self)]


@dataclass(frozen=True)
class Lattice(Primitive):
    """The positions `starts + i * steps` of a larger tensor, with the result's `shape`."""

    starts: tuple[Size, ...]
    steps: tuple[int, ...]
    shape: Shape

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (x,) = inputs
        if not len(self.starts) == len(self.steps) == len(self.shape) == x.rank:
            self.refuse(f"a tensor of rank {len(self.shape)}", x)
        if any(step < 1 for step in self.steps):
            self.refuse("positive steps", list(self.steps))
        return x.with_shape(self.shape)


@dataclass(frozen=True)
class Slice(Lattice):
    """`result[i] = x[starts + i * steps]`. A position outside x reads zero."""

    def pullback(self, grad: Tensor, result: Tensor, inputs: Sequence[Tensor]) -> Cotangents:
        return [grad.apply(Pad(self.starts, self.steps, inputs[0].shape))]


@dataclass(frozen=True)
class Pad(Lattice):
    """`result[starts + i * steps] = x[i]`, and `fill` elsewhere. What falls outside is dropped."""

    fill: float = 0

    def pullback(self, grad: Tensor, result: Tensor, inputs: Sequence[Tensor]) -> Cotangents:
        return [grad.apply(Slice(self.starts, self.steps, inputs[0].shape))]


class Assembly(Primitive):
    """A tensor made of pieces, each of which fills a lattice that no other touches."""

    def places(self, shapes: Sequence[Shape]) -> list[Slice]:
        """For each piece, the slice of the result that equals it."""
        raise NotImplementedError

    def pullback(self, grad: Tensor, result: Tensor, inputs: Sequence[Tensor]) -> Cotangents:
        return [grad.apply(place) for place in self.places([x.shape for x in inputs])]


@dataclass(frozen=True)
class Concat(Assembly):
    axis: int

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        for x in inputs:
            require_axes(self, (self.axis,), x)
        if len({x.with_shape(put(x.shape, self.axis, 0)) for x in inputs}) != 1:
            listed = ", ".join(map(str, inputs)) or "none"
            self.refuse(f"tensors that differ only in axis {self.axis}", listed)
        length = sizes.total(x.shape[self.axis] for x in inputs)
        return inputs[0].with_shape(put(inputs[0].shape, self.axis, length))

    def places(self, shapes: Sequence[Shape]) -> list[Slice]:
        places = []
        start: Size = 0
        for shape in shapes:
            rank = len(shape)
            places.append(Slice(put((0,) * rank, self.axis, start), (1,) * rank, shape))
            start += shape[self.axis]
        return places


@dataclass(frozen=True)
class Interleave(Assembly):
    """`result[phase + i * steps] = piece[i]`, with one piece per phase, in row-major order."""

    steps: tuple[int, ...]
    shape: Shape

    @property
    def phases(self) -> list[Slice]:
        def count(size: Size, start: int, step: int) -> Size:
            return sizes.ceil_divide(size - start, step)

        return [
            Slice(starts, self.steps, tuple(map(count, self.shape, starts, self.steps)))
            for starts in product(*map(range, self.steps))
        ]

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        expected = [inputs[0].with_shape(phase.shape) for phase in self.phases]
        if list(inputs) != expected:
            self.refuse(", ".join(map(str, expected)), ", ".join(map(str, inputs)))
        return inputs[0].with_shape(self.shape)

    def places(self, shapes: Sequence[Shape]) -> list[Slice]:
        return self.phases


def put(shape: Shape, axis: int, size: Size) -> Shape:
    """`shape` with another size at `axis`."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def require_axes(op: Primitive, axes: tuple[int, ...], x: TensorType) -> None:
    if list(axes) != sorted(set(axes) & set(range(x.rank))):
        op.refuse(f"increasing axes of {x}", list(axes))
