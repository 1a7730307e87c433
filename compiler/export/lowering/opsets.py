"""Operators as opsets before 20 spell them. What an opset cannot say at all is refused later.

ReduceMax(x, axes)       ->   ReduceMax<axes>(x)          before 18
Shape<start, end>(x)     ->   Slice(Shape(x), start, end)  before 15
"""

from __future__ import annotations

import dataclasses

from pullback.compiler.export.standard import Standard, standard, vector
from pullback.ir import Node, Tensor
from pullback.ir import primitives as p
from pullback.ir.types import INT64


def in_older_form(node: Node, opset: int) -> Node:
    if not isinstance(op := node.op, Standard):
        return node
    attributes, inputs = dict(op.attributes), node.inputs
    match op.op_type, inputs:
        case "GridSample", _ if opset < 20:
            attributes["mode"] = f"bi{attributes['mode']}"
        case "AveragePool", _ if opset < 19:
            del attributes["dilations"]
        case (("ReduceL1" | "ReduceMax"), [x, Node(op=p.Const() as axes)]) if opset < 18:
            attributes["axes"], inputs = tuple(axes.value.tolist()), (x,)
        case "Shape", [x] if opset < 15:
            whole = standard("Shape", Tensor(x), shape=[x.type.rank], dtype=INT64)
            bounds = (vector([n]) for n in attributes.values() if isinstance(n, int))
            return standard("Slice", whole, *bounds, shape=node.shape).node
    return Node(dataclasses.replace(op, attributes=tuple(attributes.items())), *inputs)
