"""Broadcasting and its adjoint, the sum; and the maximum. All keep the rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pullback.ir.errors import DTypeError
from pullback.ir.graph import Cotangents, Primitive
from pullback.ir.primitives.movement import require_axes
from pullback.ir.types import BOOL, Shape, TensorType

if TYPE_CHECKING:
    from pullback.ir.tensor import Tensor


@dataclass(frozen=True)
class Broadcast(Primitive):
    """Repeat axes of size 1 until the tensor has `shape`."""

    shape: Shape

    def stretched(self, source: Shape) -> tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(source) if size != self.shape[axis])

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (x,) = inputs
        if x.rank != len(self.shape) or any(x.shape[a] != 1 for a in self.stretched(x.shape)):
            self.refuse(f"a shape that stretches to {list(self.shape)}", x)
        return x.with_shape(self.shape)

    def pullback(self, grad: Tensor, result: Tensor, inputs: Sequence[Tensor]) -> Cotangents:
        return [grad.sum(self.stretched(inputs[0].shape), keepdims=True)]


@dataclass(frozen=True)
class Reduction(Primitive):
    """Combine the elements along `axes`, which stay with size 1."""

    axes: tuple[int, ...]

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (x,) = inputs
        require_axes(self, self.axes, x)
        if x.dtype == BOOL:
            self.refuse("numbers", x, DTypeError)
        return x.with_shape(1 if axis in self.axes else size for axis, size in enumerate(x.shape))


@dataclass(frozen=True)
class Sum(Reduction):
    def pullback(self, grad: Tensor, result: Tensor, inputs: Sequence[Tensor]) -> Cotangents:
        return [grad.broadcast_to(inputs[0].shape)]


@dataclass(frozen=True)
class Max(Reduction):
    """NaN wins, and the maximum of nothing is the dtype's lowest value."""

    def pullback(self, grad: Tensor, result: Tensor, inputs: Sequence[Tensor]) -> Cotangents:
        # Ties share the gradient evenly.
        (x,) = inputs
        wins = (x == result) | x.map("isnan")
        return [wins.select(grad / wins.astype(x.dtype).sum(self.axes, keepdims=True), 0)]
