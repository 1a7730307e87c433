"""The verifier: the rules that every graph obeys, before and after every pass."""

from __future__ import annotations

import math

from pullback.ir import limits, sizes
from pullback.ir import primitives as p
from pullback.ir.errors import PullbackError, VerificationError
from pullback.ir.graph import Graph, Primitive, postorder


def size_names(graph: Graph) -> list[str]:
    """The named sizes that a call binds: those that are a whole axis of some input."""
    atoms = (sizes.as_atom(size) for node in graph.inputs for size in node.shape)
    return list(dict.fromkeys(atom.text for atom in atoms if isinstance(atom, sizes.Name)))


def sizes_used(graph: Graph) -> set[str]:
    """The named sizes on which its outputs may depend."""
    return {name for node in graph.nodes for name in _names((node.shape, node.op))}


def verify(graph: Graph, before: Graph | None = None) -> None:
    """Raise unless the graph is closed, well typed, and uses only sizes that its inputs bind.

    After a pass, it may use those that it did `before`: a loop's body has some from around it.
    """
    bound = set(size_names(graph))
    if before is not None:
        bound |= sizes_used(before) | _names(tuple(x.shape for x in before.inputs))
    functions = postorder(_callees(graph), lambda function: _callees(function.body))
    for where, body in [("the graph", graph), *((_title(f), f.body) for f in functions)]:
        if fault := _first_fault(body, bound):
            raise VerificationError(f"in {where}: {fault}")


def _callees(graph: Graph) -> list[p.Function | p.Loop]:
    ops = (node.op for node in graph.nodes if isinstance(node.op, p.Call | p.Scan))
    return [op.function if isinstance(op, p.Call) else op.loop for op in ops]


def _title(callee: p.Function | p.Loop) -> str:
    return callee.name if isinstance(callee, p.Function) else "a scan's body"


def _first_fault(graph: Graph, bound: set[str]) -> str | None:
    inputs = set(graph.inputs)
    if len(inputs) != len(graph.inputs):
        return "an input is listed twice"
    for node in graph.numbers:
        if not isinstance(node.op, p.Input) and node in inputs:
            return f"{node} is listed as an input, but is computed"
        if isinstance(node.op, p.Input) and node not in inputs:
            return f"the tensor '{node.op.label}' ({node.type}) belongs to another trace"
        if free := _names((node.shape, node.op)) - bound:
            return f"{node} uses the size {min(free)}, which is not an axis of any input"
        try:
            if (inferred := node.op.infer([source.type for source in node.inputs])) != node.type:
                return f"{node} should have the type {inferred}"
        except PullbackError as error:
            return str(error)
        # The strides of an empty tensor must not overflow either.
        fixed = math.prod(size or 1 for size in node.shape if isinstance(size, int))
        limits.ELEMENTS.require(fixed, node)
    return None


def _names(value: object) -> set[str]:
    """In a size, or in the tuples and attributes that hold sizes."""
    if isinstance(value, sizes.Symbolic):
        return {name.text for name in value.names}
    if isinstance(value, p.Loop):
        return _names(value.length) | sizes_used(value.body)
    if isinstance(value, Primitive | p.Slide):
        value = tuple(vars(value).values())
    parts = value if isinstance(value, tuple) else ()
    return {name for part in parts if not isinstance(part, int) for name in _names(part)}
