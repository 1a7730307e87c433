"""Passing a `Number` through torch's parser and compositions, which want plain ones.

It goes as a *marker*, a value that stands for it within one call, and is swapped back where it
reaches an operator:

    p.add_(1 - beta, g)   ->   p.add_(0.618034, g)   ->   aten.add_(p, g, alpha=1 - beta)

A function that computes with a marker instead, or takes it for a size, needs the number's value.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pullback import ops
from pullback.compiler.frontends.torch.optimizer.numbers import Number, ValueNeeded
from pullback.ir import Array, DType, Tensor, as_tensor
from pullback.ir.types import is_float


class Markers:
    def __init__(self, arguments: Iterable[Any] = ()) -> None:
        """For one call."""
        self._plain = {0, 1, 2, *(x for x in arguments if type(x) in (int, float))}
        self.numbers: dict[float, Number] = {}
        self.unseen: dict[float, Number] = {}

    def mark(self, x: Any) -> Any:
        if type(x) is not Number:
            return x
        if x.kind is bool:
            return bool(x)
        whole = 10_368_890 + len(self.numbers)
        marker = whole if x.kind is int else whole / 2**24  # Both are exact in float32.
        self.numbers[marker] = self.unseen[marker] = x
        return marker

    def operand(self, x: Any, dtype: DType) -> Any:
        """`x`, for an operator that computes in `dtype`."""
        if type(x) not in (int, float) or not self.numbers or x in self._plain:
            return x
        if x not in self.numbers:  # The function may have derived it from a marker.
            raise ValueNeeded(*self.numbers.values())
        self.unseen.pop(x, None)
        number = self.numbers[x]
        return number.value.astype(dtype if is_float(dtype) else number.kind)

    def tensor(self, array: Array) -> Tensor:
        """What `torch.tensor` has made of some numbers."""
        value = as_tensor(array)
        for marker in self.numbers:
            if (is_marker := array == marker).any():
                number = self.operand(marker, array.dtype).astype(array.dtype)
                value = ops.where(is_marker, number, value) if array.ndim else number
        return value
