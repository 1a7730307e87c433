"""Run each loop once, and only for what is needed of it.

h, ys = scan(f)                  ->   h, ys, hs = scan(f, also stacking h)
_, _, hs = scan(f, also stacking h)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from pullback.ir import Graph, Node
from pullback.ir import primitives as p
from pullback.ir.graph import ancestry
from pullback.ir.loops import OpenLoop, rewrite_loops, runs_in


def merge_loops(graph: Graph) -> Graph:
    """Join those with the same inputs and carries, such as the one that a gradient adds."""
    alike: dict[Hashable, list[Node]] = defaultdict(list)
    for (loop, inputs), used in runs_in(graph.nodes).items():
        alike[_recurrence(loop), inputs] += [loop.outputs[i] for i in used if i >= loop.carries]
    # `rewrite_loops` meets the runs in this order.
    stacked = iter([alike[_recurrence(loop), inputs] for loop, inputs in runs_in(graph.nodes)])

    def merged(loop: p.Loop, inputs: Sequence[Node], used: Sequence[int]) -> dict[int, Node]:
        nexts, ys = loop.outputs[: loop.carries], list(dict.fromkeys(next(stacked)))
        results = loop.with_body(merge_loops(Graph(loop.inputs, (*nexts, *ys)))).results(inputs)
        stacks = dict(zip(ys, results[loop.carries :], strict=True))
        return {i: results[i] if i < loop.carries else stacks[loop.outputs[i]] for i in used}

    return rewrite_loops(graph, merged)


def _recurrence(loop: p.Loop) -> Hashable:
    return loop.outputs[: loop.carries], loop.slices, loop.length, loop.reverse


def prune_loops(graph: Graph) -> Graph:
    """Drop the results, carries and inputs that nothing needs. Merge first: this parts equals."""
    while (pruned := rewrite_loops(graph, _pruned)).outputs != graph.outputs:
        graph = pruned
    return graph


def _pruned(loop: p.Loop, inputs: Sequence[Node], used: Sequence[int]) -> dict[int, Node]:
    kept: list[int] = []
    needed = list(used)
    while needed != kept:
        kept, read = needed, set(ancestry(loop.outputs[i] for i in needed))
        needed = sorted({*kept, *(i for i in range(loop.carries) if loop.inputs[i] in read)})
    inner = prune_loops(Graph(loop.inputs, tuple(loop.outputs[i] for i in kept))).outputs
    outputs = dict(enumerate(loop.outputs)) | dict(zip(kept, inner, strict=True))
    opened, ys = OpenLoop.of(loop.with_body(Graph(loop.inputs, (*outputs.values(),))), inputs)
    opened.init = {own: x for i, (own, x) in enumerate(opened.init.items()) if i in kept}
    opened.nexts = [x for i, x in enumerate(opened.nexts) if i in kept]
    results = opened.results([y for i, y in enumerate(ys, loop.carries) if i in kept])
    return dict(zip(kept, results, strict=True))
