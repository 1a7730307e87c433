"""Calls of named composites, loops, and checks on data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from pullback.ir.errors import PullbackError
from pullback.ir.graph import Cotangents, Graph, Node, Primitive, dependents, replace
from pullback.ir.interning import interning
from pullback.ir.lazy import cached_property
from pullback.ir.primitives.leaves import Input
from pullback.ir.sizes import Size
from pullback.ir.text import Titles
from pullback.ir.types import BOOL, TensorType

if TYPE_CHECKING:
    from pullback.ir.tensor import Tensor

T = TypeVar("T")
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
class Loop:
    """A closed graph from (carries, slices, invariants) to (next carries, ys), run `length` times.

    Its inputs go by their positions, so that loops of one structure are equal. Different loops
    thus share nodes, and a body's must not be mixed with those of any other graph.
    """

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    carries: int
    slices: int
    length: Size
    reverse: bool
    """Whether it starts with the last slices. Each y still stands where its x does."""

    @classmethod
    def of(cls, body: Graph, carries: int, slices: int, length: Size, reverse: bool) -> Loop:
        """The body's inputs may be any nodes."""
        roles = ["carry"] * carries + ["x"] * slices + ["invariant"] * len(body.inputs)
        inputs = tuple(_parameter(f"{roles[i]}{i}", x.type) for i, x in enumerate(body.inputs))
        outputs = replace(body.outputs, dict(zip(body.inputs, inputs, strict=True)))
        return cls(inputs, outputs, carries, slices, length, reverse)

    @cached_property
    def body(self) -> Graph:
        return Graph(self.inputs, self.outputs)

    def with_body(self, body: Graph) -> Loop:
        return Loop.of(body, self.carries, self.slices, self.length, self.reverse)

    def split(self, inputs: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """Into the carries, the slices and the invariants."""
        stop = self.carries + self.slices
        return inputs[: self.carries], inputs[self.carries : stop], inputs[stop:]

    def results(self, inputs: Iterable[Node]) -> list[Node]:
        sources = tuple(inputs)
        return [Node(Scan(self, i), *sources) for i in range(len(self.outputs))]

    def reached(self, flags: Sequence[bool]) -> set[Node]:
        """The body's nodes that depend on the flagged inputs, at any step."""
        sources = {x for x, flag in zip(self.inputs, flags, strict=True) if flag}
        while True:
            found = dependents(self.body.nodes, sources)
            sources |= {self.inputs[i] for i in range(self.carries) if self.outputs[i] in found}
            if sources <= found:
                return found

    def stacked(self, step: TensorType) -> TensorType:
        return step.with_shape((self.length, *step.shape))


@interning
def _parameter(label: str, type: TensorType) -> Node:
    return Node(Input(label, type))


@dataclass(frozen=True)
class Scan(Primitive):
    """One result of a loop over (first carries, xs, invariants): a last carry, or a y's stack.

    The steps are the first axis of the xs and of the stacks. Like a call, it is differentiated for
    all of its results at once.
    """

    loop: Loop
    output: int

    @property
    def depth(self) -> int:
        return self.loop.outputs[self.output].depth

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        loop = self.loop
        carries, xs, invariants = loop.split([x.type for x in loop.inputs])
        outputs = [y.type for y in loop.outputs]
        for expected, got in [
            ([*carries, *map(loop.stacked, xs), *invariants], list(inputs)),
            (carries, outputs[: loop.carries]),
        ]:
            if expected != got:
                self.refuse(", ".join(map(str, expected)), ", ".join(map(str, got)))
        result = outputs[self.output]
        return result if self.output < loop.carries else loop.stacked(result)

    def printed(self, title: Titles) -> list[str]:
        way = ["reverse=True"] if self.loop.reverse else []
        return [f"@{title(self.loop)}", f"length={self.loop.length}", *way, f"output={self.output}"]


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
