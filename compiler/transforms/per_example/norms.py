"""The norm of one example's gradient, without that gradient where it would be large.

A weight's gradient is a sum of outer products over T positions, g = Σₜ lₜ rₜᵀ. Then

    ‖g‖² = Σₜₛ (lₜ·lₛ)(rₜ·rₛ)

takes two Gram matrices, at T²(M + N) multiplications where g takes TMN. The cheaper one is chosen.
A table's gradient has at most T rows that are not zero, and only those are formed.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import string
from collections.abc import Sequence
from dataclasses import dataclass

from pullback import ops
from pullback.compiler.passes.stacking import unused_labels
from pullback.compiler.transforms.per_example.examples import Examples
from pullback.compiler.transforms.per_example.linear import epsilon, rounding_of
from pullback.ir import Node, Operand, Tensor, iota, sizes
from pullback.ir import primitives as p

# A norm counts as at least this many times its own rounding error.
_MARGIN = 256
# How far two orders of adding up a gradient may differ, in epsilons of its terms' size.
_REORDERING = 4
# What adding one shifted element costs, in multiplications of a matrix product.
_SHIFT_COST = 16
_MOST_SHIFTS = 49
# Sums that share their addends could be spelled out into exponentially many terms.
_MOST_TERMS = 4096


@dataclass(frozen=True)
class Norm:
    gradient: Tensor
    """The one that was measured, in the form in which to add it up."""
    square: Tensor
    """With its rounding error added, which is large beside it where terms cancel."""
    floor: Operand = 0
    """Huge terms that cancel may leave a square this far below the truth, or spoil a later sum."""


def measure(examples: Examples, gradient: Tensor) -> Norm:
    node = gradient.node
    if isinstance(node.op, p.Reshape | p.Transpose | p.Flip):
        inner = measure(examples, Tensor(node.inputs[0]))
        return Norm(inner.gradient.apply(node.op), inner.square, inner.floor)
    terms = _terms(node)
    products = [x for x in terms if isinstance(x.op, p.Contract)]
    lookups = [x for x in terms if isinstance(x.op, p.ScatterAdd)]
    if any(examples.is_list(x) for term in terms for x in term.inputs):
        is_table = len(lookups) == len(terms) and len({x.op for x in lookups}) == 1
        is_wide = is_table and any(map(examples.is_wide, lookups))
        return _of_lists(examples, lookups) if is_wide else _formed(examples, node)
    product, lookup = _one_product(products), _one_lookup(lookups)
    if len(products) == len(terms) and product and examples.is_wide(product):
        return _of_product(examples, product)
    if len(lookups) == len(terms) and lookup and examples.is_wide(lookup):
        return _of_lookup(examples, lookup)
    if len(products) + len(lookups) == len(terms) and product and lookup:
        return _of_tied_table(examples, product, lookup) or _formed(examples, node)
    return _formed(examples, node)


def _formed(examples: Examples, node: Node) -> Norm:
    gradient, square = Tensor(node), _square(Tensor(node))
    if (unit := rounding_of(examples, node)) is None:
        return Norm(gradient, square)
    # (‖g‖ + e)² = ‖g‖² + e·(2‖g‖ + e). The roots have no derivative at zero.
    error = _REORDERING * unit
    error, floor = error * (2 * ops.sqrt(square) + error), _square(_MARGIN * unit)
    return Norm(gradient, square + ops.stop_gradient(error), ops.stop_gradient(floor))


def _of_product(examples: Examples, node: Node) -> Norm:
    op = node.op
    assert isinstance(op, p.Contract)
    sides = zip((op.left, op.right), node.inputs, strict=True)
    left, right = (_Gram(examples, op, *side) for side in sides)
    direct = examples.volume(op.extents(node.inputs).values())
    if left.cost + right.cost < direct:
        terms = left.matrix() * right.matrix()
        unit = epsilon(node) * abs(terms).sum()
        return Norm(Tensor(node), terms.sum() + (left.error + right.error) * unit, _MARGIN * unit)
    # The backend forms this gradient a few examples at a time, since only its norm is read.
    return _formed(examples, node)


class _Gram:
    """The products of one operand at each pair of positions: `[groups, positions, positions]`."""

    def __init__(self, examples: Examples, op: p.Contract, labels: str, operand: Node) -> None:
        self._volume = examples.volume
        self._operand, self._labels, self._positions = operand, labels, op.summed
        self._groups = "".join(a for a in op.result if a in op.left and a in op.right)
        self._twins = "".join(itertools.islice(unused_labels(op), len(op.summed)))
        self.cost = self._cost(labels, operand)
        own = (n for a, n in zip(labels, operand.shape, strict=True) if a not in op.summed)
        self.error = _error_of_sum(self._volume(own))
        """Of an entry."""
        self._slides: dict[str, p.Slide] = {}
        if isinstance(operand.op, p.Window) and operand.op.fill == 0:
            self._consider_shifts(operand.op.slides)

    def _cost(self, labels: str, x: Node) -> int:
        return self._volume([*x.shape, *(x.shape[labels.index(a)] for a in self._positions)])

    def _consider_shifts(self, slides: Sequence[p.Slide]) -> None:
        """Two windows' product is Σ over the taps of two pixels' product, which windows share."""
        (image,), count = self._operand.inputs, len(slides)
        labels, taps = self._labels[:-count], self._labels[-count:]
        shifts = math.prod(slide.size for slide in slides)
        summed = set(self._positions)
        if set(labels[-count:]) - summed or set(taps) & summed.union(self._groups):
            return
        extents = dict(zip(self._labels, self._operand.shape, strict=True))
        entries = self._volume(extents[a] for a in self._groups + 2 * self._positions)
        cost = self._cost(labels, image) + _SHIFT_COST * shifts * entries
        if cost < self.cost and shifts <= _MOST_SHIFTS:
            self.cost, self._slides = cost, dict(zip(labels[-count:], slides, strict=True))

    def matrix(self) -> Tensor:
        if not self._slides:
            return self._products(self._labels, Tensor(self._operand))
        pixels = self._products(self._labels[: -len(self._slides)], Tensor(self._operand.inputs[0]))
        axes = self._groups + 2 * self._positions
        shape = tuple(self._operand.shape[self._labels.index(a)] for a in axes)
        steps = tuple(self._slides[a].stride if a in self._slides else 1 for a in axes)
        offsets = [
            [slide.source(0, k) for k in range(slide.size)] for slide in self._slides.values()
        ]
        taps = (dict(zip(self._slides, tap, strict=True)) for tap in itertools.product(*offsets))
        shifts = (p.Slice(tuple(tap.get(a, 0) for a in axes), steps, shape) for tap in taps)
        return functools.reduce(operator.add, map(pixels.apply, shifts))

    def _products(self, labels: str, x: Tensor) -> Tensor:
        twinned = labels.translate(str.maketrans(self._positions, self._twins))
        return x.apply(p.Contract(labels, twinned, self._groups + self._positions + self._twins), x)


def _of_lookup(examples: Examples, node: Node) -> Norm:
    """The values that meet in a row are added up in the place of the last of them."""
    op = node.op
    assert isinstance(op, p.ScatterAdd)
    values, index = map(Tensor, node.inputs)
    count = index.shape[-1]
    if examples.volume([count, count]) < examples.volume(node.shape[op.batch :]):
        last = ops.where(index[..., None] == index[..., None, :], iota(count), -1).max(-1)
    else:
        last = ops.gather(
            ops.scatter_max(iota(count).broadcast_to(index.shape), index, op.rows, op.batch),
            index,
            op.batch,
        )
    is_inside = (index >= 0) & (index < op.rows)
    rows = ops.scatter_add(values, ops.where(is_inside, last, -1), count, op.batch)
    return Norm(rows.apply(op, index), _square(rows))


def _of_lists(examples: Examples, terms: Sequence[Node]) -> Norm:
    """The same for lists of look-ups. Sorting them all finds those of one example that meet."""
    op = terms[0].op
    assert isinstance(op, p.ScatterAdd)
    # In a fixed order, since lists of one length must have the same owners.
    lists = sorted((x for x in terms if examples.is_list(x.inputs[1])), key=_count_of_picks)
    parts = [_one_lookup([x]) for x in lists] + [_one_lookup([x for x in terms if x not in lists])]
    found = [[*map(examples.rows, part.inputs)] for part in parts if part]
    columns = zip(*((values, index, owner) for (values, owner), (index, _) in found), strict=True)
    values, index, owner = (ops.concat(x) if len(x) > 1 else x[0] for x in columns)
    key = ops.where((index >= 0) & (index < op.rows), owner * op.rows + index, -1)
    order, count = ops.argsort(key), key.shape[0]
    in_order = ops.gather(key, order)
    run = ops.cumsum((in_order != ops.pad(in_order, [(1, -1)])) & (iota(count) > 0))
    last = ops.scatter_add(ops.gather(ops.scatter_max(order, run, count), run), order, count)
    merged = ops.scatter_add(values, ops.where(key >= 0, last, -1), count)
    rows, index = (examples.as_list(x, owner) for x in (merged, index))
    return Norm(rows.apply(op, index), _square(rows))


def _count_of_picks(scatter: Node) -> str:
    return str(scatter.inputs[1].type.count)


def _of_tied_table(examples: Examples, product: Node, lookup: Node) -> Norm | None:
    """An embedding that is also the output layer. ‖a + b‖² = ‖a‖² + ‖b‖² + 2⟨a, b⟩."""
    op = product.op
    assert isinstance(op, p.Contract)
    row = op.result[0]
    is_lookup = isinstance(lookup.op, p.ScatterAdd) and lookup.op.batch == 0
    if not is_lookup or (row in op.left) == (row in op.right):
        return None
    a, b = measure(examples, Tensor(product)), _of_lookup(examples, lookup)
    rows, index = map(Tensor, b.gradient.node.inputs)
    # The rows of a product are the product of one operand's rows.
    left, right = (
        ops.moveaxis(ops.gather(ops.moveaxis(x, at, 0), index), 0, at)
        if (at := labels.find(row)) >= 0
        else x
        for labels, x in zip((op.left, op.right), map(Tensor, product.inputs), strict=True)
    )
    parts = a.square + b.square
    square = parts + 2 * (left.apply(op, right) * rows).sum()
    unit = epsilon(product) * parts
    error = 2 * _error_of_sum(examples.volume(lookup.shape[1:])) * unit
    return Norm(a.gradient + b.gradient, square + error, a.floor + _MARGIN * unit)


def _error_of_sum(count: int) -> float:
    """In epsilons. The roundings of so many additions add up like a random walk."""
    return 1 + math.sqrt(count)


def _terms(node: Node) -> list[Node]:
    """What a parameter's uses add to its gradient, with views and sums folded into contractions."""
    terms: list[Node] = []
    # Each stands for its node with those axes in that order, and summed over the others.
    pending = [(node, list(range(node.type.rank)))]
    while pending:
        node, order = pending.pop()
        others = [axis for axis in range(node.type.rank) if axis not in order]
        match node.op:
            case p.Elementwise("add") if len(terms) + len(pending) < _MOST_TERMS:
                pending += [(x, order) for x in node.inputs]
            case p.Transpose(inner):
                pending.append((node.inputs[0], [inner[axis] for axis in order]))
            case p.Sum(axes) if set(axes) <= set(others):
                pending.append((node.inputs[0], order))
            case p.Reshape() if order and set(order) <= (sources := _same_axes(node)).keys():
                pending.append((node.inputs[0], [sources[axis] for axis in order]))
            case p.Contract(left, right, result) if all(
                result[axis] in left and result[axis] in right for axis in others
            ):
                permuted = "".join(result[axis] for axis in order)
                terms.append(Node(p.Contract(left, right, permuted), *node.inputs))
            case _:
                moved = Tensor(node).transpose([*others, *order])
                terms.append((moved.sum(range(len(others))) if others else moved).node)
    return terms


def _same_axes(reshape: Node) -> dict[int, int]:
    """The source of each longer axis, if only axes of length 1 come and go."""
    new, old = (
        {axis: n for axis, n in enumerate(x.shape) if n != 1} for x in (reshape, *reshape.inputs)
    )
    return dict(zip(new, old, strict=True)) if [*new.values()] == [*old.values()] else {}


def _one_product(terms: Sequence[Node]) -> Node | None:
    """Their sum as one contraction, over all their positions, if they split the axes alike."""
    if len(terms) < 2:
        return next(iter(terms), None)
    sides: dict[tuple[int, ...], list[Tensor]] = {}
    for term in terms:
        op = term.op
        assert isinstance(op, p.Contract)
        for labels, x in zip((op.left, op.right), map(Tensor, term.inputs), strict=True):
            axes = tuple(axis for axis, label in enumerate(op.result) if label in labels)
            order = op.summed + "".join(op.result[axis] for axis in axes)
            x = x.transpose([labels.index(label) for label in order])
            sides.setdefault(axes, []).append(_merged(x, 0, len(op.summed)))
    if [len(pieces) for pieces in sides.values()] != [len(terms)] * 2:
        return None
    result = string.ascii_uppercase[: terms[0].type.rank]
    left, right = ("t" + "".join(result[axis] for axis in axes) for axes in sides)
    return Node(p.Contract(left, right, result), *(ops.concat(x).node for x in sides.values()))


def _one_lookup(terms: Sequence[Node]) -> Node | None:
    """Their sum as one scatter, with a single axis of picks."""
    if len({term.op for term in terms}) != 1:
        return None
    op = terms[0].op
    assert isinstance(op, p.ScatterAdd)
    values, indices = [], []
    for x, index in (map(Tensor, term.inputs) for term in terms):
        values.append(_merged(x, op.batch, index.ndim))
        indices.append(_merged(index, op.batch, index.ndim).astype("int64"))
    return ops.concat(values, op.batch).apply(op, ops.concat(indices, op.batch)).node


def _merged(x: Tensor, start: int, stop: int) -> Tensor:
    return x.reshape(x.shape[:start], sizes.product(x.shape[start:stop]), x.shape[stop:])


def _square(x: Tensor) -> Tensor:
    return (x * x).sum()
