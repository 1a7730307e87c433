"""Guards for a function of traced tensors. What it writes, it writes only while it is traced."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from pullback.compiler.jit.arguments import is_torch
from pullback.compiler.jit.derivatives import Trace
from pullback.compiler.jit.python.guards import Guards
from pullback.compiler.jit.python.heap import Heap
from pullback.compiler.jit.python.observer import Observer
from pullback.compiler.jit.python.places import Place
from pullback.ir import Graph, placeholder
from pullback.ir import primitives as p


def guarded(function: Any, trace: Callable[[], Trace]) -> tuple[Trace, Guards]:
    """`trace()`, which runs `function`, and guards on all that it and its backward rules read."""
    heap = Heap()
    heap.pin(function, "function")
    heap.pin(getattr(function, "rule", None), "backward")
    with Observer(heap).watching():
        traced = trace()
        _run_backward_rules(traced.graph, set())
    # A count of its own traces must not set off another.
    written = {place for place, *_ in heap.changes()}
    versions = [Place(x, "_version", at.label) for x, at in heap.known.values() if is_torch(x)]
    return traced, Guards([*(place for place in heap.reads if place not in written), *versions])


def _run_backward_rules(graph: Graph, seen: set[int]) -> None:
    """They are traced only when a gradient is wanted, which is too late to watch them."""
    for node in graph.nodes:
        if isinstance(node.op, p.Call) and id(function := node.op.function) not in seen:
            seen.add(id(function))
            _run_backward_rules(body := function.body, seen)
            if function.backward is not None:
                sides = body.outputs, body.inputs
                grads, inputs = ([placeholder("x", x.shape, x.dtype) for x in xs] for xs in sides)
                with contextlib.suppress(Exception):  # It is raised when the gradient is wanted.
                    function.backward(grads, inputs)
