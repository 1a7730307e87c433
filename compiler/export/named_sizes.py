"""Compute named sizes from the shapes of the inputs, so that they stay dynamic.

    [2*n, 3]   ->   Concat(Mul(2, Shape(x)[0:1]), 3)

Each size is a vector of one element.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from itertools import groupby

import numpy as np

from pullback.compiler.export.standard import standard
from pullback.ir import Graph, Node, Size, Tensor, TensorType, as_tensor, sizes
from pullback.ir import primitives as p
from pullback.ir.graph import replace
from pullback.ir.types import INT64


@dataclass(frozen=True)
class _Named(p.Leaf):
    """A named size, until `measure_inputs` says where it is found."""

    size: Size

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType((1,), INT64)


def measure_inputs(graph: Graph) -> Graph:
    """Read each named size from the first axis that has it."""
    lengths: dict[Node, Node] = {}
    for x in graph.inputs:
        for axis, size in enumerate(x.shape):
            if isinstance(sizes.as_atom(size), sizes.Name):
                lengths.setdefault(Node(_Named(size)), length_of(x, axis).node)
    return Graph(graph.inputs, replace(graph.outputs, lengths))


def named_sizes_in(graph: Graph) -> list[Node]:
    """Those that a loop's body must get from outside."""
    return [node for node in graph.nodes if isinstance(node.op, _Named)]


def length_of(x: Node, axis: int) -> Tensor:
    """What the axis has in a run, whatever its type says."""
    shape = standard("Shape", Tensor(x), shape=[x.type.rank], dtype=INT64)
    return standard("Slice", shape, vector([axis]), vector([axis + 1]), shape=[1])


def size_text(size: Size, axis_names: Mapping[str, str]) -> str:
    renamed = {sizes.Name(own): sizes.Name(text).size for own, text in axis_names.items()}
    return str(sizes.substitute(size, renamed))


def vector(listed: Iterable[Size]) -> Tensor:
    """Sizes as an int64 vector, which is how ONNX takes shapes, bounds and padding."""
    parts: list[Tensor] = []
    for is_constant, run in groupby(listed, lambda size: isinstance(size, int)):
        alike = list(run)
        parts += [as_tensor(np.array(alike, INT64))] if is_constant else map(_value, alike)
    if len(parts) <= 1:
        return parts[0] if parts else as_tensor(np.empty(0, INT64))
    return standard("Concat", *parts, shape=[sum(map(len, parts))], axis=0)


@lru_cache(1024)  # A deep network's sizes repeat their parts many times over.
def _value(size: Size) -> Tensor:
    if isinstance(size, int):
        return vector([size])
    terms = []
    for monomial, coefficient in size.terms.items():
        scale = [] if monomial and coefficient == 1 else [vector([coefficient])]
        terms.append(reduce(partial(standard, "Mul"), [*scale, *map(_atom, monomial)]))
    return reduce(partial(standard, "Add"), terms)


def _atom(atom: sizes.Atom) -> Tensor:
    match atom:
        case sizes.Extremum(kind, left, right):
            return standard(kind.capitalize(), _value(left), _value(right))
        case sizes.Quotient(dividend, divisor):
            a, b = _value(dividend), _value(sizes.maximum(divisor, 1))
            if not sizes.at_most(0, dividend):
                # Div cuts towards zero, but Mod takes the divisor's sign, as floor division needs.
                a = standard("Sub", a, standard("Mod", a, b))
            if sizes.at_most(1, divisor):
                return standard("Div", a, b)
            # Dividing a size by zero gives zero.
            return standard("Mul", standard("Div", a, b), _value(sizes.minimum(divisor, 1)))
    return Tensor(Node(_Named(atom.size)))
