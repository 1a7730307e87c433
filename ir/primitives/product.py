"""The contraction: every matrix product and convolution is one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pullback.ir.errors import DTypeError
from pullback.ir.graph import Cotangents, Node, Primitive
from pullback.ir.sizes import Size
from pullback.ir.text import Titles
from pullback.ir.types import BOOL, TensorType

if TYPE_CHECKING:
    from pullback.ir.tensor import Tensor


@dataclass(frozen=True)
class Contract(Primitive):
    """The einsum `left,right->result`, one letter an axis.

    Each letter stands in at least two of the three, and at most once in each. That makes the
    three symmetric, so each derivative is the same contraction with two of them swapped.
    """

    left: str
    right: str
    result: str

    @property
    def summed(self) -> str:
        return "".join(label for label in self.left if label not in self.result)

    def extents(self, inputs: Sequence[TensorType | Node]) -> dict[str, Size]:
        """The size of each label."""
        found: dict[str, Size] = {}
        for labels, x in zip((self.left, self.right), inputs, strict=True):
            if len(labels) != len(x.shape):
                self.refuse(f"{len(labels)} axes for '{labels}' in '{self}'", x)
            for label, size in zip(labels, x.shape, strict=True):
                if found.setdefault(label, size) != size:
                    self.refuse(f"size {found[label]} for '{label}' in '{self}'", x)
        return found

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        groups = (self.left, self.right, self.result)
        letters = "".join(groups)
        if any(len(set(g)) != len(g) for g in groups) or 1 in map(letters.count, letters):
            self.refuse("each label in two or three places, once in each", f"'{self}'")
        left, right = inputs
        if left.dtype != right.dtype or left.dtype == BOOL:
            self.refuse("numbers of one dtype", f"{left} and {right}", DTypeError)
        return left.with_shape(map(self.extents(inputs).__getitem__, self.result))

    def pullback(self, grad: Tensor, result: Tensor, inputs: Sequence[Tensor]) -> Cotangents:
        left, right = inputs
        return (
            grad.apply(Contract(self.result, self.right, self.left), right),
            left.apply(Contract(self.left, self.result, self.right), grad),
        )

    def printed(self, title: Titles) -> list[str]:
        return [f"'{self}'"]

    def __str__(self) -> str:
        return f"{self.left},{self.right}->{self.result}"
