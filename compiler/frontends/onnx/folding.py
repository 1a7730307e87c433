"""Work out at import what ONNX computes at run time and the IR must know: shapes, axes, bounds.

    Concat(Gather(Shape(x), [0]), [-1])   ->   [batch, -1]

Rules build such a chain like any other, and it is evaluated afterwards. What depends on constants
alone runs on the reference backend. What depends on named sizes is followed element by element.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback import ops
from pullback.compiler.driver import compile_graph
from pullback.ir import Array, Graph, Node, Size, Tensor, as_tensor, limits, sizes
from pullback.ir import primitives as p
from pullback.ir.graph import ancestry, fold, replace

SMALL = 64
"""The most elements that shape arithmetic is expected to have."""


class _Facts(NamedTuple):
    """Of a node and all that it is computed from."""

    has_input: bool
    has_named_size: bool
    most_elements: int


class Folder:
    def __init__(self, given: Mapping[Node, Array]) -> None:
        """`given` has the values of some inputs, which are read only if a shape depends on them."""
        self._given = {x: value for x, value in given.items() if value.size <= SMALL}
        self.consulted: dict[Node, Array] = {}
        """The inputs that were read. The graph is right for these values of them alone."""
        self._facts: dict[Node, _Facts] = {}

    def fold(self, x: Tensor) -> Tensor:
        """x, without the computation behind it if it is small and depends on no input."""
        if not x.node.inputs or not _is_small(x.node) or (value := self.value(x)) is None:
            return x
        if value.dtype != object:
            return as_tensor(value)
        return ops.stack([as_tensor(size, x.dtype) for size in value.flat]).reshape(x.shape)

    def tabulate(self, x: Tensor) -> Tensor:
        """x as a constant, however large, if it depends on neither inputs nor named sizes."""
        value = self.value(x)
        return x if value is None or value.dtype == object else as_tensor(value)

    def value(self, x: Tensor) -> Array | None:
        """x's value, or None if it is left to a run. With named sizes, its dtype is `object`."""
        if isinstance(x.node.op, p.Const):
            return x.node.op.value
        facts = self._facts_of(x.node)
        if facts.has_input or facts.most_elements > limits.FOLDED_ELEMENTS.most:
            return None
        if not facts.has_named_size:
            return compile_graph(Graph((), (x.node,)), "reference")()[0]
        found = self._elements(x.node)
        if found is None or any(element is None for element in found.flat):
            return None
        is_named = any(isinstance(element, sizes.Symbolic) for element in found.flat)
        return found if is_named else found.astype(x.dtype)

    def consult(self, x: Tensor) -> Array | None:
        """As `value`, but from the given inputs if need be."""
        if (value := self.value(x)) is not None:
            return value
        read = {node: self._given[node] for node in ancestry([x.node]) if node in self._given}
        (fixed,) = replace([x.node], {node: as_tensor(v).node for node, v in read.items()})
        self.consulted |= read
        if not (facts := self._facts_of(fixed)).has_input:
            limits.FOLDED_ELEMENTS.require(facts.most_elements, "the model")
        return self.value(Tensor(fixed))

    def _facts_of(self, root: Node) -> _Facts:
        def facts(node: Node) -> _Facts:
            count = _work(node)
            is_named = any(isinstance(size, sizes.Symbolic) for size in _sizes_in(node))
            own = isinstance(node.op, p.Input), is_named, count if isinstance(count, int) else 0
            return _Facts._make(
                map(max, zip(own, *(self._facts[x] for x in node.inputs), strict=True))
            )

        return fold(root, self._facts, facts)

    def _elements(self, root: Node) -> Array | None:
        """An array of sizes and bools, with None for each that cannot be told."""
        done: dict[Node, Array] = {}
        for node in ancestry([root]):
            if not _is_small(node):
                return None
            if self._facts[node].has_named_size:
                result = _follow(node, [done[source] for source in node.inputs])
            else:
                result = np.vectorize(_as_size, [object])(self.value(Tensor(node)))
            done[node] = np.broadcast_to(np.asarray(result, object), list(map(int, node.shape)))
        return done[root]


def _is_small(node: Node) -> bool:
    return all(isinstance(size, int) for size in node.shape) and int(node.type.count) <= SMALL


def _work(node: Node) -> Size:
    """How many elements it computes. A step of a loop costs as much as a thousand."""
    if isinstance(node.op, p.Scan):
        return node.op.loop.length * sizes.total([1000, *map(_work, node.op.loop.body.nodes)])
    return 0 if isinstance(node.op, p.Const) else node.type.count


def _sizes_in(node: Node) -> Sequence[Size]:
    match node.op:
        case p.SizeValue(size):
            return [size]
        case p.Slice(starts) | p.Pad(starts):
            return [*starts, *node.shape]
        case p.Scan(loop):
            return [loop.length, *node.shape, *(n for x in loop.body.nodes for n in _sizes_in(x))]
    return node.shape


def _as_size(number: float) -> int | None:
    return int(number) if float(number).is_integer() else None


def _follow(node: Node, inputs: Sequence[Array]) -> Any:
    shape = list(map(int, node.shape))
    match node.op, inputs:
        case p.SizeValue(size), _:
            return size
        case p.Reshape(), [x]:
            return x.reshape(shape)
        case p.Transpose(order), [x]:
            return x.transpose(order)
        case p.Flip(axes), [x]:
            return np.flip(x, axes)
        case p.Broadcast(), [x]:
            return x
        case p.Concat(axis), _:
            return np.concatenate(inputs, axis)
        case p.Sum(axes), [x] if None not in x.flat:
            return x.sum(axes, keepdims=True)
        case p.Slice(starts, steps), [x] if all(isinstance(n, int) and n >= 0 for n in starts):
            picked = x[tuple(map(slice, starts, [None] * x.ndim, steps))][tuple(map(slice, shape))]
            return picked if list(picked.shape) == shape else None
        case p.Gather(0), [table, index] if all(i in range(len(table)) for i in index.flat):
            return table[index.astype(int)]
        case p.Cast(dtype), [x] if dtype.itemsize >= 4 or node.inputs[0].dtype == bool:
            return x
        case p.Check(), [x, ok] if all(ok.flat):
            return x
        case p.Elementwise(function), _ if function in _PARTIAL:
            return np.frompyfunc(_PARTIAL[function], len(inputs), 1)(*inputs)
    return None


def _strict(function: Callable[..., Size | None]) -> Callable[..., Size | None]:
    return lambda *operands: None if None in operands else function(*operands)


def _at_most(a: Size, b: Size) -> bool | None:
    return True if sizes.at_most(a, b) else False if sizes.at_most(b + 1, a) else None


def _both(a: int | None, b: int | None) -> bool | None:
    return False if 0 in (a, b) else None if None in (a, b) else True


def _opposite(a: int | None) -> bool | None:
    return None if a is None else not a


def _equal(a: Size, b: Size) -> bool | None:
    return _both(_at_most(a, b), _at_most(b, a))


def _floor_divide(a: Size, b: Size) -> Size | None:
    return sizes.floor_divide(a, b) if isinstance(b, int) or sizes.at_most(0, b) else None


# Scalar functions of sizes. Logic is three-valued: false and unknown is false.
_PARTIAL: dict[str, Callable[..., Size | None]] = {
    "add": _strict(operator.add),
    "subtract": _strict(operator.sub),
    "multiply": _strict(operator.mul),
    "negative": _strict(operator.neg),
    "floor_divide": _strict(_floor_divide),
    "maximum": _strict(sizes.maximum),
    "minimum": _strict(sizes.minimum),
    "abs": _strict(lambda a: sizes.maximum(a, -a)),
    "floor": lambda a: a,
    "ceil": lambda a: a,
    "less_equal": _strict(_at_most),
    "less": _strict(lambda a, b: _at_most(a + 1, b)),
    "equal": _strict(_equal),
    "not_equal": _strict(lambda a, b: _opposite(_equal(a, b))),
    "logical_not": _opposite,
    "logical_and": _both,
    "logical_or": lambda a, b: _opposite(_both(_opposite(a), _opposite(b))),
    "select": lambda condition, a, b: None if condition is None else a if condition else b,
}
