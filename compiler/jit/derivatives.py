"""A Python function traced once, from which its value and both kinds of derivative are taken.

The function runs on placeholders of its own, never on the caller's tensors. Whatever it reads from
an enclosing trace is therefore a constant to its derivatives, even if the same tensor is also an
argument. Each result is then rebuilt on the caller's tensors, where an outer transform finds it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from pullback.compiler.jit.arguments import Template, split
from pullback.ir import Graph, Operand, Tensor, TensorType, as_tensor, placeholder
from pullback.ir.graph import replace

_outermost: ContextVar[Trace | None] = ContextVar("outermost", default=None)


def is_tracing() -> bool:
    """Whether a trace is under way, whose tensors a function may read without being given them."""
    return _outermost.get() is not None


class Trace:
    def __init__(
        self, function: Callable[[Sequence[Tensor]], Any], types: Mapping[str, TensorType]
    ) -> None:
        self.function = function
        self.has_transforms = False
        """Whether the function uses `grad` or the like."""
        self.inputs = [placeholder(label, x.shape, x.dtype) for label, x in types.items()]
        self.outputs, self.results = self.run(self.inputs)

    @property
    def graph(self) -> Graph:
        return Graph(tuple(x.node for x in self.inputs), tuple(y.node for y in self.outputs))

    def run(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Template]:
        """Call the function again, on tensors of any type: its outputs, and their template."""
        token = _outermost.set(_outermost.get() or self)
        try:
            returned = self.function(tensors)
        finally:
            _outermost.reset(token)
        outputs, template = split(returned, lambda leaf: not isinstance(leaf, str | None))
        return list(map(to_traced, outputs)), template

    def at(self, point: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        """`tensors`, computed from `point` in place of the trace's own inputs."""
        if outermost := _outermost.get():
            outermost.has_transforms = True
        actual = {x.node: value.node for x, value in zip(self.inputs, point, strict=True)}
        return [Tensor(node) for node in replace([y.node for y in tensors], actual)]


def to_traced(value: Operand) -> Tensor:
    """As `as_tensor`, but a numpy scalar keeps its dtype, as it does as a compiled input."""
    return as_tensor(np.asarray(value) if isinstance(value, np.generic) else value)
