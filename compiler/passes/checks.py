"""Take checks out of the data flow and make them roots of the graph.

    y = gather(table, check(i, ok))   ->   y = gather(table, i)
    return y                               return y, first position where not ok, i there

No primitive misbehaves on bad data, so the rest of the graph need not wait for a check. Only
writes to state do. A check within a loop is one of the stack of all steps' values.
"""

from __future__ import annotations

import dataclasses

from pullback.ir import Graph, Node, Tensor, iota
from pullback.ir import primitives as p
from pullback.ir.calls import Assertion
from pullback.ir.errors import BranchError


def lift_checks(graph: Graph) -> tuple[Graph, list[Assertion]]:
    """Each adds two outputs: an error flag, the first bad position or −1; and the value there."""
    checks: dict[tuple[Assertion, Node, Node], None] = {}
    loops: dict[p.Loop, tuple[p.Loop, list[Assertion]]] = {}

    def rule(node: Node) -> Node:
        if isinstance(node.op, p.Check):
            position, value = _report(Tensor(node.inputs[0]), Tensor(node.inputs[1]))
            checks[Assertion(node.op, node.type), position.node, value.node] = None
            return node.inputs[0]
        if not isinstance(node.op, p.Scan):
            return node
        if (loop := node.op.loop) not in loops:
            body, inner = lift_checks(loop.body)
            loops[loop] = loop.with_body(body), inner
        lifted, inner = loops[loop]
        results = lifted.results(node.inputs)
        reports = iter(map(Tensor, results[len(loop.outputs) :]))
        for assertion, positions, values in zip(inner, reports, reports, strict=False):
            step, value = _report(values, positions < 0, loop.reverse)
            position = step * assertion.checked.count + positions.apply(p.Gather(0), step)
            whole = dataclasses.replace(assertion, checked=loop.stacked(assertion.checked))
            checks[whole, (step < 0).select(-1, position).node, value.node] = None
        return results[node.op.output]

    outputs = graph.rewrite(rule).outputs
    # The first to fail is reported. On a way that the batch does not take, any other may fail too.
    order = sorted(checks, key=lambda found: found[0].check.error is not BranchError)
    reports = [report for _, *pair in order for report in pair]
    return Graph(graph.inputs, (*outputs, *reports)), [assertion for assertion, *_ in order]


def _report(x: Tensor, ok: Tensor, reverse: bool = False) -> tuple[Tensor, Tensor]:
    if reverse:
        position = ok.select(0, iota(x.size) + 1).max().map("maximum", 0) - 1
    else:
        from_end = ok.reshape(x.size).select(0, x.size - iota(x.size)).max()
        position = (from_end > 0).select(x.size - from_end, -1)
    return position, x.reshape(x.size).apply(p.Gather(0), position)
