"""Calls of named composites, and checks on data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from pullback.ir.errors import PullbackError
from pullback.ir.graph import Cotangents, Graph, Primitive
from pullback.ir.text import Titles
from pullback.ir.types import BOOL, TensorType

if TYPE_CHECKING:
    from pullback.ir.tensor import Tensor

BackwardRule: TypeAlias = "Callable[[Sequence[Tensor], Sequence[Tensor]], Cotangents]"


@dataclass(frozen=True, eq=False)
class Function:
    """A named, closed graph."""

    name: str
    body: Graph
    backward: BackwardRule | None = None
    """Builds the inputs' cotangents from those of all outputs, and the inputs. None: derive it.

    It is traced only when a gradient is wanted, so it may call the function itself.
    """
    options: Mapping[str, object] = field(default_factory=dict)
    """The arguments that were not tensors, for exporters that know the function by name."""


@dataclass(frozen=True)
class Call(Primitive):
    """One output of a function. A call is differentiated for all of its outputs at once."""

    function: Function
    output: int

    @property
    def depth(self) -> int:
        # The body's first node is an input, for which the argument stands in.
        return self.function.body.outputs[self.output].depth - 1

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        expected = [node.type for node in self.function.body.inputs]
        if list(inputs) != expected:
            self.refuse(", ".join(map(str, expected)), ", ".join(map(str, inputs)))
        return self.function.body.outputs[self.output].type

    def printed(self, title: Titles) -> list[str]:
        name = f"@{title(self.function)}"
        return [name] if len(self.function.body.outputs) == 1 else [name, f"output={self.output}"]


@dataclass(frozen=True)
class Check(Primitive):
    """(x, ok) to x. If `ok` is false anywhere, the run raises `error` and changes no state.

    The error's text is `message`, then the first such position and x's value there.
    """

    message: str
    error: type[PullbackError]

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        x, ok = inputs
        if ok != TensorType(x.shape, BOOL):
            self.refuse(f"a condition of type {TensorType(x.shape, BOOL)}", ok)
        return x

    def pullback(self, grad: Tensor, result: Tensor, inputs: Sequence[Tensor]) -> Cotangents:
        return grad, None

    def printed(self, title: Titles) -> list[str]:
        return [repr(self.message)]
