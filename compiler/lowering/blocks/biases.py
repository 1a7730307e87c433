"""The gradient of a bias that all examples share, without the bias's own square.

sum(sum(scores, 0) * distance)    ->   sum(scores * broadcast(distance))
scatter_add(sum(scores, 0), at)   ->   scatter_add(scores, broadcast(at))
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

from pullback.compiler.lowering.squares import members_of
from pullback.compiler.passes.simplify import splat_value
from pullback.ir import Graph, Node, Tensor, sizes
from pullback.ir import primitives as p
from pullback.ir.graph import replace

# In elements. A smaller bias is quicker summed over the examples first.
_LARGEST_BIAS = 1 << 23


def summed_last(graph: Graph) -> Graph:
    """Carries a large sum over the examples past what is linear, up to the next sum or scatter."""
    members = members_of(graph)
    terms: dict[Node, list[Tensor]] = {}
    """Each has a new first axis. Summed over that, they add up to the node."""
    for node in graph.nodes:
        if isinstance(node.op, p.Sum) and node.inputs[0] in members and _is_shared_square(node):
            count = sizes.product(node.inputs[0].shape[: len(node.op.axes)])
            terms[node] = [Tensor(node.inputs[0]).reshape(count, node.shape)]
        elif node not in members and any(x in terms for x in node.inputs):
            terms |= {node: found} if (found := _through(node, terms)) else {}
    for node in reversed(graph.nodes):
        if not node.inputs or node in terms:
            continue
        if parts := [y for x in terms.get(node.inputs[0], ()) if (y := _consumed(node, x))]:
            total = functools.reduce(functools.partial(Node, p.Elementwise("add")), parts)
            graph = Graph(graph.inputs, replace(graph.outputs, {node: total}))
    return graph


def _is_shared_square(total: Node) -> bool:
    assert isinstance(total.op, p.Sum)
    is_leading = set(total.op.axes) == set(range(len(total.op.axes)))
    keeps_both = len(total.op.axes) <= total.type.rank - 2
    return is_leading and keeps_both and not sizes.at_most(total.type.count, _LARGEST_BIAS)


def _through(node: Node, terms: Mapping[Node, list[Tensor]]) -> list[Tensor] | None:
    """The node's terms, if it is linear in the inputs that have some."""
    which = next(i for i, x in enumerate(node.inputs) if x in terms)
    own, others = terms[node.inputs[which]], node.inputs[:which] + node.inputs[which + 1 :]

    def each(x: Tensor) -> Tensor:
        operands = [Tensor(other).broadcast_to(x.shape).node for other in others]
        return Tensor(Node(node.op, *operands[:which], x.node, *operands[which:]))

    match node.op:
        case p.Reshape(shape):
            return [x.reshape(x.shape[0], shape) for x in own]
        case p.Transpose(order):
            return [x.transpose([0, *(axis + 1 for axis in order)]) for x in own]
        case p.Elementwise("add") if others[0] in terms:
            return own + terms[others[0]]
        case p.Elementwise("multiply" | "negative") | p.Cast() if node.type.is_float:
            return list(map(each, own))
        case p.Elementwise("divide") if which == 0:
            return list(map(each, own))
        case p.Elementwise("select") if splat_value(others[1]) == 0:
            return list(map(each, own))
    return None


def _consumed(node: Node, term: Tensor) -> Node | None:
    """The term's part of a sum or a scatter."""
    match node.op:
        case p.Sum(axes):
            return term.sum([0, *(axis + 1 for axis in axes)]).reshape(node.shape).node
        case p.ScatterAdd(batch=0):
            index = Tensor(node.inputs[1])
            return term.apply(node.op, index.broadcast_to(term.shape[:1] + index.shape)).node
    return None
