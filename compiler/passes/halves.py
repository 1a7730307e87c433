"""Make bfloat16 and float16 types of storage alone.

    contract(a, b)         ->   round(contract(widen(a), widen(b)))
    cast(a, int32)         ->   cast(widen(a), int32)
    round(widen(a))        ->   a

A backend then meets them only in loads, stores, literals, selects, movement, and casts to and from
float32. No rounding is ever dropped, so a value has the same bits wherever it is computed.
"""

from __future__ import annotations

from pullback.ir import Graph, Node, Tensor
from pullback.ir import primitives as p
from pullback.ir.loops import everywhere
from pullback.ir.types import FLOAT32, is_half


def widen_arithmetic(graph: Graph) -> Graph:
    return graph.rewrite(everywhere(_widened))


def _widened(node: Node) -> Node:
    if not any(is_half(x.dtype) for x in (node, *node.inputs)):
        return node
    match node.op:
        case p.Cast(dtype):
            wide = Tensor(node.inputs[0]).astype(FLOAT32)
            if isinstance(wide.node.op, p.Cast) and wide.node.inputs[0].dtype == dtype:
                return wide.node.inputs[0]
            return wide.astype(dtype).node
        case p.Elementwise() as op if not op.is_arithmetic:
            return node
        case p.Elementwise() | p.Reduction() | p.Contract() | p.Unwindow() | p.Scatter():
            first, *rest = (Tensor(x).widened() for x in node.inputs)
            return first.apply(node.op, *rest).astype(node.dtype).node
    return node
