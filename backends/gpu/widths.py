"""Which indices can be computed in 32 bits, where a GPU is twice as fast or more.

Nothing bounds a named size, so a kernel is built for sizes up to some ceilings. Those are so high
that only tensors of a gigabyte or so pass them. Such a call gets code that assumes none.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

from pullback.ir import DType, Size, sizes
from pullback.ir.types import INT32, INT64

# An index is a sum of a few terms, each about as large as its buffer.
_MOST_ELEMENTS = 1 << 29


class Widths:
    def __init__(self, ceilings: Mapping[str, int]) -> None:
        self.ceilings = ceilings
        self._reach = functools.cache(self._atom_reach)

    @classmethod
    def fitting(cls, counts: Sequence[Size], typical_sizes: Mapping[str, int]) -> Widths:
        """The typical sizes, doubled together for as long as all `counts` stay small."""
        used = {name.text for count in counts for name in sizes.names_in(count)}
        ceilings: dict[str, int] = {}
        trial = {name: n for name, n in typical_sizes.items() if name in used}
        while trial and max([*trial.values(), *map(cls(trial).reach, counts)]) <= _MOST_ELEMENTS:
            ceilings, trial = trial, {name: 2 * n for name, n in trial.items()}
        return cls(ceilings)

    def dtype(self, *indices: Size) -> DType:
        return INT32 if max(map(self.reach, indices)) < 1 << 31 else INT64

    def reach(self, size: Size) -> float:
        """A bound on the magnitude of `size`, and of every partial sum and product within it."""
        return sum(
            abs(coefficient) * math.prod(max(self._reach(atom), 1) for atom in monomial)
            for monomial, coefficient in sizes.terms_of(size).items()
        )

    def _atom_reach(self, atom: sizes.Atom) -> float:
        match atom:
            case sizes.Name(text, None):
                return self.ceilings.get(text, math.inf)
            case sizes.Name(_, extent) if extent is not None:
                return self.reach(extent)
            case sizes.Quotient(dividend, divisor):
                return self.reach(dividend) / (divisor if isinstance(divisor, int) else 1) + 1
            case sizes.Extremum(_, left, right):
                return max(self.reach(left), self.reach(right))
        return math.inf
