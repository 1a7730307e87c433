"""Replace each call by its function's body.

    call(softplus, x)   ->   log(1 + exp(x))

Backward rules go with the calls, so this runs after differentiation.
"""

from __future__ import annotations

from collections.abc import Callable

from pullback.ir import Graph, Node
from pullback.ir import primitives as p


def inline_calls(graph: Graph, keep: Callable[[Node], bool] = lambda call: False) -> Graph:
    """Inline every call, at any depth, except those that `keep` selects."""
    bodies: dict[p.Function, Graph] = {}

    def rule(node: Node) -> Node:
        if not isinstance(node.op, p.Call) or keep(node):
            return node
        function = node.op.function
        if function not in bodies:
            bodies[function] = function.body.rewrite(rule)
        return bodies[function].apply(node.inputs)[node.op.output]

    return graph.rewrite(rule)
