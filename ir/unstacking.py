"""One step's part of a tensor, computed from the parts of what the tensor is made of.

    exp(dt[n, d, 1] * a[d, s])[t]   ->   exp(dt[t][d, 1] * a[d, s])

A loop over a tensor that is far larger than its sources then never holds it, nor its gradient.
"""

from __future__ import annotations

import functools

from pullback.ir import primitives as p
from pullback.ir import sizes
from pullback.ir.graph import Node, attributed_to
from pullback.ir.loops import OpenLoop, volume
from pullback.ir.tensor import Tensor

_DEEPEST = 24


def step_of(whole: Node, loop: OpenLoop) -> Node:
    """The slice of the first axis that each step of the loop gets."""

    @functools.cache
    def part(node: Node, axis: int | None, depth: int) -> tuple[Tensor, frozenset[Node]]:
        """With the tensors that it is read from. Without an axis, the steps share the node."""
        if axis is None:
            return Tensor(node), frozenset([node])
        axes = _source_axes(node, axis) if depth < _DEEPEST else None
        if axes is not None:
            parts = [part(x, at, depth + 1) for x, at in zip(node.inputs, axes, strict=True)]
            sources = frozenset().union(*(read for _, read in parts))
            if 2 * volume(sources) <= volume([node]):
                with attributed_to(node.origin):
                    return _without(node, axis, [x for x, _ in parts]), sources
        order = [axis, *(other for other in range(node.type.rank) if other != axis)]
        return Tensor(loop.slice(Tensor(node).transpose(order).node)), frozenset([node])

    return part(whole, 0, 0)[0].node


def _source_axes(node: Node, axis: int) -> list[int | None] | None:
    """Where each input has the node's axis, if each step of the node needs only that of theirs."""
    match node.op:
        case p.Elementwise(_, 0) | p.Cast():
            return [axis] * len(node.inputs)
        case p.Transpose(order):
            return [order[axis]]
        case p.Broadcast() as op:
            return [None if axis in op.stretched(node.inputs[0].shape) else axis]
        case p.Contract(left, right, result) as op if not op.summed:
            return [x.index(result[axis]) if result[axis] in x else None for x in (left, right)]
        case p.Reshape(shape):
            old, before = node.inputs[0].shape, sizes.product(shape[:axis])
            for at, length in enumerate(old):
                if length == shape[axis] and sizes.product(old[:at]) == before != 0 != length:
                    return [at]
    return None


def _without(node: Node, axis: int, inputs: list[Tensor]) -> Tensor:
    first, shape = inputs[0], node.shape[:axis] + node.shape[axis + 1 :]
    match node.op:
        case p.Transpose(order):
            return first.transpose([a - (a > order[axis]) for a in order if a != order[axis]])
        case p.Broadcast():
            own = node.inputs[0].shape
            return first.reshape(own[:axis] + own[axis + 1 :]).broadcast_to(shape)
        case p.Reshape():
            return first.reshape(shape)
        case p.Contract(left, right, result):
            labels = (x.replace(result[axis], "") for x in (left, right, result))
            return first.apply(p.Contract(*labels), *inputs[1:])
    return first.apply(node.op, *inputs[1:])
