"""16-bit floats, for runtimes that have hardly a kernel for them. Only Cast meets one.

    bfloat16: y = transpose(a * b)   ->   Cast(Transpose(rounded(Mul(Cast(a), Cast(b)))))

Inputs, weights and outputs keep their types, and a rounding is a Cast there and back.
"""

from __future__ import annotations

import dataclasses
import functools

from pullback.compiler.passes.halves import widen_arithmetic
from pullback.ir import Graph, Node, Tensor, placeholder
from pullback.ir import primitives as p
from pullback.ir.loops import all_nodes
from pullback.ir.types import FLOAT32, is_half, widened


def carry_in_float32(graph: Graph) -> Graph:
    if not any(is_half(node.dtype) for node in all_nodes(graph)):
        return graph
    wide = _carried(widen_arithmetic(graph)).apply([Tensor(x).widened().node for x in graph.inputs])
    results = (Tensor(y).astype(old.dtype).node for y, old in zip(wide, graph.outputs, strict=True))
    return widen_arithmetic(Graph(graph.inputs, tuple(results)))


def _carried(graph: Graph) -> Graph:
    """The same values, with float32 for every 16-bit input and output."""
    done = {x: placeholder("wide", x.shape, widened(x.dtype)).node for x in graph.inputs}
    loops = functools.cache(lambda loop: loop.with_body(_carried(loop.body)))
    for node in (x for x in graph.nodes if x not in done):
        match op := node.op:
            case p.Scan(loop, output):
                op = p.Scan(loops(loop), output)
            case p.Pad() | p.Window() if is_half(node.dtype):
                op = dataclasses.replace(op, fill=float(node.dtype.type(op.fill)))
            case p.Const() if is_half(node.dtype) and node.type.count == 1:
                op = p.Const.of(op.value, FLOAT32)
        done[node] = Tensor(Node(op, *(done[x] for x in node.inputs))).widened().node
    return Graph(tuple(done[x] for x in graph.inputs), tuple(done[y] for y in graph.outputs))
