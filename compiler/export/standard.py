"""ONNX's operators as a primitive.

Export thereby stays a rewrite from IR to IR until the last moment, and gets shared subexpressions
and dead-code removal for free.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from pullback.ir import DType, Node, Primitive, Shape, Size, Tensor, TensorType, as_tensor
from pullback.ir import primitives as p
from pullback.ir.errors import VerificationError
from pullback.ir.graph import Cotangents
from pullback.ir.types import INT32, INT64

DEFAULT_OPSET = 20
OLDEST_OPSET = 14

Attribute: TypeAlias = int | float | str | DType | tuple[int, ...]


@dataclass(frozen=True)
class Standard(Primitive):
    """An operator of the default domain. Its type is declared here, and checked by onnx later."""

    op_type: str
    type: TensorType
    attributes: tuple[tuple[str, Attribute], ...] = ()
    title: str = ""
    """The node's name, which runtimes quote when it fails."""
    output: int = 0
    """Which of the operator's outputs this is. The earlier ones go unused."""

    @property
    def name(self) -> str:
        return self.op_type

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return self.type

    def pullback(self, grad: Tensor, result: Tensor, inputs: Sequence[Tensor]) -> Cotangents:
        raise VerificationError("a graph is differentiated before it is lowered to ONNX")


@dataclass(frozen=True)
class SizeVector(p.Leaf):
    """Sizes as an int64 vector, which is how ONNX takes shapes, bounds and padding."""

    sizes: Shape

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType((len(self.sizes),), INT64)


def standard(
    op_type: str,
    *inputs: Tensor,
    shape: Iterable[Size] | None = None,
    dtype: DType | None = None,
    **attributes: Attribute,
) -> Tensor:
    """Apply an ONNX operator. Unless told otherwise, the result is typed like the first input."""
    first, *rest = inputs
    type = TensorType(
        first.shape if shape is None else tuple(shape), first.dtype if dtype is None else dtype
    )
    return first.apply(Standard(op_type, type, tuple(attributes.items())), *rest)


def vector(sizes: Iterable[Size]) -> Tensor:
    listed = tuple(sizes)
    if all(isinstance(size, int) for size in listed):
        return as_tensor(np.array(listed, INT64))
    return Tensor(Node(SizeVector(listed)))


def widened(x: Tensor) -> Tensor:
    """x in a dtype that has every kernel. Many are missing for bools, small and unsigned integers.

    Casting a result back wraps around just as the narrow arithmetic would have.
    """
    return x if x.type.is_float or x.dtype == INT32 else x.astype(INT64)
