"""Rewrite uses of a square that would otherwise need it whole.

    gather(logits, target)            ->   sum(select(iota == target, logits, 0))
    contract(x, w)[:, :-1]            ->   contract(x[:, :-1], w)

Their gradients change with them.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Set
from typing import TypeAlias

from pullback.compiler.lowering.blocks.biases import summed_last
from pullback.compiler.lowering.squares import families_in, is_one_pick, members_of
from pullback.ir import Graph, Node, Shape, Size, Tensor, iota, sizes
from pullback.ir import primitives as p

Window: TypeAlias = Mapping[int, tuple[Size, Size]]
"""For each sliced axis, the start and the length."""


def expose_squares(graph: Graph) -> Graph:
    if families_in(graph):
        for rewrite in (_without_slices, _without_picks, summed_last):
            graph = rewrite(graph)
    return graph


def _without_slices(graph: Graph) -> Graph:
    users = graph.users
    for product, family in families_in(graph).items():
        slices = (user for x in family for user in users[x] if isinstance(user.op, p.Slice))
        # Under slices that differ, the whole would stay.
        cuts = [*{(x.op, x.inputs[0].shape): x for x in slices}.values()]
        if len(cuts) == 1 and (window := _window(cuts[0], product)):
            narrowed = graph.rewrite(_Narrowing(cuts[0], window).rewritten)
            graph = graph if product in narrowed.nodes else narrowed
    return graph


def _without_picks(graph: Graph) -> Graph:
    shapes = {x.shape for x in members_of(graph) if any(map(is_one_pick, graph.users[x]))}
    return graph.rewrite(functools.partial(_as_mask, shapes)) if shapes else graph


def _as_mask(shapes: Set[Shape], node: Node) -> Node:
    is_gather = is_one_pick(node) and node.inputs[0].shape in shapes
    is_scatter = isinstance(node.op, p.ScatterAdd) and node.shape in shapes
    if not is_gather and not (is_scatter and _has_one_term(node)):
        return node
    x, index = map(Tensor, node.inputs)
    *rows, width = x.shape if is_gather else node.shape
    is_picked = index.reshape(rows, 1).astype("int64") == iota(width)
    if is_gather:
        return is_picked.select(x, 0).sum(-1).reshape(node.shape).node
    return is_picked.select(x.reshape(rows, 1), 0).node


def _has_one_term(scatter: Node) -> bool:
    assert isinstance(scatter.op, p.ScatterAdd)
    rows = scatter.shape[:-1]
    return scatter.op.batch == len(rows) and scatter.inputs[0].type.count == sizes.product(rows)


def _window(cut: Node, product: Node) -> Window | None:
    """Unless it has steps, or may reach outside."""
    assert isinstance(cut.op, p.Slice)
    if cut.inputs[0].shape != product.shape or set(cut.op.steps) != {1}:
        return None
    window = {}
    for axis, (start, length) in enumerate(zip(cut.op.starts, cut.shape, strict=True)):
        whole = product.shape[axis]
        lengths = [length]
        if isinstance(atom := sizes.as_atom(length), sizes.Extremum) and atom.kind == "max":
            lengths = [part for part in atom.parts if part != 0]
        if not sizes.at_most(0, start) or not all(sizes.at_most(start + n, whole) for n in lengths):
            return None
        if length != whole:
            if whole == 1:
                return None
            window[axis] = start, length
    return window


class _Narrowing:
    """Moves a slice up to a product's operands, and its adjoint down past the next products."""

    def __init__(self, cut: Node, window: Window) -> None:
        assert isinstance(cut.op, p.Slice)
        self.cut, self.window, self.shape = cut.op, window, cut.inputs[0].shape
        self.adjoint = p.Pad(cut.op.starts, cut.op.steps, self.shape)
        self.sliced, self.is_padded = functools.cache(self._sliced), functools.cache(self._padded)

    def rewritten(self, node: Node) -> Node:
        match node.op:
            case p.Slice() if node.op == self.cut and node.inputs[0].shape == self.shape:
                return self.sliced(node.inputs[0])
            case p.Sum(axes) if set(axes) >= set(self.window) and self.is_padded(node.inputs[0]):
                return Node(node.op, self.sliced(node.inputs[0]))
            case p.Contract(left, right):
                for labels, x in zip((left, right), node.inputs, strict=True):
                    if self.is_padded(x):
                        return self._product(node, {labels[a]: n for a, n in self.window.items()})
        return node

    def _product(self, node: Node, parts: Mapping[str, tuple[Size, Size]]) -> Node:
        """Over those parts of its labels, and zero elsewhere."""
        op = node.op
        assert isinstance(op, p.Contract)

        def along(labels: str) -> Window:
            return {axis: parts[label] for axis, label in enumerate(labels) if label in parts}

        operands = [
            self.sliced(x) if along(labels) == self.window else _slice(x, along(labels))
            for x, labels in zip(node.inputs, (op.left, op.right), strict=True)
        ]
        product = Node(op, *operands)
        if not (window := along(op.result)):
            return product
        starts = tuple(window[a][0] if a in window else 0 for a in range(len(op.result)))
        return Node(p.Pad(starts, (1,) * len(starts), node.shape), product)

    def _sliced(self, node: Node) -> Node:
        window = {axis: part for axis, part in self.window.items() if node.shape[axis] != 1}
        is_large = any(x.shape == self.shape for x in (node, *node.inputs))
        match node.op:
            case p.Pad() if node.op == self.adjoint and node.inputs[0].shape == self.cut.shape:
                return node.inputs[0]
            case p.Elementwise() | p.Cast() if is_large or node.shape[-1] == 1:
                return Node(node.op, *map(self.sliced, node.inputs))
            case p.Reduction(axes) if is_large and set(axes).isdisjoint(self.window):
                return Node(node.op, self.sliced(node.inputs[0]))
            case p.Broadcast(shape):
                lengths = (window[a][1] if a in window else n for a, n in enumerate(shape))
                return Node(p.Broadcast(tuple(lengths)), self.sliced(node.inputs[0]))
            case p.Contract(_, _, result) if node.shape == self.shape:
                padded = self._product(node, {result[a]: part for a, part in window.items()})
                return padded.inputs[0]
        return _slice(node, window)

    def _padded(self, node: Node) -> bool:
        """Whether it is zero outside the window."""
        if node.type.rank != len(self.shape):
            return False
        if any(node.shape[axis] != self.shape[axis] for axis in self.window):
            return False
        match node.op:
            case p.Pad():
                return node.op == self.adjoint and node.inputs[0].shape == self.cut.shape
            case p.Elementwise("multiply"):
                return any(map(self.is_padded, node.inputs))
            case p.Elementwise("add" | "subtract"):
                return all(map(self.is_padded, node.inputs))
            case p.Elementwise("negative" | "divide") | p.Cast() | p.Broadcast() | p.Sum():
                return self.is_padded(node.inputs[0])
        return False


def _slice(node: Node, window: Window) -> Node:
    if not window:
        return node
    starts, shape = zip(*(window.get(a, (0, n)) for a, n in enumerate(node.shape)), strict=True)
    return Node(p.Slice(starts, (1,) * len(shape), shape), node)
