"""Buffers that the loss reads and the model updates: one micro-batch's write would reach the next.

In the one batch all examples find the old value, and it advances once. So an update such as
spectral norm's waits for the end of the step. One that comes from the examples is refused.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NoReturn

from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.training.example_axis import operands, refuse, stays_in_its_batch
from pullback.compiler.training.model import Model
from pullback.ir import Graph, Node, Tensor, sizes
from pullback.ir import primitives as p
from pullback.ir.graph import ancestry, postorder
from pullback.ops.quantization import grid_of_batch


def carried(model: Model, updates: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of `updates` whose old values reach the outputs, now or through a later update."""
    names = {model.state[name].tensor.node: name for name in updates}
    found: dict[str, Tensor] = {}
    roots = list(model.outputs.values()) if updates else []
    while roots:
        graph = inline_calls(Graph((), tuple(y.node for y in roots)), stays_in_its_batch)
        read = [names.pop(x) for x in postorder(graph.outputs, _sources) if x in names]
        roots = [updates[name] for name in read]
        found |= zip(read, roots, strict=True)
    return found


def deferred(model: Model, updates: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those that can wait for the end of the step, since they need none of its batches."""
    return {n: y for n, y in carried(model, updates).items() if not _follows_batch(model, y)}


def refuse_running_statistics(model: Model, updates: Mapping[str, Tensor]) -> None:
    for name, new in carried(model, updates).items():
        if _follows_batch(model, new):
            refuse_reading(name)


def refuse_reading(name: str) -> NoReturn:
    refuse("", f"one that reads {name}, which each micro-batch changes for the next")


def is_same_update(name: str, model: Model, other: Model) -> bool:
    """In two traces of one model. Nodes are interned, so equal computations are one object."""

    def update_of(own: Model) -> Node | None:
        if name not in own.updates:
            return None
        pairs = ((n, x.tensor, own.state.get(n)) for n, x in model.state.items())
        shared = {n: x for n, x, twin in pairs if twin and twin.tensor.type == x.type}
        holder = Model({}, {name: own.updates[name]}, own.state).substituting(shared)
        return inline_calls(Graph((), (holder.outputs[name].node,))).outputs[0]

    return update_of(model) is update_of(other)


def _follows_batch(model: Model, y: Tensor) -> bool:
    data = {x.node for x in (*model.inputs.values(), model.key) if x is not None}
    for node in ancestry([y.node]):
        used = [node.op.size] if isinstance(node.op, p.SizeValue) else node.shape
        if node in data or any(map(sizes.names_in, used)):
            return True
    return False


def _sources(node: Node) -> Sequence[Node]:
    """A fused observer is meant to advance with each micro-batch."""
    is_observer = isinstance(node.op, p.Call) and node.op.function.name == grid_of_batch.name
    return node.inputs[:1] if is_observer else operands(node)
