"""Guards for a function of traced tensors. What it writes, it writes only while it is traced."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pullback.compiler.driver import collector_paused
from pullback.compiler.jit.arguments import is_torch
from pullback.compiler.jit.derivatives import Trace
from pullback.compiler.jit.python.guards import Guards
from pullback.compiler.jit.python.heap import Heap, options
from pullback.compiler.jit.python.observer import Observer
from pullback.compiler.jit.python.opaque import is_clock
from pullback.compiler.jit.python.places import Place, Whole, attributes_of
from pullback.ir import Graph, placeholder
from pullback.ir import primitives as p
from pullback.ir.loops import all_nodes

_MEMBERS = ("_parameters", "_buffers", "_modules")
_LISTINGS = ("parameters", "named_parameters", "buffers", "named_buffers", "state_dict")
_METADATA = ("shape", "ndim", "dtype", "device", "size", "dim", "numel")


class _Heap(Heap):
    """It finds torch's tensors within modules, and guards the values of those that are used."""

    def know(self, value: Any, place: Place) -> None:
        is_new = id(value) not in self.known
        super().know(value, place)
        if is_new and (own := attributes_of(value)) is not None and "_parameters" in own:
            for name in _MEMBERS:
                if isinstance(members := self.read(own, name), dict):
                    self.items(members)

    def escape(self, values: Iterable[Any]) -> list[Any]:
        reached = super().escape(values)
        for x in reached:
            if is_torch(x) and type(x).__name__ in ("Tensor", "Parameter"):
                self.read(x, Whole.CONTENTS)
        return reached


class _Observer(Observer):
    def attribute(self, base: Any, name: str) -> Any:
        if is_torch(base) and name not in _METADATA:
            self.heap.escape([base])
        if name in _LISTINGS and "_parameters" in (attributes_of(base) or ()):
            self.heap.escape([*base.parameters(), *base.buffers()])
        for members in map((attributes_of(base) or {}).get, _MEMBERS):
            if isinstance(members, dict) and name in members:
                return members[name]
        return super().attribute(base, name)

    def notice_call(self, callee: Any, arguments: Sequence[Any]) -> None:
        if is_clock(callee):
            self.distrust("the time")

    def notice_index(self, container: Any, key: Any) -> None:
        self.heap.escape(filter(is_torch, options(container)))


@collector_paused()  # Its callbacks would pass for the function's own code.
def guarded(function: Any, trace: Callable[[], Trace]) -> tuple[Trace, Guards]:
    """`trace()`, which runs `function`, and guards on all that it and its backward rules read."""
    heap = _Heap()
    heap.pin(function, "function")
    heap.pin(getattr(function, "rule", None), "backward")
    with _Observer(heap).watching():
        traced = trace()
        _run_backward_rules(traced.graph, set())
    # A count of its own traces must not set off another.
    written = {place for place, *_ in heap.changes()}
    return traced, Guards(place for place in heap.reads if place not in written)


def _run_backward_rules(graph: Graph, seen: set[int]) -> None:
    """They are traced only when a gradient is wanted, which is too late to watch them."""
    for node in all_nodes(graph):
        if isinstance(node.op, p.Call) and id(function := node.op.function) not in seen:
            seen.add(id(function))
            _run_backward_rules(body := function.body, seen)
            if function.backward is not None:
                sides = body.outputs, body.inputs
                grads, inputs = ([placeholder("x", x.shape, x.dtype) for x in xs] for xs in sides)
                with contextlib.suppress(Exception):  # It is raised when the gradient is wanted.
                    function.backward(grads, inputs)
