"""Σᵢ gᵢ·min(1, limit / ‖gᵢ‖), from one backward pass.

A small gradient is kept for all examples until their factors are known. A wide one is not: the sum
is linear, so it moves inside, and becomes the weight gradient of ordinary training.

    Σᵢ cᵢ·reshape(contract(window(xᵢ), dyᵢ))   ->   reshape(contract(window(x), c·dy))
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from pullback import ops
from pullback.compiler.passes.halves import unrounded
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.passes.stacking import unused_labels
from pullback.compiler.transforms.per_example.examples import Examples
from pullback.compiler.transforms.per_example.linear import moved
from pullback.compiler.transforms.per_example.norms import measure
from pullback.ir import Graph, Node, Operand, Tensor
from pullback.ir import primitives as p
from pullback.ir.graph import attributed_to


def clipped_sums(examples: Examples, grads: Sequence[Tensor], limit: float) -> list[Tensor]:
    """`grads` are one example's, and are clipped together. If their norm is not finite, to zero.

    No norm, factor or sum has 16 bits.
    """
    norms = []
    for grad in inline_calls(Graph((), tuple(grad.node for grad in grads))).outputs:
        with attributed_to(grad.origin.replace("backward of", "norm of")):
            norms.append(measure(examples, unrounded(Tensor(grad))))
    square = functools.reduce(ops.add, (norm.square for norm in norms))
    square = ops.maximum(square, functools.reduce(ops.add, (norm.floor for norm in norms)))
    # The inner choice keeps the root's derivative finite.
    is_over = square > limit * limit
    factor = ops.where(is_over, limit / ops.sqrt(ops.where(is_over, square, 1)), 1)
    summation = _Summation(examples, ops.where(square < math.inf, factor, 0))
    return [summation.total(norm.gradient.node) for norm in norms]


class _Summation:
    """Adds up the examples' values, each times its `factor`."""

    def __init__(self, examples: Examples, factor: Tensor) -> None:
        self._examples, self._factor = examples, factor

    def total(self, root: Node) -> Tensor:
        inner: dict[Node, Tensor] = {}
        for node, sources in moved(self._examples, root).items():
            with attributed_to(node.origin):
                if sources:
                    first, *rest = (
                        Tensor(x) if x not in sources else inner[x] if x in inner else self._kept(x)
                        for x in node.inputs
                    )
                    inner[node] = first.apply(node.op, *rest)
                else:
                    inner[node] = self._in_one_go(node)
        return inner[root] if root in inner else self._kept(root)

    def _count(self, node: Node) -> int:
        return self._examples.volume(node.shape)

    def _kept(self, node: Node) -> Tensor:
        with attributed_to(node.origin):
            return self._examples.stack(self._scaled(node).node).sum(0)

    def _in_one_go(self, node: Node) -> Tensor:
        """The examples join the positions that a contraction or a scatter adds up anyway."""
        first, second = node.inputs
        stack = self._examples.stack
        if isinstance(op := node.op, p.ScatterAdd):
            values, index = stack(self._scaled(first).node), stack(second)
            return ops.moveaxis(values, 0, op.batch).apply(op, ops.moveaxis(index, 0, op.batch))
        assert isinstance(op, p.Contract)
        if self._count(first) < self._count(second):
            left, right = self._scaled(first), self._masked(second)
        else:
            left, right = self._masked(first), self._scaled(second)
        n = next(unused_labels(op))
        return stack(left.node).apply(
            p.Contract(n + op.left, n + op.right, op.result), stack(right.node)
        )

    def _scaled(self, x: Node) -> Tensor:
        return self._masked(x, self._factor.astype(x.dtype))

    def _masked(self, x: Node, scale: Operand = 1) -> Tensor:
        """Zero for an example that is left out, since 0·NaN is not. A window stays outermost."""
        if isinstance(x.op, p.Window) and x.op.fill == 0:
            return self._masked(x.inputs[0], scale).apply(x.op)
        return ops.where(self._factor > 0, Tensor(x) * scale, 0)
