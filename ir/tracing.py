"""Tracing: running Python on placeholders to get a graph, or a call of a named composite."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from pullback.ir import limits, trees
from pullback.ir import primitives as p
from pullback.ir.errors import ArgumentError, ShapeError, UnsupportedError
from pullback.ir.graph import Cotangents, Graph, Node, ancestry, dependents, replace
from pullback.ir.tensor import Tensor, as_tensor, placeholder
from pullback.ir.types import TensorType

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Rule = TypeVar("Rule", bound=Callable[..., Any])

_depth = ContextVar("depth", default=0)


def trace(function: Callable[..., Any], inputs: Mapping[str, TensorType]) -> Graph:
    """The graph of `function`, called with one tensor per input. Nested results are flattened."""
    tensors = [placeholder(label, x.shape, x.dtype) for label, x in inputs.items()]
    results, _ = trees.flatten(function(*tensors))
    return Graph(tuple(x.node for x in tensors), tuple(as_tensor(y).node for y in results))


class Composite(Generic[Parameters, Result]):
    """A function of tensors that stays one `call` in the graph, and may have a backward rule.

    @Composite
    def softplus(x):
        return log(1 + exp(x))

    @softplus.backward
    def _(grad, x):
        return grad * sigmoid(x)
    """

    def __init__(self, forward: Callable[Parameters, Result]) -> None:
        self.forward = forward
        self.name: str = getattr(forward, "__name__", type(forward).__name__)
        self.rule: Callable[..., Any] | None = None
        self.signature = inspect.signature(forward)
        functools.update_wrapper(self, forward, updated=())

    def backward(self, rule: Rule) -> Rule:
        """Use `rule(grad, *arguments)` instead of deriving the gradient.

        `grad` is shaped like the result. The rule returns one gradient per tensor argument, in
        order, with None for zero. It may call the operator again for its result: equal
        computations are shared, so that costs nothing.
        """
        self.rule = rule
        return rule

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(f"{self.name}: {error}") from None
        bound.apply_defaults()
        leaves, structure = trees.flatten(dict(bound.arguments))
        labels = structure.paths("")
        slots = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor | np.ndarray)]
        arguments = [as_tensor(leaves[i]) for i in slots]

        def invoke(function: Callable[..., Any], tensors: Sequence[Tensor], *first: Any) -> Any:
            given = dict(zip(slots, tensors, strict=True))
            filled = structure.build(given.get(i, leaf) for i, leaf in enumerate(leaves))
            call = inspect.BoundArguments(self.signature, filled)
            return function(*first, *call.args, **call.kwargs)

        inputs = [
            placeholder(labels[i], x.shape, x.dtype) for i, x in zip(slots, arguments, strict=True)
        ]
        with one_level_deeper(self.name):
            results, result_structure = trees.flatten(invoke(self.forward, inputs))
        body, captured = _close([x.node for x in inputs], [as_tensor(y).node for y in results])
        rule = self.rule

        def backward(grads: Sequence[Tensor], tensors: Sequence[Tensor]) -> Cotangents:
            assert rule is not None
            returned = invoke(rule, tensors, result_structure.build(grads))
            return self._checked(trees.flatten(returned)[0], tensors, [labels[i] for i in slots])

        if rule and captured:
            raise UnsupportedError(
                f"{self.name} has a backward rule, so every traced tensor that it reads must be an "
                f"argument; it also reads {', '.join(str(node.type) for node in captured)}"
            )
        options = {labels[i]: leaf for i, leaf in enumerate(leaves) if i not in slots}
        function = p.Function(self.name, body, backward if rule else None, options)
        sources = [*(x.node for x in arguments), *captured]
        outputs = [Tensor(Node(p.Call(function, i), *sources)) for i in range(len(results))]
        result: Result = result_structure.build(outputs)
        return result

    def _checked(self, grads: list[Any], inputs: Sequence[Tensor], labels: list[str]) -> Cotangents:
        if len(grads) != len(inputs):
            raise ShapeError(
                f"the backward rule of {self.name} must return one gradient for each of "
                f"({', '.join(labels)}), got {len(grads)}"
            )
        checked = []
        for grad, x, label in zip(grads, inputs, labels, strict=True):
            if grad is not None and (got := as_tensor(grad)).shape != x.shape:
                raise ShapeError(
                    f"the backward rule of {self.name} must return {x.type} for {label}, "
                    f"got {got.type}"
                )
            checked.append(None if grad is None else as_tensor(grad, x.dtype))
        return checked


@contextmanager
def one_level_deeper(name: str) -> Iterator[None]:
    limits.NESTING.require(depth := _depth.get() + 1, f"the operator {name}")
    token = _depth.set(depth)
    try:
        yield
    finally:
        _depth.reset(token)


def _close(inputs: Sequence[Node], outputs: Sequence[Node]) -> tuple[Graph, list[Node]]:
    """A graph whose extra inputs stand for the tensors that it read from an enclosing trace."""
    nodes = ancestry(outputs)
    own = dependents(nodes, inputs)
    outer = (
        dependents(nodes, (n for n in nodes if isinstance(n.op, p.Input) and n not in own)) - own
    )
    read = [*(source for node in nodes if node in own for source in node.inputs), *outputs]
    stand_ins = {
        node: placeholder("captured", node.shape, node.dtype).node for node in read if node in outer
    }
    return Graph((*inputs, *stand_ins.values()), replace(outputs, stand_ins)), list(stand_ins)
