"""Padded tensors, and moving their cells from one pattern to another."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from pullback import ops
from pullback.compiler.passes.simplify import splat_value
from pullback.compiler.transforms.data_sizes import Datum, data_in, upper_bound
from pullback.compiler.transforms.size_values import size_value
from pullback.ir import Node, Size, Tensor, as_tensor, full, iota, sizes
from pullback.ir import primitives as p
from pullback.ir.graph import attributed_to, fold
from pullback.ir.primitives.movement import put
from pullback.ir.types import Shape
from pullback.ops.indexing import gather_across

Patterns: TypeAlias = "Sequence[Node | None]"
"""For each axis. One from data that has none is the same all along, and is stored as one cell."""


class Refusal(Exception):
    """What was expected of a size."""


class Padded(NamedTuple):
    cells: Tensor
    shape: Shape
    """With the sizes from data."""
    patterns: Patterns
    is_clear: bool = False
    """Whether the holes are zero, and stop their cotangents."""

    @property
    def is_real(self) -> Tensor:
        rank, pairs = len(self.shape), enumerate(self.patterns)
        marks = [Tensor(x).reshape(put((1,) * rank, a, x.shape[0])) for a, x in pairs if x]
        return functools.reduce(operator.and_, marks or [as_tensor(True)])

    def cleared(self, fill: float = 0) -> Padded:
        if not any(self.patterns) or (self.is_clear and not fill):
            return self
        cells = self.is_real.select(self.cells, as_tensor(fill, self.cells.dtype))
        return self._replace(cells=cells, is_clear=not fill)

    def entered(self) -> Padded:
        """Once its holes have been given real values, to which they must pass no gradient."""
        x = self._replace(is_clear=False)
        return x.cleared() if x.cells.type.is_float and splat_value(x.cells.node) is None else x


class Scope:
    """What is known within one graph. `rule` pads a node whose inputs are done."""

    def __init__(
        self,
        rule: Callable[[Scope, Node], Padded],
        bounds: Mapping[Size, Size],
        masks: Mapping[Size, Node],
    ) -> None:
        self._rule, self._bounds, self._masks = rule, bounds, masks
        self._done: dict[Node, Padded] = {}
        self._patterns: dict[Size, Node] = {}
        """The usual one of each size."""
        self._items: dict[Datum, Tensor] = {}
        self._ranks: dict[Node, Tensor] = {}
        self.calls: dict[tuple[p.Function | p.Loop, tuple[Node, ...]], list[Padded]] = {}

    def visit(self, root: Node) -> Padded:
        def padded(node: Node) -> Padded:
            with attributed_to(node.origin):
                return self._settled(self._rule(self, node))

        return fold(root, self._done, padded)

    def _settled(self, y: Padded) -> Padded:
        """Sizes from data may add up to a fixed one, whose axis has no holes."""
        patterns = [x if data_in(n) else None for n, x in zip(y.shape, y.patterns, strict=True)]
        for size, pattern in zip(y.shape, patterns, strict=True):
            if pattern and not sizes.as_atom(size):
                self._patterns.setdefault(size, pattern)
        return self.laid(y, patterns)

    def inner(
        self,
        given: Mapping[Node, Tensor],
        patterns: Mapping[Size, Node],
        items: Mapping[Datum, Tensor],
    ) -> Scope:
        """That of a function's body. `given` has the cells of its inputs."""
        inner = Scope(self._rule, self._bounds, {})
        inner._patterns, inner._items = dict(patterns), dict(items)
        inner.assume(given)
        return inner

    def assume(self, cells: Mapping[Node, Tensor]) -> None:
        self._done |= {x: Padded(y, x.shape, self.usual(x.shape)) for x, y in cells.items()}

    def usual(self, shape: Shape) -> Patterns:
        return list(map(self.pattern, shape))

    def value(self, size: Size) -> Tensor:
        return size_value(size, self._datum, self.value) if data_in(size) else as_tensor(size)

    def _datum(self, atom: sizes.Atom) -> Tensor | None:
        if not isinstance(atom, Datum):
            return None
        if atom.is_count:
            return marks(self.pattern(atom.size), atom.size).sum()
        return self._items[atom] if atom in self._items else self.visit(atom.source).cells

    def bound(self, size: Size) -> Size:
        bound = upper_bound(size)
        bound = upper_bound(self._bounds.get(size, size)) if bound is None else bound
        if bound is None:
            raise Refusal("expected an upper bound, such as torch._check(n <= 100) states")
        return bound

    def pattern(self, size: Size) -> Node | None:
        if data_in(size) and size not in self._patterns:
            atom = sizes.as_atom(size)
            if isinstance(atom, Datum) and atom.is_count:
                self._patterns[size] = self.marked(size)[1]
            else:
                self._patterns[size] = self.packed(size, self.bound(size))
        return self._patterns.get(size)

    def packed(self, size: Size, bound: Size) -> Node:
        return (iota(bound) < self.value(size)).node

    def marked(self, count: Size) -> tuple[Padded, Node]:
        """The mask of that count, and the pattern of what it picks."""
        datum = sizes.as_atom(count)
        assert isinstance(datum, Datum)
        mask = self.spread(self.visit(self._masks.get(count, datum.source)))
        return mask, (mask.cells & mask.is_real if mask.patterns[0] else mask.cells).node

    def ranks_in(self, pattern: Node | None, size: Size) -> Tensor:
        """For each cell, its position without the holes."""
        if pattern is None:
            return iota(size)
        if pattern not in self._ranks:
            self._ranks[pattern] = ops.cumsum(Tensor(pattern)) - 1
        return self._ranks[pattern]

    def cells_at(self, pattern: Node | None, index: Tensor) -> Tensor:
        """The inverse of `_ranks_in`. An index out of range gives −1."""
        if pattern is None:
            return index
        (bound,) = pattern.shape
        ranks = Tensor(pattern).select(self.ranks_in(pattern, bound), -1)
        return ops.gather(ops.scatter_add(iota(bound) + 1, ranks, bound), index) - 1

    def laid(self, x: Padded, patterns: Patterns) -> Padded:
        cells = x.cells
        for axis, (size, old, new) in enumerate(zip(x.shape, x.patterns, patterns, strict=True)):
            if new and not old and data_in(size):
                cells = cells.broadcast_to(put(cells.shape, axis, new.shape[0]))
            elif new is not old:
                cells = gather_across(cells, self.cells_at(old, self.ranks_in(new, size)), axis)
        moved = x._replace(cells=cells, patterns=patterns)
        return moved if cells is x.cells else moved.entered()

    def spread(self, x: Padded, axes: Sequence[int] | None = None) -> Padded:
        """With a pattern on each of those axes that comes from data."""
        patterns = list(x.patterns)
        for axis in range(len(patterns)) if axes is None else axes:
            patterns[axis] = patterns[axis] or self.pattern(x.shape[axis])
        return self.laid(x, patterns)

    def aligned(self, inputs: Sequence[Padded], count: int) -> list[Padded]:
        """With the same patterns on their first `count` axes."""
        shared = [first_of([x.patterns[axis] for x in inputs]) for axis in range(count)]
        return [self.laid(x, [*shared, *x.patterns[count:]]) for x in inputs]


def data_of(node: Node) -> set[Datum]:
    found = data_in(*node.shape, *(n for x in node.inputs for n in x.shape))
    match node.op:
        case p.SizeValue(size):
            return data_in(size)
        case p.Slice(starts) | p.Pad(starts):
            return found | data_in(*starts)
        case p.Call(function):
            return found | data_within(function)
        case p.Scan(loop):
            return found | data_in(loop.length) | data_within(loop)
    return found


@functools.lru_cache(64)
def data_within(function: p.Function | p.Loop) -> set[Datum]:
    return set().union(*map(data_of, (*function.body.inputs, *function.body.nodes)))


def extents(shape: Shape, patterns: Patterns) -> Shape:
    pairs = zip(shape, patterns, strict=True)
    return tuple(pattern.shape[0] if pattern else 1 if data_in(n) else n for n, pattern in pairs)


def first_of(patterns: Patterns) -> Node | None:
    return next(filter(None, patterns), None)


def marks(pattern: Node | None, size: Size) -> Tensor:
    return Tensor(pattern) if pattern else full(size, True)
