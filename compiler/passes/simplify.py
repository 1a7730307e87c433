"""Local algebra that removes work, and exposes structure to later passes.

    reshape(reshape(x))                  ->   reshape(x)
    x * broadcast(1)                     ->   x
    broadcast(a) / broadcast(b)          ->   broadcast(a / b)
    unwindow(contract(…) + contract(…))  ->   unwindow(contract(…)) + unwindow(contract(…))

No rule assumes that floats are finite: `x * 0` and `x - x` stay. `stop_gradient` goes unless it is
a barrier, so this runs after differentiation.
"""

from __future__ import annotations

from pullback.ir import Graph, Node, Primitive, types
from pullback.ir import primitives as p
from pullback.ir.graph import beneath, postorder
from pullback.ir.loops import everywhere


def simplify(graph: Graph) -> Graph:
    return graph.rewrite(everywhere(_simplified))


def without_barriers(graph: Graph) -> Graph:
    """For those who plan their own memory. What a checkpoint computes twice becomes one again."""
    return graph.rewrite(everywhere(lambda x: x.inputs[0] if x.op.name == "stop_gradient" else x))


def splat_value(node: Node) -> float | None:
    """The one value that fills a constant tensor, or None if the node is not such a tensor."""
    node = beneath_views(node)
    return node.op.value.item() if isinstance(node.op, p.Const) and node.type.count == 1 else None


def beneath_views(node: Node) -> Node:
    return beneath(node, p.Broadcast, p.Reshape, p.Transpose)


def addends(node: Node) -> tuple[Node, ...]:
    """Nothing, unless it is a sum."""
    return node.inputs if node.op == p.Elementwise("add") else ()


def _build(op: Primitive, *inputs: Node) -> Node:
    return _simplified(Node(op, *inputs))


def _simplified(node: Node) -> Node:
    if not node.inputs:
        return node
    x = node.inputs[0]
    match node.op, x.op:
        case (p.Reshape() | p.Broadcast() | p.Cast() | p.Reduction(), _) if node.type == x.type:
            return x
        case p.Elementwise("stop_gradient", barrier), _:
            return node if barrier else x
        case p.Transpose(order), _ if list(order) == sorted(order):
            return x
        case (p.Reshape(), p.Reshape()) | (p.Broadcast(), p.Broadcast()):
            return _build(node.op, *x.inputs)
        case p.Transpose(outer), p.Transpose(inner):
            return _build(p.Transpose(tuple(inner[axis] for axis in outer)), *x.inputs)
        case (p.Elementwise("negative"), p.Elementwise("negative")):
            return x.inputs[0]
        case p.Elementwise("multiply"), _ if splat_value(x) == 1:
            return node.inputs[1]
        case p.Elementwise("multiply" | "divide"), _ if splat_value(node.inputs[1]) == 1:
            return x
        case ((p.Elementwise() | p.Cast()), p.Broadcast()):
            return _before_broadcasting(node)
        case p.Unwindow(), p.Elementwise("add"):
            return _term_by_term(node)
    return node


def _before_broadcasting(node: Node) -> Node:
    if not all(isinstance(x.op, p.Broadcast) for x in node.inputs):
        return node
    sources = [x.inputs[0] for x in node.inputs]
    shape = types.broadcast_shapes(*(source.shape for source in sources))
    if shape == node.shape:
        return node
    small = _build(node.op, *(_build(p.Broadcast(shape), source) for source in sources))
    return _build(p.Broadcast(node.shape), small)


def _term_by_term(unwindow: Node) -> Node:
    """Two convolutions of one input share its window, so their cotangents meet before unwindow."""
    terms = postorder(unwindow.inputs, addends)
    if not any(isinstance(term.op, p.Contract) for term in terms):
        return unwindow
    done: dict[Node, Node] = {}
    for term in terms:
        parts = [done[addend] for addend in addends(term)]
        done[term] = Node(term.op, *parts) if parts else Node(unwindow.op, term)
    return done[terms[-1]]
