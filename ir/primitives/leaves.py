"""Primitives without inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pullback.ir.graph import Primitive
from pullback.ir.lazy import cached_property
from pullback.ir.sizes import Size
from pullback.ir.text import Titles
from pullback.ir.types import FLOAT32, INT64, Array, TensorType, as_dtype, is_half


class Leaf(Primitive):
    type: TensorType

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return self.type


@dataclass(frozen=True, eq=False)
class Input(Leaf):
    """An argument of a graph. Two inputs are never equal, whatever their labels."""

    label: str
    type: TensorType


@dataclass(frozen=True)
class Const(Leaf):
    """A tensor known at compile time. Held as bytes, so -0.0 and NaN compare by their bits."""

    data: bytes
    type: TensorType

    @classmethod
    def of(cls, value: ArrayLike, dtype: DTypeLike | None = None) -> Const:
        with np.errstate(over="ignore"):
            if dtype is not None and is_half(as_dtype(dtype)):
                value = np.asarray(value, FLOAT32)  # as in a cast
            array = np.asarray(value, dtype)
        return cls(array.tobytes(), TensorType(array.shape, as_dtype(array.dtype)))

    @cached_property
    def value(self) -> Array:
        return np.frombuffer(self.data, self.type.dtype).reshape(self.type.shape)

    def printed(self, title: Titles) -> list[str]:
        return [" ".join(np.array2string(self.value, threshold=8, edgeitems=2).split())]


@dataclass(frozen=True)
class SizeValue(Leaf):
    """A named size, as an int64 scalar."""

    size: Size
    type = TensorType((), INT64)


@dataclass(frozen=True)
class Iota(Leaf):
    """0, 1, …, count − 1 as int64."""

    count: Size

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType((self.count,), INT64)
