"""Make bfloat16 and float16 types of storage alone.

    contract(a, b)         ->   round(contract(widen(a), widen(b)))
    cast(a, int32)         ->   cast(widen(a), int32)
    round(widen(a))        ->   a

A backend then meets them only in loads, stores, literals, selects, movement, and casts to and from
float32. No rounding is ever dropped, so a value has the same bits wherever it is computed.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.passes.simplify import splat_value
from pullback.ir import Graph, Node, Primitive, Tensor, full, placeholder
from pullback.ir import primitives as p
from pullback.ir.graph import ancestry, attributed_to, dependents, postorder, replace
from pullback.ir.loops import everywhere, rewrite_loops
from pullback.ir.types import FLOAT16, FLOAT32, is_half, widened

_VIEWS = p.Reshape | p.Transpose | p.Flip | p.Slice | p.Broadcast


def widen_arithmetic(graph: Graph) -> Graph:
    return graph.rewrite(everywhere(_widened))


def is_arithmetic(op: Primitive) -> bool:
    """Whether it reads its operands as numbers, and does not only move or convert them."""
    if isinstance(op, p.Elementwise):
        return op.is_arithmetic
    return isinstance(op, p.Reduction | p.Contract | p.Unwindow | p.Scatter)


def is_rounding(node: Node) -> bool:
    return isinstance(node.op, p.Cast) and is_half(node.dtype)


def is_widening(node: Node) -> bool:
    return isinstance(node.op, p.Cast) and is_half(node.inputs[0].dtype) and node.dtype == FLOAT32


def rounding_after(node: Node, graph: Graph) -> Node | None:
    """The cast to 16 bits through which alone it is used, perhaps once a bias is added."""
    while len(users := graph.users[node]) == 1 and node not in graph.outputs:
        (node,) = users
        if is_rounding(node):
            return node
        if not isinstance(node.op, p.Reshape | p.Transpose | p.Elementwise):
            break
    return None


def unrounded(gradient: Tensor) -> Tensor:
    """At least in float32, and without the roundings to 16 bits that follow its last product.

    float32(transpose(bfloat16(x · dy)))   ->   transpose(x · dy)
    """

    def ends_in(node: Node) -> Sequence[Node]:
        is_cast = isinstance(node.op, p.Cast) and node.inputs[0].type.is_float
        is_sum = node.op == p.Elementwise("add") or isinstance(node.op, p.Pad)
        return node.inputs if is_cast or is_sum or isinstance(node.op, _VIEWS | p.Assembly) else ()

    wide: dict[Node, Tensor] = {}
    for node in postorder([gradient.node], ends_in):
        inputs = [wide[x] for x in ends_in(node)]
        if not inputs and isinstance(node.op, p.Contract | p.ScatterAdd | p.Sum):
            inputs = [Tensor(x).widened() for x in node.inputs]
        with attributed_to(node.origin):
            if inputs and isinstance(node.op, p.Cast):
                wide[node] = inputs[0].astype(widened(node.dtype))
            else:
                wide[node] = (
                    inputs[0].apply(node.op, *inputs[1:]) if inputs else Tensor(node).widened()
                )
    return wide[gradient.node]


def without_float16(roots: Sequence[Node], given: Mapping[Node, Node]) -> Sequence[Node]:
    """With `given` in the place of some leaves, and float32 for float16 in all that follows.

    float16(seed · x) · y   ->   (seed · float32(x)) · float32(y)

    From the seed of a backward pass, no cotangent then underflows.
    """
    # Only the calls that follow are inlined, so that the rest stays shared with the forward pass.
    reached = dependents(nodes := ancestry(roots), given)
    others = (x for node in nodes if node in reached for x in node.inputs if x not in reached)
    held = {x: placeholder("held", x.shape, x.dtype).node for x in others}
    graph = inline_calls(Graph((), replace(roots, held)))
    wide = _widened_among(dependents(graph.nodes, given), graph.outputs, given)
    return replace(wide, {own: x for x, own in held.items()})


def _widened_among(
    reached: set[Node], roots: Sequence[Node], given: Mapping[Node, Node]
) -> list[Node]:
    new, widened_loop = dict(given), functools.cache(_widened_loop)
    for node in (x for x in ancestry(roots) if x not in given):
        op, inputs = node.op, [new[x] for x in node.inputs]
        with attributed_to(node.origin):
            if node not in reached:
                new[node] = Node(op, *inputs) if inputs else node
            elif isinstance(op, p.Cast) and node.dtype in (FLOAT16, FLOAT32):
                new[node] = Tensor(inputs[0]).astype(FLOAT32).node
            else:
                if isinstance(op, p.Scan):
                    flags = tuple(x in reached for x in node.inputs)
                    op = p.Scan(widened_loop(op.loop, flags), op.output)
                new[node] = Node(op, *map(_beyond_float16, inputs))
    return [_beyond_float16(new[y]) for y in roots]


def _widened_loop(loop: p.Loop, flags: Sequence[bool]) -> p.Loop:
    """It takes and gives no float16, but keeps it for what the flagged inputs never reach."""
    reached = loop.reached(flags)
    own = {x: placeholder("x", x.shape, _beyond_float16(x).dtype) for x in loop.inputs}
    given = {x: (y if x in reached else y.astype(x.dtype)).node for x, y in own.items()}
    outputs = _widened_among(reached, loop.outputs, given)
    return loop.with_body(Graph(tuple(x.node for x in own.values()), tuple(outputs)))


def _beyond_float16(node: Node) -> Node:
    return Tensor(node).widened().node if node.dtype == FLOAT16 else node


def narrow_loops(graph: Graph) -> Graph:
    """Widen inside a loop what it reads, and outside what it stacks: both are in memory."""
    return rewrite_loops(graph, _narrowed_loop)


def _narrowed_loop(loop: p.Loop, inputs: Sequence[Node], used: Sequence[int]) -> list[Node]:
    n, body = loop.carries, narrow_loops(loop.body)
    given = [*inputs[:n], *map(_narrow, inputs[n:])]
    own = [placeholder("x", x.shape, new.dtype) for x, new in zip(body.inputs, given, strict=True)]
    outputs = body.apply(
        [new.astype(x.dtype).node for x, new in zip(body.inputs, own, strict=True)]
    )
    narrow = Graph(tuple(x.node for x in own), (*outputs[:n], *map(_narrow, outputs[n:])))
    results = zip(loop.with_body(narrow).results(given), outputs, strict=True)
    return [Tensor(result).astype(y.dtype).node for result, y in results]


def _narrow(node: Node) -> Node:
    """The same values in 16 bits if it only rearranges widened ones, and otherwise itself."""
    first, *views = postorder([node], lambda x: x.inputs if isinstance(x.op, _VIEWS) else ())
    if not is_widening(first):
        return node
    return functools.reduce(lambda x, view: Node(view.op, x), views, first.inputs[0])


def _widened(node: Node) -> Node:
    if not any(is_half(x.dtype) for x in (node, *node.inputs)):
        return node
    if isinstance(node.op, p.Cast):
        wide = _in_float32(node.inputs[0]).astype(FLOAT32)
        if is_widening(wide.node) and wide.node.inputs[0].dtype == node.dtype:
            return wide.node.inputs[0]
        return wide.astype(node.dtype).node
    if is_arithmetic(node.op):
        first, *rest = map(_in_float32, node.inputs)
        return first.apply(node.op, *rest).astype(node.dtype).node
    return node


def _in_float32(node: Node) -> Tensor:
    if not is_half(node.dtype):
        return Tensor(node)

    def rounded(number: float) -> float:
        return float(p.Const.of(number, node.dtype).value.item())

    if (number := splat_value(node.inputs[0] if is_rounding(node) else node)) is not None:
        return full(node.shape, rounded(number), FLOAT32)
    if isinstance(node.op, p.Window):
        # Products know their windows by standing right on them.
        return _in_float32(node.inputs[0]).apply(p.Window(node.op.slides, rounded(node.op.fill)))
    return Tensor(node).widened()
