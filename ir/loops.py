"""Building loops, taking them apart, and walking the graphs that hold them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from pullback.ir import primitives as p
from pullback.ir import sizes
from pullback.ir.graph import (
    Graph,
    Node,
    ancestry,
    attributed_to,
    beneath,
    dependents,
    postorder,
    replace,
)
from pullback.ir.sizes import Size
from pullback.ir.tensor import Tensor, placeholder

Tensors: TypeAlias = Sequence[Tensor]
Run: TypeAlias = tuple[p.Loop, tuple[Node, ...]]
"""A loop and its inputs. It gives all of its results at once."""

_USUAL_SIZE = 32


@dataclass
class OpenLoop:
    """A loop whose steps are ordinary nodes, computed from placeholders and from outer tensors."""

    length: Size
    reverse: bool
    init: dict[Node, Node]
    """The first value of each carry, by its placeholder."""
    xs: dict[Node, Node]
    """The whole of each slice, by its placeholder."""
    nexts: Sequence[Node] = ()

    @classmethod
    def of(cls, loop: p.Loop, inputs: Sequence[Node]) -> tuple[OpenLoop, Sequence[Node]]:
        """With its ys."""
        init, xs, invariants = loop.split(inputs)
        opened = cls(loop.length, loop.reverse, {}, {})
        outputs = loop.body.apply([*map(opened.carry, init), *map(opened.slice, xs), *invariants])
        opened.nexts = outputs[: loop.carries]
        return opened, outputs[loop.carries :]

    def carry(self, first: Node) -> Node:
        self.init[own := placeholder("carry", first.shape, first.dtype).node] = first
        return own

    def slice(self, whole: Node) -> Node:
        own = next((x for x, known in self.xs.items() if known is whole), None)
        self.xs[own := own or placeholder("x", whole.shape[1:], whole.dtype).node] = whole
        return own

    def results(self, ys: Sequence[Node], keeps_broadcasts: bool = False) -> list[Node]:
        """The last carries, and `ys` stacked. What no step changes is computed outside."""
        varying = dependents(ancestry([*self.nexts, *ys]), [*self.init, *self.xs])
        stacked = [y for y in dict.fromkeys(ys) if y in varying and y not in self.xs]
        outputs = [*self.nexts, *stacked]
        if keeps_broadcasts:
            varying |= {x for x in ancestry(outputs) if isinstance(x.op, p.Broadcast)}
        read = postorder(outputs, lambda node: node.inputs if node in varying else ())
        xs = [x for x in read if x in self.xs]
        invariants = [x for x in read if x not in varying and not _is_plain(x)]
        body = Graph((*self.init, *xs, *invariants), tuple(outputs))
        loop = p.Loop.of(body, len(self.init), len(xs), self.length, self.reverse)
        found = loop.results([*self.init.values(), *(self.xs[x] for x in xs), *invariants])
        known = self.xs | dict(zip(stacked, found[loop.carries :], strict=True))
        stacks = (known.get(y) or Tensor(y).broadcast_to((self.length, *y.shape)).node for y in ys)
        return [*found[: loop.carries], *stacks]


def _is_plain(node: Node) -> bool:
    """Whether it is one number repeated, or an iota."""
    node = beneath(node, p.Broadcast, p.Reshape, p.Cast)
    if isinstance(node.op, p.Const):
        return node.type.count == 1
    return isinstance(node.op, p.Iota | p.SizeValue)


def scan(
    step: Callable[[Tensors, Tensors], tuple[Tensors, Tensors]],
    init: Tensors,
    xs: Tensors,
    length: Size,
    reverse: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """`ops.scan` for flat lists: `step(carries, slices)` gives the next carries and the ys."""
    loop = OpenLoop(length, reverse, {}, {})
    carries = [Tensor(loop.carry(x.node)) for x in init]
    nexts, ys = step(carries, [Tensor(loop.slice(x.node)) for x in xs])
    loop.nexts = [x.node for x in nexts]
    results = list(map(Tensor, loop.results([y.node for y in ys])))
    return results[: len(init)], results[len(init) :]


def runs_in(nodes: Iterable[Node]) -> dict[Run, dict[int, Node]]:
    """For each run of a loop, those of its results that are among the nodes."""
    runs: dict[Run, dict[int, Node]] = {}
    for node in nodes:
        if isinstance(node.op, p.Scan):
            runs.setdefault((node.op.loop, node.inputs), {})[node.op.output] = node
    return runs


def rewrite_loops(
    graph: Graph,
    rule: Callable[[p.Loop, tuple[Node, ...], list[int]], Sequence[Node] | Mapping[int, Node]],
) -> Graph:
    """`rule(loop, inputs, used)` gives each run's results, or at least the `used` ones."""
    runs = runs_in(graph.nodes)
    if not runs:
        return graph
    done: dict[Node, Node] = {}
    for node in (x for x in graph.nodes if x not in done):
        inputs = tuple(done[x] for x in node.inputs)
        with attributed_to(node.origin):
            if isinstance(node.op, p.Scan):
                used = runs[node.op.loop, node.inputs]
                results = rule(node.op.loop, inputs, sorted(used))
                done |= {old: results[i] for i, old in used.items()}
            else:
                done[node] = node if inputs == node.inputs else Node(node.op, *inputs)
    return Graph(graph.inputs, replace(graph.outputs, done))


def everywhere(rule: Callable[[Node], Node]) -> Callable[[Node], Node]:
    """A rule for `Graph.rewrite` that also applies within loops. It must need no context."""

    @functools.cache
    def rewritten(loop: p.Loop) -> p.Loop:
        return loop.with_body(loop.body.rewrite(descending))

    def descending(node: Node) -> Node:
        if isinstance(op := node.op, p.Scan):
            node = Node(p.Scan(rewritten(op.loop), op.output), *node.inputs)
        return rule(node)

    return descending


def replace_everywhere(graph: Graph, leaves: Mapping[Node, Node]) -> tuple[Node, ...]:
    """The outputs with other nodes in place of some leaves. Loops take those as invariants."""

    def widened(loop: p.Loop, inputs: Sequence[Node], used: Sequence[int]) -> list[Node]:
        own = {x: placeholder("leaf", x.shape, x.dtype).node for x in leaves}
        body = Graph((*loop.inputs, *own.values()), replace_everywhere(loop.body, own))
        return loop.with_body(body).results([*inputs, *leaves.values()])

    return replace(rewrite_loops(graph, widened).outputs, leaves)


def all_nodes(graph: Graph) -> Iterator[Node]:
    """Its own, and those within its loops."""
    yield from graph.nodes
    for loop in dict.fromkeys(loop for loop, _ in runs_in(graph.nodes)):
        yield from all_nodes(loop.body)


def usual(size: Size) -> int:
    """A guess at its value, for choices that are made before the typical sizes are known."""
    return sizes.evaluate(size, {name.text: _USUAL_SIZE for name in sizes.names_in(size)})


def volume(nodes: Iterable[Node]) -> int:
    """The usual number of their elements."""
    return sum(usual(x.type.count) for x in nodes)
