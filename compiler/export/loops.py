"""A scan as ONNX's Loop, which unlike its Scan may take no step at all.

    h, ys = scan(f, h₀, xs)   ->   h, ys = Loop(length, h₀) { i, h -> f(h, Gather(xs, i)) }

The body reads the xs, the invariants and the named sizes from the graph around it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pullback import ops
from pullback.compiler.export.named_sizes import named_sizes_in, vector
from pullback.compiler.export.standard import standard
from pullback.ir import Graph, Node, Primitive, Tensor, TensorType, as_tensor, placeholder, sizes
from pullback.ir import primitives as p
from pullback.ir.loops import rewrite_loops
from pullback.ir.types import INT64


@dataclass(frozen=True)
class Looped(Primitive):
    """One result of a Loop. It takes the length, and then the body's inputs but the first."""

    body: Graph
    """Lowered. From the step's number, the carries and all else, to the next carries and the ys."""
    carries: int
    output: int
    type: TensorType

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return self.type


def lower_loops(graph: Graph, lower_body: Callable[[Graph], Graph]) -> Graph:
    def lowered(loop: p.Loop, inputs: Sequence[Node], used: Sequence[int]) -> dict[int, Node]:
        body = lower_body(_by_number(loop, inputs))
        named = named_sizes_in(body)
        body = Graph((*body.inputs, *named), body.outputs)
        results = {}
        for i, type in ((i, loop.results(inputs)[i].type) for i in used):
            op = Looped(body, loop.carries, i, type)
            y = Tensor(Node(op, as_tensor(loop.length).node, *inputs, *named))
            if i >= loop.carries and not sizes.at_most(1, loop.length):
                # Without a step, a runtime cannot tell the sizes of the other axes.
                y = standard("Reshape", y, vector(y.shape), allowzero=1)
            results[i] = (ops.flip(y, 0) if i >= loop.carries and loop.reverse else y).node
        return results

    return rewrite_loops(graph, lowered)


def _by_number(loop: p.Loop, inputs: Sequence[Node]) -> Graph:
    """The body, which takes the step's number first and picks its own slices."""
    number = placeholder("step", (), INT64)
    own = [placeholder("outer", x.shape, x.dtype) for x in inputs]
    carries, xs, invariants = loop.split(own)
    position = loop.length - 1 - number if loop.reverse else number
    slices = [standard("Gather", x, position, shape=x.shape[1:]) for x in xs]
    outputs = loop.body.apply([x.node for x in (*carries, *slices, *invariants)])
    return Graph(tuple(x.node for x in (number, *own)), outputs)
