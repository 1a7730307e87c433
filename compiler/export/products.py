"""Contractions as matrix products.

    contract('bki,bjk->bij', a, c)   ->   MatMul(transpose(a), transpose(c))

A label that all three tensors have is a batch axis, one that the result lacks is summed, and the
others are the rows of one operand or the columns of the other.
"""

from __future__ import annotations

import operator

from pullback.compiler.export.standard import computable, standard
from pullback.ir import Graph, Node
from pullback.ir import primitives as p
from pullback.ir.contractions import Labelled, among, factors


def absorb_transposes(graph: Graph) -> Graph:
    """A contraction that only a transpose reads may as well give its result in that order."""
    done: dict[Node, Node] = {}
    for node in graph.nodes:
        done[node] = Node(node.op, *(done[source] for source in node.inputs))
        match node.op, node.inputs:
            case p.Transpose(order), [Node(op=p.Contract(left, right, result)) as product] if (
                graph.users[product] == [node] and product not in graph.outputs
            ):
                reordered = "".join(result[axis] for axis in order)
                done[node] = Node(p.Contract(left, right, reordered), *done[product].inputs)
    return Graph(graph.inputs, tuple(done[output] for output in graph.outputs))


def lower_product(node: Node) -> Node:
    if not isinstance(node.op, p.Contract):
        return node
    result = node.op.result
    left, right = factors(node)
    if not node.op.summed:
        # An outer product: both operands broadcast to the result.
        a, b = (x.merged([among(label, x.labels) for label in result]) for x in (left, right))
        return (a * b).node
    if _transposes(right.labels, left.labels, result) < _transposes(
        left.labels, right.labels, result
    ):
        left, right = right, left
    batch, rows, summed, columns = _roles(left.labels, right.labels, result)
    # MatMul broadcasts a plain matrix over any leading axes, so rows need not always be merged.
    lead = [*batch, rows] if batch or not rows else [*rows]
    a = computable(left.merged([*lead, summed]))
    b = computable(right.merged([*batch, summed, columns]))
    product = standard("MatMul", a, b, shape=(*a.shape[:-1], b.shape[-1])).astype(node.dtype)
    extents = left.extents | right.extents
    return Labelled.split(product, [*lead, columns], extents).merged(result).node


def _roles(left: str, right: str, result: str) -> tuple[str, str, str, str]:
    """The labels of the batch, of the rows, of the sum and of the columns."""
    return (
        among(result, left, right),
        among(result, absent=right),
        among(left, absent=result),
        among(result, absent=left),
    )


def _transposes(left: str, right: str, result: str) -> int:
    """How many of the three tensors MatMul needs in another order."""
    batch, rows, summed, columns = _roles(left, right, result)
    needed = batch + rows + summed, batch + summed + columns, batch + rows + columns
    return sum(map(operator.ne, needed, (left, right, result)))
