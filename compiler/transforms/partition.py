"""A function as two graphs: the forward pass now, and the backward pass once its cotangents exist.

The forward pass saves *residuals*: the products, sums and scatters that the backward pass reads.
Everything pointwise between them is computed again, which costs about as much as reading it would.
So are attention's scores, which would be larger than all else.
Of a checkpointed region it saves only the inputs.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from pullback.compiler.lowering.layout import channels_last
from pullback.compiler.lowering.phases import barrier_of
from pullback.compiler.lowering.squares import is_worth_repeating, squares_in
from pullback.compiler.passes.halves import rounding_after
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.transforms.autodiff import gradient_sources, gradients
from pullback.compiler.transforms.loops import loop_residuals
from pullback.ir import Graph, Layout, Node, Tensor, placeholder, sizes
from pullback.ir import primitives as p
from pullback.ir.graph import ancestry, postorder, replace
from pullback.ir.stage import row_major
from pullback.ir.verify import size_names

# About as many multiply-adds take as long as writing an element to new memory and reading it back.
_ROUND_TRIP = 64


class Backward(NamedTuple):
    graph: Graph
    """Takes what is `saved`, and then the cotangents."""
    saved: Sequence[int]
    """Positions among the partition's saved inputs and residuals."""
    reached: Sequence[int]
    """The inputs whose gradients it returns."""


class Partition:
    """For the gradients of the `wanted` inputs.

    Residuals are values within inlined calls, so a backward pass that reads them cannot be
    differentiated again. For `any_order`, all inputs are saved as well, from which a partition
    without residuals can start; and an input gets zeros where torch's autograd would give it none.
    """

    def __init__(
        self, graph: Graph, wanted: Sequence[int], *, any_order: bool, with_residuals: bool
    ) -> None:
        self.wanted, self.any_order = wanted, any_order
        self._graph, self._with_residuals = graph, with_residuals
        floats = (i for i, y in enumerate(graph.outputs) if y.type.is_float)
        self.differentiable = tuple(i for i in floats if any_order or self._reached_from([i]))
        """The outputs that need a gradient."""
        self._differentiate = functools.cache(self._differentiated)
        self.backward = functools.cache(self._backward)
        """Takes the outputs whose cotangents are given."""

        self.forward = graph
        """Returns the outputs, and then the residuals."""
        self.residuals: Sequence[Node] = ()
        self.residual_layouts: tuple[Layout, ...] = ()
        self.saved_inputs: Sequence[int] = range(len(graph.inputs))
        if with_residuals:
            self._choose_what_to_save()

    def _choose_what_to_save(self) -> None:
        inputs, forward = self._graph.inputs, inline_calls(self._graph)
        candidates = set(filter(_is_worth_saving, forward.nodes)) - _in_blocks(forward)
        roundings = {rounding_after(x, forward): x for x in candidates}
        candidates |= {x for x in roundings if x is not None}
        backward = inline_calls(self._differentiate(self.differentiable)[0])
        candidates |= {_beneath_views(x) for x in backward.nodes if barrier_of(x)} & {
            x for x in forward.nodes if x.inputs
        }
        candidates |= (stacks := loop_residuals(forward, backward))
        read = postorder(backward.outputs, lambda node: () if node in candidates else node.inputs)
        self.residuals = tuple(node for node in read if node in candidates)
        self.residual_layouts = tuple(_layout(x, roundings.get(x, x)) for x in self.residuals)
        if self.residuals:
            self.forward = Graph(inputs, (*forward.outputs, *self.residuals))
        if not self.any_order:
            # A loop's second derivative runs it again, to save other values.
            self.saved_inputs = _needed(inputs, {*read, *ancestry(stacks)}, beside=self.residuals)

    def _reached_from(self, given: Sequence[int]) -> list[int]:
        outputs = [self._graph.outputs[i] for i in given]
        if self.any_order:
            sources = set(ancestry(outputs))
        else:
            sources = {x for y in outputs for x in gradient_sources(Tensor(y))}
        return [i for i in self.wanted if self._graph.inputs[i] in sources]

    def _differentiated(self, given: tuple[int, ...]) -> tuple[Graph, list[int]]:
        """From the cotangents to the gradients, on the forward pass's nodes; and whose they are."""
        reached = self._reached_from(given)
        outputs = [Tensor(self._graph.outputs[i]) for i in given]
        seeds = [
            placeholder(f"grad_{i}", y.shape, y.dtype) for i, y in zip(given, outputs, strict=True)
        ]
        grads = gradients(outputs, seeds, [Tensor(self._graph.inputs[i]) for i in reached])
        return Graph(tuple(x.node for x in seeds), tuple(g.node for g in grads)), reached

    def _backward(self, given: tuple[int, ...]) -> Backward:
        whole, reached = self._differentiate(given)
        stand_ins = {x: placeholder("saved", x.shape, x.dtype).node for x in self.residuals}
        grads = whole.outputs
        if self._with_residuals:
            grads = replace(inline_calls(whole).outputs, stand_ins)
        available = [*(self._graph.inputs[i] for i in self.saved_inputs), *stand_ins.values()]
        saved = _needed(available, set(ancestry(grads)), beside=whole.inputs)
        graph = Graph((*(available[i] for i in saved), *whole.inputs), grads)
        return Backward(graph, saved, reached)


def _is_worth_saving(node: Node) -> bool:
    """Windows and gathers read little and give much, so a short sum over one is computed again."""
    if isinstance(node.op, p.Reduction):
        return not isinstance(node.inputs[0].op, p.Window)
    if isinstance(node.op, p.Contract) and any(isinstance(x.op, p.Gather) for x in node.inputs):
        extents = node.op.extents(node.inputs)
        return not sizes.at_most(sizes.product(extents[k] for k in node.op.summed), _ROUND_TRIP)
    return isinstance(node.op, p.Contract | p.Scatter | p.Tally | p.Unwindow)


def _in_blocks(graph: Graph) -> set[Node]:
    """The squares, and their rows' statistics, which each block of the backward pass finds anew."""
    found = set()
    for product, family in squares_in(graph).items():
        users = (user for node in family for user in graph.users[node])
        statistics = {x for x in users if isinstance(x.op, p.Reduction)}
        if is_worth_repeating(product, any(x.shape[-1] == 1 for x in statistics)):
            found |= {product, *statistics}
    return found


def _beneath_views(node: Node) -> Node:
    views = p.Reshape | p.Transpose | p.Broadcast
    while isinstance(node.op, views) or node.op.name == "stop_gradient":
        (node,) = node.inputs
    return node


def _layout(residual: Node, source: Node) -> Layout:
    """The order in which it is computed. It is the `source` itself, or that rounded."""
    rank = residual.type.rank
    if not isinstance(source.op, p.Contract):
        return row_major(rank)
    if residual.shape == source.shape:
        return channels_last(source)
    is_image = rank > 2 and any(isinstance(x.op, p.Window) for x in source.inputs)
    return (0, *range(2, rank), 1) if is_image else row_major(rank)


def _needed(inputs: Sequence[Node], read: set[Node], beside: Sequence[Node]) -> list[int]:
    """The inputs that are read, and those that alone tell the value of a named size."""
    needed = read.intersection(inputs)
    known = set(size_names(Graph((*needed, *beside), ())))
    for x in inputs:
        if unknown := set(size_names(Graph((x,), ()))) - known:
            needed.add(x)
            known |= unknown
    return [i for i, x in enumerate(inputs) if x in needed]
