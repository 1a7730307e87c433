"""How ONNX's nodes refer to each other: by the names of values, and of a caller's attributes."""

from __future__ import annotations

import copy
import graphlib
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import TypeAlias

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from pullback.ir.errors import ArgumentError
from pullback.ir.graph import postorder

Body: TypeAlias = GraphProto | FunctionProto


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [g for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]


def bodies(*roots: Body) -> Iterator[Body]:
    """The roots, and their subgraphs at any depth."""
    pending = list(roots)
    while pending:
        yield (body := pending.pop())
        pending += (graph for node in body.node for graph in subgraphs(node))


def reads(node: NodeProto) -> list[str]:
    return [*filter(None, node.input), *(x for g in subgraphs(node) for x in free_names(g))]


def free_names(graph: GraphProto) -> list[str]:
    """What a subgraph reads from the graphs around it."""
    own = {x.name for x in graph.input} | {x.name for x in graph.initializer}
    own |= {name for node in graph.node for name in node.output}
    read = [*(name for node in graph.node for name in reads(node)), *(y.name for y in graph.output)]
    return [name for name in dict.fromkeys(read) if name not in own]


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
        try:
            return [producers[name] for name in names if name not in given]
        except KeyError as name:
            raise ArgumentError(f"expected an input or a node to give {name}, got none") from None

    edges: dict[int, list[int]] = {}
    order = postorder(sources(wanted), lambda i: edges.setdefault(i, sources(reads(nodes[i]))))
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError as error:
        cycle = " → ".join(nodes[i].output[0] for i in error.args[1])
        raise ArgumentError(f"expected a graph without a cycle, got {cycle}") from None
    return [nodes[i] for i in order]


def instantiate(
    function: FunctionProto, given: Container[str], attributes: Iterable[AttributeProto]
) -> Sequence[NodeProto]:
    """The body for one call: with its attributes, and without the inputs that it leaves out."""
    absent = {name for name in function.input if name not in given}
    function, passed = copy.deepcopy(function), {a.name: a for a in attributes}
    for node in [node for body in bodies(function) for node in body.node]:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for reference in [a for a in node.attribute if a.ref_attr_name]:
            if reference.ref_attr_name in passed:
                node.attribute.append(passed[reference.ref_attr_name])
                node.attribute[-1].name = reference.name
            node.attribute.remove(reference)
    return list(function.node)
