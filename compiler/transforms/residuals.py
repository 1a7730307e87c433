"""A function as two calls: the forward pass now, and the backward pass once its cotangents exist.

The forward pass keeps the products, sums and scatters that the backward pass reads. Everything
pointwise between them is computed again, which costs about as much as reading it back would.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from pullback.compiler.jit.dispatcher import Adjoint, Routine
from pullback.compiler.lowering.layout import channels_last
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.transforms.autodiff import gradient_sources, gradients
from pullback.ir import Graph, Layout, Node, Tensor, placeholder
from pullback.ir import primitives as p
from pullback.ir.graph import postorder, replace
from pullback.ir.stage import Options, row_major


class TwoPasses:
    """The first input tells the named sizes, and is always saved."""

    def __init__(
        self, graph: Graph, wanted: Sequence[int], target: str | None, options: Options
    ) -> None:
        self._graph = graph
        self._routine = functools.partial(Routine, target=target, options=options)
        self._wanted = {graph.inputs[i]: i for i in wanted}
        self._reached = [gradient_sources(Tensor(y)) & self._wanted.keys() for y in graph.outputs]
        self.differentiable = tuple(i for i, y in enumerate(graph.outputs) if self._reached[i])
        """The outputs that need a gradient."""
        forward = inline_calls(graph)
        self._available = {*graph.inputs, *filter(_is_worth_keeping, forward.nodes)}
        read = self._read_by(self._differentiate(self.differentiable))
        residuals = [node for node in read if not isinstance(node.op, p.Input)]
        self._kept = [*(x for x in read if isinstance(x.op, p.Input)), *residuals]
        self.saved_inputs = [graph.inputs.index(x) for x in read if isinstance(x.op, p.Input)]
        """With the residuals after them, these are what `Adjoint.saved` refers to."""
        self.residual_layouts = tuple(map(_natural_layout, residuals))
        self.forward = self._routine(Graph(graph.inputs, (*forward.outputs, *residuals)))
        """Returns the outputs, and then the residuals."""
        self._adjoints: dict[tuple[int, ...], Adjoint] = {}

    def backward(self, given: tuple[int, ...]) -> Adjoint:
        """For the cotangents of the `given` outputs."""
        if given not in self._adjoints:
            whole = self._differentiate(given)
            stand_ins = {
                x: placeholder("saved", x.shape, x.dtype).node for x in self._read_by(whole)
            }
            graph = Graph((*stand_ins.values(), *whole.inputs), replace(whole.outputs, stand_ins))
            saved = tuple(map(self._kept.index, stand_ins))
            self._adjoints[given] = Adjoint(self._routine(graph), saved, self._reach(given))
        return self._adjoints[given]

    def _reach(self, given: Sequence[int]) -> tuple[int, ...]:
        return tuple(sorted({self._wanted[x] for i in given for x in self._reached[i]}))

    def _differentiate(self, given: Sequence[int]) -> Graph:
        """From the cotangents to the gradients. It still reads the forward pass's own nodes."""
        outputs = [Tensor(self._graph.outputs[i]) for i in given]
        seeds = [placeholder("grad", y.shape, y.dtype) for y in outputs]
        grads = gradients(
            outputs, seeds, [Tensor(self._graph.inputs[i]) for i in self._reach(given)]
        )
        return inline_calls(Graph(tuple(x.node for x in seeds), tuple(g.node for g in grads)))

    def _read_by(self, backward: Graph) -> list[Node]:
        roots = (self._graph.inputs[0], *backward.outputs)
        nodes = postorder(roots, lambda node: () if node in self._available else node.inputs)
        return [node for node in nodes if node in self._available]


def _is_worth_keeping(node: Node) -> bool:
    is_pooling = isinstance(node.op, p.Reduction) and isinstance(node.inputs[0].op, p.Window)
    is_sum = isinstance(node.op, p.Contract | p.Reduction | p.Scatter | p.Tally | p.Unwindow)
    return is_sum and not is_pooling


def _natural_layout(node: Node) -> Layout:
    return channels_last(node) if isinstance(node.op, p.Contract) else row_major(node.type.rank)
