"""Give a name back to a number of examples that tracing has fixed, as `len(x)` does.

Two traces at different sizes show which numbers follow it:

    sum(x[4, 3]) / 12    and    sum(x[8, 3]) / 24      ->      sum(x[n, 3]) / (3·n)
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.training.example_axis import refuse, stays_in_its_batch
from pullback.ir import (
    DType,
    Graph,
    Node,
    Shape,
    Size,
    as_tensor,
    full,
    iota,
    named,
    placeholder,
    sizes,
)
from pullback.ir import primitives as p
from pullback.ir.graph import attributed_to, postorder
from pullback.ir.types import FLOAT64, finfo

EXAMPLES = "examples"


def generalized(first: Graph, second: Graph, at: tuple[int, int]) -> Graph:
    """The graph for any number of examples, that is each of those two `at` its own number."""
    first, second = (inline_calls(graph, stays_in_its_batch) for graph in (first, second))
    done: dict[tuple[Node, Node], Node] = {}
    functions: dict[tuple[p.Function, p.Function], p.Function] = {}

    def merged(a: Any, b: Any) -> Any:
        """An attribute of a primitive."""
        # A fill may be NaN, and a check's message may hold a size.
        if a == b or (a != a and b != b) or type(a) is type(b) is p.Check:
            return a
        if isinstance(a, int | sizes.Symbolic) and isinstance(b, int | sizes.Symbolic):
            if (b - a) % (at[1] - at[0]) == 0:
                return a + (b - a) // (at[1] - at[0]) * (named(EXAMPLES) - at[0])
        elif isinstance(a, tuple):
            return tuple(merged(*pair) for pair in _zipped(a, b))
        elif isinstance(a, p.Function) and a.name == b.name:
            if (a, b) not in functions:
                body = generalized(a.body, b.body, at)
                functions[a, b] = dataclasses.replace(a, body=body)
            return functions[a, b]
        elif isinstance(a, p.Loop) and (a.carries, a.slices) == (b.carries, b.slices):
            body, length = generalized(a.body, b.body, at), merged(a.length, b.length)
            return p.Loop.of(body, a.carries, a.slices, length, merged(a.reverse, b.reverse))
        elif type(a) is type(b) and dataclasses.is_dataclass(a):
            return _rebuilt(a, lambda name: merged(getattr(a, name), getattr(b, name)))
        refuse("", f"a model that does other things to {at[0]} examples than to {at[1]}")

    for a, b in _zipped(first.inputs, second.inputs):
        done[a, b] = placeholder("input", merged(a.shape, b.shape), a.dtype).node
    inputs = tuple(done.values())
    outputs = _zipped(first.outputs, second.outputs)
    for a, b in postorder(outputs, lambda pair: _zipped(pair[0].inputs, pair[1].inputs)):
        if (a, b) in done:
            continue
        with attributed_to(a.origin):
            number = _number(a, b, at) if a is not b else None
            if (line := _progression(a)) is not None and line == _progression(b) and a is not b:
                number = _counting(*line, a.dtype, merged(a.shape, b.shape))
            sources = (done[pair] for pair in zip(a.inputs, b.inputs, strict=True))
            done[a, b] = number or Node(merged(a.op, b.op), *sources)
    return Graph(inputs, tuple(done[pair] for pair in outputs))


def specialized(
    roots: Sequence[Node], inputs: Mapping[Node, Node], bound: Mapping[sizes.Name, Size]
) -> tuple[Node, ...]:
    """The way back: with other inputs, and with the sizes that they have."""

    def substituted(a: Any) -> Any:
        if isinstance(a, sizes.Symbolic):
            return sizes.substitute(a, bound)
        if isinstance(a, tuple):
            return tuple(map(substituted, a))
        if isinstance(a, p.Loop):
            own = {x: placeholder("step", substituted(x.shape), x.dtype).node for x in a.inputs}
            body = Graph(tuple(own.values()), specialized(a.outputs, own, bound))
            return p.Loop.of(body, a.carries, a.slices, substituted(a.length), a.reverse)
        if dataclasses.is_dataclass(a):
            return _rebuilt(a, lambda name: substituted(getattr(a, name)))
        return a

    flat = inline_calls(Graph((), tuple(roots)))
    done = dict(inputs)
    for node in flat.nodes:
        with attributed_to(node.origin):
            if isinstance(node.op, p.SizeValue):
                done[node] = as_tensor(substituted(node.op.size)).node
            elif isinstance(node.op, p.Cast) and isinstance(size := node.inputs[0].op, p.SizeValue):
                # As it was traced, so that the forward pass is shared with the trace's own.
                done[node] = as_tensor(substituted(size.size), node.dtype).node
            elif isinstance(node.op, p.Input):
                done.setdefault(node, node)
            else:
                done[node] = Node(substituted(node.op), *map(done.__getitem__, node.inputs))
    return tuple(done[root] for root in flat.outputs)


def _rebuilt(instance: Any, field: Callable[[str], Any]) -> Any:
    return type(instance)(*(field(x.name) for x in dataclasses.fields(instance)))


def _zipped(a: Sequence[Any], b: Sequence[Any]) -> list[tuple[Any, Any]]:
    if len(a) != len(b):
        refuse("", "a model whose operations change with the number of examples")
    return list(zip(a, b, strict=True))


def _progression(node: Node) -> tuple[float, float] | None:
    """The start and the step of a constant such as `range(len(x))` or `[0.5] * len(x)`."""
    if not isinstance(node.op, p.Const) or node.op.value.size < 2:
        return None
    values = node.op.value.reshape(-1)
    if (values == values[0]).all():
        return values[0].item(), 0
    steps = np.diff(values)
    is_even = node.dtype.kind == "i" and (steps == steps[0]).all()
    return (values[0].item(), steps[0].item()) if is_even else None


def _counting(start: float, step: float, dtype: DType, shape: Shape) -> Node:
    if step == 0:
        return full(shape, start, dtype).node
    values = iota(sizes.product(shape))
    if (start, step) != (0, 1):
        values = values * step + start
    return values.astype(dtype).reshape(shape).node


def _number(a: Node, b: Node, at: tuple[int, int]) -> Node | None:
    """A constant that Python has computed from n, as i·n + c, or as c times or over n or √n."""
    if not (isinstance(a.op, p.Const) and isinstance(b.op, p.Const)):
        return None
    if a.type != b.type or a.type.count != 1 or a.dtype.kind == "b":
        return None
    x: float = a.op.value.item()
    y, n = b.op.value.item(), named(EXAMPLES)
    slope = (y - x) / (at[1] - at[0])
    if (slope > 0 or a.dtype.kind == "i") and x % 1 == 0 and slope % 1 == 0:
        return as_tensor(int(x) + int(slope) * (n - at[0]), a.dtype).reshape(a.shape).node
    if a.type.is_float:
        # Each of the two was rounded when it was written down.
        rounding = 4 * float(finfo(a.dtype).eps) * abs(y)
        count, slope = as_tensor(n, FLOAT64), float(np.round(slope))
        if slope > 0 and abs(y - x - slope * (at[1] - at[0])) <= rounding:
            return (slope * count + (x - slope * at[0])).astype(a.dtype).reshape(a.shape).node
        for law, power in (count, 1.0), (count.map("sqrt"), 0.5):
            first, second = math.pow(at[0], power), math.pow(at[1], power)
            if abs(y - x / first * second) <= rounding:
                return (x / first * law).astype(a.dtype).reshape(a.shape).node
            if abs(y - x * first / second) <= rounding:
                return (x * first / law).astype(a.dtype).reshape(a.shape).node
    return None
