"""The text form of a graph, for people to read.

graph(%x: float32[n, 3]) {
  %0: float32[n, 3] = exp(%x)
  %1: float32[n, 1] = sum(%0, axes=(1,))
  return %1
}
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from pullback.ir.graph import Graph, Node
    from pullback.ir.primitives import Function, Loop

Titles: TypeAlias = "Callable[[Function | Loop], str]"


def format_graph(graph: Graph) -> str:
    """The graph, after the functions that it calls and the bodies of its loops."""
    titles: dict[tuple[str, str], str] = {}

    @functools.cache
    def title(function: Function | Loop) -> str:
        # Every call traces a function of its own; equal ones are shown once.
        key = (own := getattr(function, "name", "step"), _format_body(function.body, title))
        count = sum(name == own for name, _ in titles)
        return titles.setdefault(key, f"{own}.{count}" if count else own)

    main = "graph" + _format_body(graph, title)
    return "\n\n".join([*(f"function {name}{text}" for (_, text), name in titles.items()), main])


def _format_body(graph: Graph, title: Titles) -> str:
    names: dict[Node, str] = {}
    for position, node in enumerate(graph.inputs):
        name = "%" + getattr(node.op, "label", "")
        is_taken = name in names.values() or name[1:].isdigit()
        names[node] = f"{name}#{position}" if is_taken else name
    lines = [f"({', '.join(f'{name}: {node.type}' for node, name in names.items())}) {{"]
    for node in graph.nodes:
        if node not in names:
            names[node] = f"%{len(lines) - 1}"
            arguments = [*(names[source] for source in node.inputs), *node.op.printed(title)]
            lines.append(f"  {names[node]}: {node.type} = {node.op.name}({', '.join(arguments)})")
    return "\n".join([*lines, f"  return {', '.join(names[y] for y in graph.outputs)}", "}"])
