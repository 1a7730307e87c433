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
    loops: dict[p.Loop, p.Loop] = {}
    inlined: dict[tuple[p.Function, tuple[Node, ...]], tuple[Node, ...]] = {}

    def flatten(graph: Graph) -> Graph:
        calls = [(x.op, x.inputs) for x in graph.nodes if isinstance(x.op, p.Call) and not keep(x)]
        count = len(graph.nodes) - len(calls)
        # Counted before they are made, since nested calls could double the graph at each level.
        for function, _ in dict.fromkeys((op.function, inputs) for op, inputs in calls):
            if function not in bodies:
                bodies[function] = flatten(function.body)
            count += sum(not isinstance(x.op, p.Input) for x in bodies[function].nodes)
            limits.NODES.require(count, f"the calls up to one of {function.name}")
        return graph.rewrite(rule)

    def rule(node: Node) -> Node:
        if isinstance(node.op, p.Scan):
            if (loop := node.op.loop) not in loops:
                loops[loop] = loop.with_body(flatten(loop.body))
            return Node(p.Scan(loops[loop], node.op.output), *node.inputs)
        if not isinstance(node.op, p.Call) or keep(node):
            return node
        function = node.op.function
        if function not in bodies:  # `keep` may judge a call anew, now that its inputs are inlined
            bodies[function] = flatten(function.body)
        if (function, node.inputs) not in inlined:
            # Once for all of a call's outputs.
            inlined[function, node.inputs] = bodies[function].apply(node.inputs)
        return inlined[function, node.inputs][node.op.output]

    return flatten(graph)
