"""A call to a vendor's library: as a node on its way to lowering, and as a step of the plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from pullback.ir.graph import Primitive
from pullback.ir.kernels.scalars import Buffer
from pullback.ir.types import TensorType


@dataclass(frozen=True)
class Claimed(Primitive):
    """Stands for a subgraph that a library has compiled. It takes and gives row-major tensors."""

    callee: int
    """The position among the stage's executables from libraries."""
    summary: str
    type: TensorType

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return self.type


@dataclass(frozen=True, eq=False)
class LibraryCall:
    """Runs a callee on these buffers. If that fails the stage ends, before any state is written."""

    callee: int
    summary: str
    operands: tuple[Buffer, ...]
    result: Buffer
    origin: str = field(default="", kw_only=True)
    phase: int = field(default=0, kw_only=True)

    @property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(self.operands))

    @property
    def writes(self) -> list[Buffer]:
        return [self.result]

    @property
    def buffers(self) -> list[Buffer]:
        return [*self.reads, self.result]

    def __str__(self) -> str:
        return f"call: {self.result} <- {', '.join(map(str, self.operands))} ({self.summary})"
