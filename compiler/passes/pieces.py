"""Write the gradient of a split piece by piece, and not as a sum of masked wholes.

    pad(a, after b) + pad(b, before a)   ->   concat(a, b)

Each term of such a sum costs as much as the whole, so that of a Python loop over a tensor's steps
is quadratic in their number. A few terms are left to fuse with their readers, except within loops.
"""

from __future__ import annotations

import functools
import heapq
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pullback.compiler.passes.simplify import addends
from pullback.ir import Graph, Node, Tensor, full
from pullback.ir import primitives as p
from pullback.ir.graph import attributed_to
from pullback.ir.loops import rewrite_loops
from pullback.ir.primitives.movement import put

_MANY = 9


class _Piece(NamedTuple):
    """A term that is zero but from `start` to `stop` along one axis."""

    start: int
    stop: int
    term: Node


def join_pieces(graph: Graph, is_body: bool = False) -> Graph:
    def within(loop: p.Loop, inputs: Sequence[Node], used: Sequence[int]) -> list[Node]:
        return loop.with_body(join_pieces(loop.body, is_body=True)).results(inputs)

    graph = rewrite_loops(graph, within)
    if sum(isinstance(node.op, p.Pad) for node in graph.nodes) < (2 if is_body else _MANY):
        return graph
    uses = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.inputs)])
    partial = {x for node in graph.nodes for x in addends(node) if addends(x) and uses[x] == 1}
    done: dict[Node, Node] = {}
    for node in graph.nodes:
        with attributed_to(node.origin):
            is_total = addends(node) and node not in partial
            terms = [done[x] for x in _terms(node, partial)] if is_total else []
            done[node] = _joined(terms, is_body) or Node(node.op, *(done[x] for x in node.inputs))
    return Graph(graph.inputs, tuple(done[y] for y in graph.outputs))


def _terms(total: Node, partial: set[Node]) -> Iterator[Node]:
    pending = [*reversed(total.inputs)]
    while pending:
        if (node := pending.pop()) in partial:
            pending += reversed(node.inputs)
        else:
            yield node


def _joined(terms: Sequence[Node], is_body: bool) -> Node | None:
    """Their sum, if any are worth joining."""
    left, wholes = Counter(terms), []
    for axis, pieces in _pieces(terms).items():
        for layer in _layers(pieces):
            covered = sum(x.stop - x.start for x in layer)
            is_split = len(layer) > 1 and covered == terms[0].shape[axis]
            if len(layer) >= _MANY or (is_body and is_split):
                left.subtract(x.term for x in layer)
                wholes.append(_assembled(layer, axis))
    if not wholes:
        return None
    return functools.reduce(operator.add, [*wholes, *map(Tensor, left.elements())]).node


def _pieces(terms: Sequence[Node]) -> dict[int, list[_Piece]]:
    """By their axis."""
    found = defaultdict(list)
    for term in terms:
        if not isinstance(op := term.op, p.Pad) or op.fill != 0 or set(op.steps) != {1}:
            continue
        shape = term.inputs[0].shape
        axes = [a for a, start in enumerate(op.starts) if (start, shape[a]) != (0, op.shape[a])]
        for axis in axes if len(axes) == 1 else ():
            start, length = op.starts[axis], shape[axis]
            if isinstance(start, int) and isinstance(length, int) and length:
                found[axis].append(_Piece(start, start + length, term))
    return found


def _layers(pieces: Sequence[_Piece]) -> list[list[_Piece]]:
    """The fewest ascending sequences in which no pieces overlap."""
    layers: list[list[_Piece]] = []
    stops: list[tuple[int, int]] = []
    for piece in sorted(pieces, key=lambda x: x.start):
        if stops and stops[0][0] <= piece.start:
            _, number = heapq.heappop(stops)
        else:
            number = len(layers)
            layers.append([])
        layers[number].append(piece)
        heapq.heappush(stops, (piece.stop, number))
    return layers


def _assembled(layer: Sequence[_Piece], axis: int) -> Tensor:
    first, _, like = layer[0]
    parts, reached = [], first
    for start, stop, term in layer:
        if start > reached:
            parts.append(full(put(like.shape, axis, start - reached), 0, like.dtype).node)
        parts.append(term.inputs[0])
        reached = stop
    whole, rank = Tensor(Node(p.Concat(axis), *parts)), like.type.rank
    if first == 0 and whole.shape == like.shape:
        return whole
    return whole.apply(p.Pad(put((0,) * rank, axis, first), (1,) * rank, like.shape))
