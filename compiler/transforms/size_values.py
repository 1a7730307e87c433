"""A size as int64 arithmetic, for a transform that has tensors in place of some of its names."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from pullback.ir import Size, Tensor, as_tensor, sizes


def size_value(
    size: Size, of_atom: Callable[[sizes.Atom], Tensor | None], of_part: Callable[[Size], Tensor]
) -> Tensor:
    """An atom for which `of_atom` gives None stays a size, but for the parts that it has."""

    def value(atom: sizes.Atom) -> Tensor:
        match atom:
            case _ if (known := of_atom(atom)) is not None:
                return known
            case sizes.Quotient(dividend, divisor):
                return of_part(dividend) // of_part(divisor)
            case sizes.Extremum(kind, left, right):
                return of_part(left).map(f"{kind}imum", of_part(right))
        return as_tensor(atom.size)

    terms = [
        functools.reduce(operator.mul, map(value, atoms), as_tensor(factor))
        for atoms, factor in sizes.terms_of(size).items()
    ]
    return functools.reduce(operator.add, terms or [as_tensor(0)])
