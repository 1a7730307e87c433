"""ONNX's operators as a primitive.

Export thereby stays a rewrite from IR to IR until the last moment, and gets shared subexpressions
and dead-code removal for free.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from pullback.ir import DType, Primitive, Size, Tensor, TensorType
from pullback.ir.errors import VerificationError
from pullback.ir.graph import Cotangents
from pullback.ir.types import INT32, INT64

DEFAULT_OPSET = 20
OLDEST_OPSET = 14

Attribute: TypeAlias = int | float | str | tuple[int, ...]


@dataclass(frozen=True)
class Standard(Primitive):
    """An operator of the default domain. Its type is declared here, and checked by onnx later."""

    op_type: str
    type: TensorType
    attributes: tuple[tuple[str, Attribute], ...]
    title: str
    """The node's name, which runtimes quote when it fails."""
    output: int
    """Which of the operator's outputs this is. The earlier ones go unused."""

    @property
    def name(self) -> str:
        return self.op_type

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return self.type

    def pullback(self, grad: Tensor, result: Tensor, inputs: Sequence[Tensor]) -> Cotangents:
        raise VerificationError("a graph is differentiated before it is lowered to ONNX")


def standard(
    op_type: str,
    *inputs: Tensor,
    shape: Iterable[Size] | None = None,
    dtype: DType | None = None,
    title: str = "",
    output: int = 0,
    **attributes: Attribute,
) -> Tensor:
    """Apply an ONNX operator. Unless told otherwise, the result is typed like the first input."""
    first, *rest = inputs
    type = TensorType(
        first.shape if shape is None else tuple(shape), first.dtype if dtype is None else dtype
    )
    return first.apply(Standard(op_type, type, tuple(attributes.items()), title, output), *rest)


def computable(x: Tensor) -> Tensor:
    """x in a dtype that has every kernel. Many are missing for bools, small and unsigned integers.

    Casting a result back wraps around just as the narrow arithmetic would have.
    """
    return x if x.type.is_float or x.dtype == INT32 else x.astype(INT64)
