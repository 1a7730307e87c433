"""Replace each call by its function's body.

    call(softplus, x)   ->   log(1 + exp(x))

Backward rules go with the calls, so this runs after differentiation.
"""

from __future__ import annotations

from collections.abc import Callable

from pullback.ir import Graph, Node, limits
from pullback.ir import primitives as p


def inline_calls(graph: Graph, keep: Callable[[Node], bool] = lambda call: False) -> Graph:
    """Inline every call, at any depth, except those that `keep` selects."""
    bodies: dict[p.Function, Graph] = {}
    inlined: dict[tuple[p.Function, tuple[Node, ...]], tuple[Node, ...]] = {}
    count = 0

    def rule(node: Node) -> Node:
        nonlocal count
        if not isinstance(node.op, p.Call) or keep(node):
            return node
        function = node.op.function
        if function not in bodies:
            bodies[function] = function.body.rewrite(rule)
        if (function, node.inputs) not in inlined:
            # Once for all of a call's outputs. Nested calls could double the graph at each level.
            count += len(bodies[function].nodes)
            limits.NODES.require(count, f"the calls up to one of {function.name}")
            inlined[function, node.inputs] = bodies[function].apply(node.inputs)
        return inlined[function, node.inputs][node.op.output]

    return graph.rewrite(rule)
