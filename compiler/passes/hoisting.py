"""Take out of a loop the products that need not wait for each other, and do each for all steps.

    for t: h = tanh(x[t] @ u + h @ w)        xu = x @ u
           y[t] = h @ v                 ->   for t: hs[t] = h = tanh(xu[t] + h @ w)
                                             y = hs @ v

Broadcasts go the other way, so that they are never stored.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from pullback.compiler.passes.stacking import Stacking
from pullback.ir import Graph, Node, Tensor
from pullback.ir import primitives as p
from pullback.ir.graph import ancestry, dependents, postorder, replace
from pullback.ir.loops import OpenLoop, rewrite_loops, volume
from pullback.ir.unstacking import step_of

# What is stacked may be this many times the size of the xs and ys.
_GROWTH = 8
_VIEWS = p.Reshape | p.Transpose | p.Broadcast | p.Window


def hoist_from_loops(graph: Graph) -> Graph:
    return rewrite_loops(rewrite_loops(graph, _hoisted), _with_broadcasts_inside)


def _hoisted(closed: p.Loop, inputs: Sequence[Node], used: Sequence[int]) -> list[Node]:
    closed = closed.with_body(rewrite_loops(closed.body, _hoisted))
    loop, ys = OpenLoop.of(closed, inputs)
    nodes = ancestry([*loop.nexts, *ys])
    varying, carried = dependents(nodes, [*loop.init, *loop.xs]), dependents(nodes, loop.init)
    most = _GROWTH * volume([*loop.xs, *ys])

    def stackable(given: Collection[Node]) -> set[Node]:
        """What can be computed for all steps at once, from the stacks of the `given` nodes."""
        found = set(given)
        for node in (x for x in nodes if x in varying and x.inputs):
            is_small = isinstance(node.op, _VIEWS) or volume([node]) <= most
            is_due = isinstance(node.op, p.Scan) or node.op.name in ("stop_gradient", "claimed")
            if is_small and not is_due and all(x in found or x not in varying for x in node.inputs):
                found.add(node)
        return found

    def is_product(node: Node) -> bool:
        """Whether it is one with a matrix that all steps share."""
        if not isinstance(op := node.op, p.Contract) or not op.summed:
            return False
        sides = zip(node.inputs, (op.left, op.right), (op.right, op.left), strict=True)
        return any(x not in varying and set(own) - set(other) for x, own, other in sides)

    before = Stacking(loop.length, {x: Tensor(whole) for x, whole in loop.xs.items()})
    ready = stackable(loop.xs)
    awaited = set(ancestry(loop.nexts))
    early = [x for x in nodes if x in ready and (is_product(x) or (x in ys and x not in awaited))]
    slices = {x: loop.slice(before.stack(x).node) for x in early}

    needed = carried & awaited | {*loop.init}
    held = {x for x in needed if volume([x]) <= most}
    late = stackable({*held, *loop.xs}) - needed - ready
    sunk = [y for y in ys if y in late and any(map(is_product, late & set(_cone([y], late))))]
    stacked = [
        *(y for y in ys if y not in sunk),
        *(x for x in _cone(sunk, late) if x in varying - late),
    ]

    outputs = replace([*loop.nexts, *stacked], slices)
    loop.nexts = outputs[: closed.carries]
    results = loop.results(outputs[closed.carries :])
    stacks = dict(zip(stacked, map(Tensor, results[closed.carries :]), strict=True))
    after = Stacking(loop.length, {x: stack for x, stack in stacks.items() if x in varying})
    return [*results[: closed.carries], *(after.stack(y).node for y in ys)]


def _cone(roots: Sequence[Node], within: Collection[Node]) -> list[Node]:
    return postorder(roots, lambda node: node.inputs if node in within else ())


def _with_broadcasts_inside(
    closed: p.Loop, inputs: Sequence[Node], used: Sequence[int]
) -> list[Node]:
    loop, ys = OpenLoop.of(closed, inputs)
    slices = {x: step_of(whole, loop) for x, whole in list(loop.xs.items())}
    outputs = replace([*loop.nexts, *ys], slices)
    loop.nexts = outputs[: closed.carries]
    return loop.results(outputs[closed.carries :], keeps_broadcasts=True)
