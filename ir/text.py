"""The text form of a graph, for people to read.

graph(%x: float32[n, 3]) {
  %0: float32[n, 3] = exp(%x)
  %1: float32[n, 1] = sum(%0, axes=(1,))
  return %1
}
"""

from __future__ import annotations

import dataclasses

import numpy as np

from pullback.ir import primitives as p
from pullback.ir.graph import Graph, Node, Primitive, postorder


def format_graph(graph: Graph) -> str:
    """The graph, after the functions that it calls."""
    functions = postorder(p.callees(graph), lambda function: p.callees(function.body))
    titles: dict[p.Function, str] = {}
    texts: dict[tuple[str, str], str] = {}
    for function in functions:
        # Every call traces a function of its own; equal ones are shown once.
        key = (function.name, _format_body(function.body, titles))
        namesakes = sum(name == function.name for name, _ in texts)
        title = f"{function.name}.{namesakes}" if namesakes else function.name
        titles[function] = texts.setdefault(key, title)
    blocks = [f"function {title}{text}" for (_, text), title in texts.items()]
    return "\n\n".join([*blocks, "graph" + _format_body(graph, titles)])


def _format_body(graph: Graph, titles: dict[p.Function, str]) -> str:
    names: dict[Node, str] = {}
    for position, node in enumerate(graph.inputs):
        name = f"%{node.op.label}" if isinstance(node.op, p.Input) else "%"
        is_taken = name in names.values() or name[1:].isdigit()
        names[node] = f"{name}#{position}" if is_taken else name
    lines = [f"({', '.join(f'{name}: {node.type}' for node, name in names.items())}) {{"]
    for node in graph.nodes:
        if node not in names:
            names[node] = f"%{len(lines) - 1}"
            arguments = [*(names[source] for source in node.inputs), *_attributes(node.op, titles)]
            lines.append(f"  {names[node]}: {node.type} = {node.op.name}({', '.join(arguments)})")
    return "\n".join([*lines, f"  return {', '.join(names[y] for y in graph.outputs)}", "}"])


def _attributes(op: Primitive, titles: dict[p.Function, str]) -> list[str]:
    match op:
        case p.Const():
            return [" ".join(np.array2string(op.value, threshold=8, edgeitems=2).split())]
        case p.Input(label) | p.Check(label):
            return [repr(label)]
        case p.Call(function, output):
            is_single = len(function.body.outputs) == 1
            return [f"@{titles[function]}", *([] if is_single else [f"output={output}"])]
        case p.Contract():
            return [f"'{op}'"]
        case p.Elementwise() | p.Cast():
            return []
    assert dataclasses.is_dataclass(op)
    # The result's type already shows the shape.
    return [
        f"{field.name}={getattr(op, field.name)}"
        for field in dataclasses.fields(op)
        if field.name != "shape" and getattr(op, field.name) != field.default
    ]
