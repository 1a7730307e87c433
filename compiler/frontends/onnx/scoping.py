"""How ONNX's nodes refer to each other: by the names of values, and of a caller's attributes."""

from __future__ import annotations

import copy
import graphlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from onnx import AttributeProto, GraphProto, NodeProto

from pullback.ir.errors import ArgumentError
from pullback.ir.graph import postorder


def needed(
    nodes: Sequence[NodeProto], given: Container[str], wanted: Sequence[str]
) -> list[NodeProto]:
    """The nodes that lead from `given` to `wanted`, each after those that it reads."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, position) != position:
                raise ArgumentError(f"expected one node to give {name!r}, got two")

    def sources(names: Iterable[str]) -> list[int]:
        pending = [name for name in names if name not in given]
        for name in set(pending).difference(producers):
            raise ArgumentError(f"expected an input or a node to give {name!r}, got none")
        return [producers[name] for name in pending]

    order = postorder(sources(wanted), lambda i: sources(reads(nodes[i])))
    try:
        graphlib.TopologicalSorter({i: sources(reads(nodes[i])) for i in order}).prepare()
    except graphlib.CycleError as error:
        cycle = " → ".join(nodes[i].output[0] for i in error.args[1])
        raise ArgumentError(f"expected a graph without a cycle, got {cycle}") from None
    return [nodes[i] for i in order]


def reads(node: NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield from free_names(attribute.g)


def free_names(graph: GraphProto) -> list[str]:
    """What a subgraph reads from the graphs around it."""
    own = {x.name for x in graph.input} | {x.name for x in graph.initializer}
    own |= {name for node in graph.node for name in node.output}
    read = [*(name for node in graph.node for name in reads(node)), *(y.name for y in graph.output)]
    return [name for name in dict.fromkeys(read) if name not in own]


def with_attributes(node: NodeProto, passed: Mapping[str, AttributeProto]) -> NodeProto:
    """A node of a function's body, with the call's attributes in place of references to them."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    resolved = copy.copy(node)
    del resolved.attribute[:]
    for attribute in node.attribute:
        if not (reference := attribute.ref_attr_name) or reference in passed:
            resolved.attribute.append(passed[reference] if reference else attribute)
            resolved.attribute[-1].name = attribute.name
    return resolved


def without(node: NodeProto, absent: set[str]) -> NodeProto:
    """A node of a function's body, without the optional inputs that the call left out."""
    if absent.isdisjoint(node.input):
        return node
    trimmed = copy.copy(node)
    trimmed.input[:] = ["" if name in absent else name for name in node.input]
    return trimmed
