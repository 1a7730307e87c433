"""Copy a square weight that is read both as it is and transposed.

    MatMul(x, Transpose(w)), MatMul(dy, w)   ->   MatMul(x, Transpose(w)), MatMul(dy, Max(w, w))
    Conv(x, w), ConvTranspose(dy, w)         ->   Conv(x, w), ConvTranspose(dy, Max(w, w))

OpenVINO packs a constant once for each shape, and would give the second what it made for the first.
"""

from __future__ import annotations

from pullback.compiler.export.standard import Standard, standard
from pullback.ir import Graph, Node, Tensor


def copy_square_weights(graph: Graph) -> Graph:
    """The graph is lowered."""
    rights = [x.inputs[1] for x in graph.nodes if x.op.name == "MatMul"]
    read_the_other_way = {
        "MatMul": {w.inputs[0] for w in rights if w.op.name == "Transpose" and w.type.rank == 2},
        "ConvTranspose": {x.inputs[1] for x in graph.nodes if x.op.name == "Conv"},
    }
    done: dict[Node, Node] = {}
    for node in graph.nodes:
        inputs = [done[x] for x in node.inputs]
        if isinstance(op := node.op, Standard) and op.name in read_the_other_way:
            w, groups = node.inputs[1], dict(op.attributes).get("group", 1)
            assert isinstance(groups, int)
            if w in read_the_other_way[op.name] and w.shape[0] == w.shape[1] * groups:
                inputs[1] = standard("Max", *[Tensor(done[w])] * 2).node
        done[node] = Node(op, *inputs)
    return Graph(graph.inputs, tuple(done[y] for y in graph.outputs))
