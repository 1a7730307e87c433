"""Turn a Python loop over the examples, which tracing has unrolled, into operations on all at once.

    f(x[0]) + f(x[1]) + f(x[2])            ->      sum(vmap(f)(x))
    concat(f(x[0]), f(x[1]), f(x[2]))      ->      vmap(f)(x)

Nodes are interned, so with a placeholder for x[i], all iterations of such a loop become one node.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pullback import ops
from pullback.compiler.transforms.vmap import Vmap
from pullback.ir import Node, Primitive, Tensor, placeholder
from pullback.ir import primitives as p
from pullback.ir.graph import ancestry, attributed_to

_SIGNS: dict[Primitive, int] = {p.Elementwise("add"): 1, p.Elementwise("subtract"): -1}


class _Iteration(NamedTuple):
    number: int
    body: Node


def rerolled(y: Tensor, count: int) -> Tensor:
    """The same value. Whatever is not such a loop of `count` iterations stays as it is."""
    done: dict[Node, Node] = {}
    iterations: dict[Node, _Iteration] = {}
    addends: dict[Node, Counter[Node]] = {}
    rows: dict[tuple[Node, int], Node] = {}
    stacks: dict[Node, Tensor] = {}
    functions: dict[tuple[str, str], p.Function] = {}

    def total(terms: Counter[Node]) -> Node | None:
        loops: dict[Node, Counter[int]] = {}
        for x in filter(iterations.__contains__, terms):
            loops.setdefault(iterations[x].body, Counter())[iterations[x].number] += terms[x]
        if not loops or any(len(c) != count or len({*c.values()}) > 1 for c in loops.values()):
            return None
        parts = [Vmap(count, stacks).stack(body).sum(0) * c[0] for body, c in loops.items()]
        parts += [Tensor(done[x]) * times for x, times in terms.items() if x not in iterations]
        return sum(parts[1:], parts[0]).node

    nodes = ancestry([y.node])
    picks = _picks(nodes, count)
    for node in nodes:
        with attributed_to(node.origin):
            op, own = node.op, [iterations[x] for x in node.inputs if x in iterations]
            done[node] = Node(op, *map(done.__getitem__, node.inputs))
            if isinstance(op, p.Call):
                # Each iteration has traced the function anew.
                key = op.function.name, f"{op.function.body}{op.function.options.get('backward')}"
                op = p.Call(functions.setdefault(key, op.function), op.output)
            if op in _SIGNS:
                left, right = (addends.get(x, Counter([x])) for x in node.inputs)
                addends[node] = left.copy()
                addends[node].update({x: _SIGNS[op] * times for x, times in right.items()})

            if op in _SIGNS and (found := total(addends[node])) is not None:
                done[node] = found
                del addends[node]
            elif len({iteration.number for iteration in own}) == 1:
                inputs = (iterations[x].body if x in iterations else done[x] for x in node.inputs)
                iterations[node] = _Iteration(own[0].number, Node(op, *inputs))
            elif isinstance(op, p.Slice) and node in picks:
                source, axis = done[node.inputs[0]], picks[node]
                row = rows.setdefault((source, axis), placeholder("row", op.shape, node.dtype).node)
                stacks[row] = ops.moveaxis(Tensor(source), axis, 0).reshape(count, op.shape)
                iterations[node] = _Iteration(int(op.starts[axis]), row)
            elif isinstance(op, p.Concat) and len(node.inputs) == count and _is_loop(own, count):
                stack = Vmap(count, stacks).stack(own[0].body)
                done[node] = ops.moveaxis(stack, 0, op.axis).reshape(node.shape).node
    return Tensor(done[y.node])


def _is_loop(iterations: list[_Iteration], count: int) -> bool:
    return bool(iterations) and iterations == [(i, iterations[0].body) for i in range(count)]


def _picks(nodes: Sequence[Node], count: int) -> dict[Node, int]:
    """The slices that between them take an axis of length `count` apart, each with that axis."""
    found: dict[Node, int] = {}
    known = set(nodes)
    for source in {node.inputs[0] for node in nodes if isinstance(node.op, p.Slice)}:
        for axis in (a for a, n in enumerate(source.shape) if n == count):
            before = (slice(None),) * axis
            rows = [Tensor(source)[*before, i : i + 1].node for i in range(count)]
            if known.issuperset(rows):
                found |= dict.fromkeys(rows, axis)
    return found
