"""Sizes that come from data: how many cells a mask marks, or the value of an integer scalar.

A frontend computes with them as with any named size. No backend knows them, so `padding` then
removes them from the graph.
"""

from __future__ import annotations

import itertools
import math
import re
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pullback import ops
from pullback.ir import Node, Primitive, Size, Tensor, TensorType, as_tensor, sizes
from pullback.ir import primitives as p
from pullback.ir.errors import ShapeError
from pullback.ir.graph import beneath
from pullback.ir.types import BOOL, INT64

_serials = itertools.count()
_texts: weakref.WeakKeyDictionary[Node, str] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Datum(sizes.Name):
    """Equal computations give one size, so two uses of a mask need no check that they agree."""

    source: Node = None  # type: ignore[assignment]
    """A bool vector, or an int64 scalar."""
    is_from_data = True

    @property
    def is_count(self) -> bool:
        return self.source.dtype == BOOL

    @property
    def bounds(self) -> sizes.Interval:
        return (
            (0, sizes.bounds(self.source.shape[0])[1]) if self.is_count else (-math.inf, math.inf)
        )


@dataclass(frozen=True)
class Marked(Primitive):
    """From a bool vector to the positions at which it is true."""

    count: Size

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType((self.count,), INT64)


def count_of(mask: Tensor) -> Size:
    return _datum(flattened(mask).node, mask.size + 1)


def as_number(scalar: Tensor) -> Size:
    """Unlike other sizes, it may be negative, unless it is the sum of a mask."""
    source = scalar.node
    while isinstance(source.op, p.Reshape | p.Sum) and source.dtype == INT64:
        (source,) = source.inputs
    if source.op == p.Cast(INT64) and source.inputs[0].dtype == BOOL and source.type.rank:
        return count_of(Tensor(source.inputs[0]))
    if isinstance(source.op, p.SizeValue):
        return source.op.size
    return _datum(scalar.reshape().astype(INT64).node, None)


def positions(mask: Tensor) -> Tensor:
    """Where it is true, in row-major order."""
    return flattened(mask).apply(Marked(count_of(mask)))


def flattened(mask: Tensor) -> Tensor:
    """As a bool vector. A mask and its views give the same node."""
    return Tensor(beneath(mask.node, p.Reshape)).reshape(mask.size).astype(BOOL)


def resized(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """With other sizes, which the caller checks to have the same values."""
    if x.shape == tuple(shape):
        return x
    return x.apply(p.Slice((0,) * x.ndim, (1,) * x.ndim, tuple(shape)))


def after(x: Tensor, checked: Iterable[Tensor]) -> Tensor:
    """x, which a run cannot have without making the checks within those integer scalars."""
    for number in checked:
        x = ops.check(x, number == number, "")
    return x


def expecting(got: Size, expected: Size, message: str) -> list[Tensor]:
    """A check for `after`, unless the two are the same."""
    return (
        [] if got == expected else [ops.check(got, as_tensor(got) == expected, message, ShapeError)]
    )


def data_in(*some: Size) -> set[Datum]:
    return {name for size in some for name in sizes.names_in(size) if isinstance(name, Datum)}


def without_serials(message: str) -> str:
    """They differ between two traces of one program, whose checks must yet be equal."""
    return re.sub(r"\b(count|item)_\d{9}\b", r"\1", message)


def upper_bound(size: Size) -> Size | None:
    """One that does not depend on data, if there is any."""
    terms = []
    for atoms, factor in sizes.terms_of(size).items():
        term = factor * sizes.product(atom.size for atom in atoms)
        if not data_in(term):
            terms.append(term)
        elif sizes.bounds(term)[1] > 0:
            bounds = [bound for bound in map(_upper_bound, atoms) if bound is not None]
            is_signed = len(atoms) > 1 and any(atom.bounds[0] < 0 for atom in atoms)
            if factor < 0 or is_signed or len(bounds) < len(atoms):
                return None
            terms.append(factor * sizes.product(bounds))
    return sizes.maximum(sizes.total(terms), 0)


def _upper_bound(atom: sizes.Atom) -> Size | None:
    match atom:
        case _ if not data_in(atom.size):
            return atom.size
        case Datum(source=source) if atom.is_count:
            return upper_bound(source.shape[0])
        case sizes.Quotient(dividend, divisor) if (most := upper_bound(dividend)) is not None:
            return most if data_in(divisor) else most // divisor
        case sizes.Extremum(kind, left, right):
            a, b = upper_bound(left), upper_bound(right)
            if a is not None and b is not None:
                return (sizes.minimum if kind == "min" else sizes.maximum)(a, b)
            return None if kind == "max" else b if a is None else a
    return None


def _datum(source: Node, extent: Size | None) -> Size:
    kind = "item" if extent is None else "count"
    return Datum(_texts.setdefault(source, f"{kind}_{next(_serials):09}"), extent, source).size
