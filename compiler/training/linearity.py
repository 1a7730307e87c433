"""Which inputs a primitive is linear in, and which results of a loop are."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from pullback.compiler.passes.simplify import splat_value
from pullback.ir import Node
from pullback.ir import primitives as p
from pullback.ops.normalization import standardize_cotangent


def linear_in(node: Node) -> Sequence[int]:
    """The inputs in which, taken together, it is linear."""
    match node.op:
        case _ if node.dtype.kind == "b":
            return ()
        case p.Elementwise("add" | "subtract") | p.Assembly():
            return range(len(node.inputs))
        case p.Elementwise("select"):
            return 1, 2
        case p.Pad(fill=fill) | p.Window(fill=fill):
            is_linear = fill == 0
        case p.Cast():
            is_linear = node.type.is_float
        case p.Call(function):
            is_linear = function.name == standardize_cotangent.name
        case p.Elementwise(function):
            is_linear = function in ("negative", "stop_gradient")
        case op:
            is_linear = not isinstance(op, p.Max | p.ScatterMax | p.Tally | p.Contract | p.Scan)
    return (0,) if is_linear else ()


def linear_nodes(
    loop: p.Loop, sources: Collection[Node], zeros: Sequence[bool]
) -> set[Node] | None:
    """The nodes of the body that `sources` reach, if scaling those scales them all alike.

    `zeros` tells for each of the loop's inputs whether it is zero.
    """
    scaled, carries = _reached(loop, sources), loop.inputs[: loop.carries]
    nothing = {x for x, is_zero in zip(loop.inputs, zeros, strict=True) if is_zero} - {*carries}
    nothing |= {x for x in loop.body.nodes if splat_value(x) == 0}
    for carry, following, starts_at_zero in zip(carries, loop.outputs, zeros, strict=False):
        starts_scaled = starts_at_zero or carry in sources
        if carry in scaled and not (starts_scaled and following in scaled | nothing):
            return None
    steps = (x for x in scaled if x.inputs and x not in sources)
    return scaled if all(_is_linear(x, scaled, nothing) for x in steps) else None


def is_among(loop: p.Loop, output: int, nodes: Collection[Node]) -> bool:
    """Whether that result comes from one of those nodes of the body."""
    return (loop.inputs if output < loop.carries else loop.outputs)[output] in nodes


def _reached(loop: p.Loop, sources: Collection[Node]) -> set[Node]:
    reached = set(sources)
    while True:
        for node in (x for x in loop.body.nodes if not reached.isdisjoint(x.inputs)):
            op = node.op
            if not isinstance(op, p.Scan) or is_among(
                op.loop, op.output, _reached(op.loop, _within(op.loop, node, reached))
            ):
                reached.add(node)
        nexts = zip(loop.inputs[: loop.carries], loop.outputs, strict=False)
        if not (more := {x for x, y in nexts if y in reached} - reached):
            return reached
        reached |= more


def _within(loop: p.Loop, result: Node, nodes: Collection[Node]) -> list[Node]:
    """The body's inputs that stand for those nodes."""
    return [own for own, x in zip(loop.inputs, result.inputs, strict=True) if x in nodes]


def _is_linear(node: Node, scaled: set[Node], nothing: set[Node]) -> bool:
    positions = {i for i, x in enumerate(node.inputs) if x in scaled}
    match node.op:
        case p.Scan(loop):
            zeros = [x in nothing for x in node.inputs]
            return linear_nodes(loop, _within(loop, node, scaled), zeros) is not None
        case p.Contract() | p.Elementwise("multiply"):
            return len(positions) == 1
        case p.Elementwise("divide"):
            return positions == {0}
    linear = linear_in(node)
    is_whole = all(i in positions or node.inputs[i] in nothing for i in linear)
    return is_whole and positions.issubset(linear)
