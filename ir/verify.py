"""The verifier: the rules that every graph obeys, before and after every pass."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from pullback.ir import limits, sizes
from pullback.ir import primitives as p
from pullback.ir.errors import PullbackError, VerificationError
from pullback.ir.graph import Graph, Node


def size_names(graph: Graph) -> list[str]:
    """The named sizes that a call binds: those that are a whole axis of some input."""
    atoms = (sizes.as_atom(size) for node in graph.inputs for size in node.shape)
    return list(dict.fromkeys(atom.text for atom in atoms if isinstance(atom, sizes.Name)))


def verify(graph: Graph) -> None:
    """Raise unless the graph is closed, well typed, and uses only sizes that its inputs bind."""
    bound = set(size_names(graph))
    pending = [("the graph", graph)]
    seen: set[p.Function] = set()
    while pending:
        where, current = pending.pop()
        for fault in _faults(current, bound):
            raise VerificationError(f"in {where}: {fault}")
        for node in current.nodes:
            if isinstance(node.op, p.Call) and node.op.function not in seen:
                seen.add(node.op.function)
                pending.append((node.op.function.name, node.op.function.body))


def _faults(graph: Graph, bound: set[str]) -> Iterator[str]:
    inputs = set(graph.inputs)
    if len(inputs) != len(graph.inputs):
        yield "an input is listed twice"
    for node in graph.inputs:
        if not isinstance(node.op, p.Input):
            yield f"{node} is listed as an input, but is computed"
    for node in (*graph.inputs, *graph.nodes):
        if isinstance(node.op, p.Input) and node not in inputs:
            yield f"the tensor '{node.op.label}' ({node.type}) belongs to another trace"
        if free := set(_names((node.type, node.op))) - bound:
            yield f"{node} uses the size {min(free)}, which is not an axis of any input"
        yield from _type_faults(node)
        # The strides of an empty tensor must not overflow either.
        fixed = math.prod(size or 1 for size in node.shape if isinstance(size, int))
        limits.ELEMENTS.require(fixed, node)


def _type_faults(node: Node) -> Iterator[str]:
    try:
        if (inferred := node.op.infer([source.type for source in node.inputs])) != node.type:
            yield f"{node} should have the type {inferred}"
    except PullbackError as error:
        yield str(error)


def _names(value: object) -> Iterator[str]:
    if isinstance(value, sizes.Symbolic):
        yield from (name.text for name in value.names)
    elif isinstance(value, tuple):
        for item in value:
            yield from _names(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, p.Function):
        for field in dataclasses.fields(value):
            yield from _names(getattr(value, field.name))
