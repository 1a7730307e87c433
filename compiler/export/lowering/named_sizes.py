"""Compute named sizes from the shapes of the inputs, so that they stay dynamic.

    [2*n, 3]   ->   Concat(Mul(2, Shape(x)[0:1]), 3)

Each size is a vector of one element.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import reduce
from itertools import groupby

from pullback.compiler.export.standard import SizeVector, standard, vector
from pullback.ir import Graph, Node, Size, Tensor, sizes
from pullback.ir.types import INT64


def compute_sizes(graph: Graph) -> Graph:
    return graph.rewrite(_Sizes(graph.inputs).rule)


def size_text(size: Size, axis_names: Mapping[str, str]) -> str:
    renamed = {sizes.Name(own): sizes.Name(text).size for own, text in axis_names.items()}
    return str(sizes.substitute(size, renamed))


def length_of(x: Node, axis: int) -> Tensor:
    """What the axis has in a run, whatever its type says."""
    return standard("Shape", Tensor(x), shape=[1], dtype=INT64, start=axis, end=axis + 1)


class _Sizes:
    def __init__(self, inputs: Iterable[Node]) -> None:
        self.known: dict[Size, Tensor] = {}
        for x in inputs:
            for axis, size in enumerate(x.shape):
                if isinstance(sizes.as_atom(size), sizes.Name) and size not in self.known:
                    self.known[size] = length_of(x, axis)

    def rule(self, node: Node) -> Node:
        if not isinstance(node.op, SizeVector):
            return node
        parts: list[Tensor] = []
        for is_constant, run in groupby(node.op.sizes, lambda size: isinstance(size, int)):
            listed = list(run)
            parts += [vector(listed)] if is_constant else map(self.value, listed)
        if len(parts) == 1:
            return parts[0].node
        return standard("Concat", *parts, shape=node.shape, axis=0).node

    def value(self, size: Size) -> Tensor:
        if isinstance(size, int):
            return vector([size])
        if size not in self.known:
            terms = []
            for monomial, coefficient in size.terms.items():
                scale = [] if monomial and coefficient == 1 else [vector([coefficient])]
                terms.append(_fold("Mul", [*scale, *map(self.atom, monomial)]))
            self.known[size] = _fold("Add", terms)
        return self.known[size]

    def atom(self, atom: sizes.Atom) -> Tensor:
        match atom:
            case sizes.Extremum(kind, left, right):
                return standard(kind.capitalize(), self.value(left), self.value(right))
            case sizes.Quotient(dividend, divisor):
                return self.quotient(dividend, divisor)
        return self.known[atom.size]

    def quotient(self, dividend: Size, divisor: Size) -> Tensor:
        a, b = self.value(dividend), self.value(sizes.maximum(divisor, 1))
        if not sizes.at_most(0, dividend):
            # Div cuts towards zero, but Mod takes the divisor's sign, as floor division needs.
            a = standard("Sub", a, standard("Mod", a, b))
        result = standard("Div", a, b)
        if sizes.at_most(1, divisor):
            return result
        # Dividing a size by zero gives zero.
        return standard("Mul", result, self.value(sizes.minimum(divisor, 1)))


def _fold(op_type: str, operands: Iterable[Tensor]) -> Tensor:
    return reduce(lambda a, b: standard(op_type, a, b), operands)
