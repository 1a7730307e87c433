"""Within loops, write the gradient of a split piece by piece, and not as a sum of masked wholes.

pad(a, after b) + pad(b, before a)   ->   concat(a, b)
"""

from __future__ import annotations

from collections.abc import Sequence

from pullback.compiler.passes.simplify import addends
from pullback.ir import Graph, Node
from pullback.ir import primitives as p
from pullback.ir.graph import postorder
from pullback.ir.loops import everywhere, rewrite_loops
from pullback.ir.primitives.movement import put


def join_pieces(graph: Graph) -> Graph:
    def joined(loop: p.Loop, inputs: Sequence[Node], used: Sequence[int]) -> list[Node]:
        return loop.with_body(loop.body.rewrite(everywhere(_joined))).results(inputs)

    return rewrite_loops(graph, joined)


def _joined(total: Node) -> Node:
    nodes = postorder([total], addends)
    terms = [x for node in nodes for x in addends(node)]
    places = {
        x.inputs[0]: p.Slice(x.op.starts, x.op.steps, x.inputs[0].shape)
        for x in terms
        if isinstance(x.op, p.Pad)
        and x.op.fill == 0
        and all(isinstance(n, int) for n in x.op.starts)
    }
    # Each term must come once, and be a piece.
    if not places or len(terms) != 2 * len(places) - 2 or len(terms) != len(nodes) - 1:
        return total
    pieces = sorted(places, key=lambda x: places[x].starts)
    for axis, length in enumerate(total.shape):
        op, shapes = p.Concat(axis), [x.shape for x in pieces]
        is_whole = all(put(shape, axis, length) == total.shape for shape in shapes)
        is_whole = is_whole and sum(shape[axis] for shape in shapes) == length
        if is_whole and op.places(shapes) == [places[x] for x in pieces]:
            return Node(op, *pieces)
    return total
