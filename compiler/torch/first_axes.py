"""The first axes of a batch's tensors as named sizes, and the lengths at which a trace holds.

torch gives each axis a symbol, and notes the equations between them that the model relies on.
Solving those leaves the fewest names, each of them a whole axis:

    indices[s₀], offsets[s₁], target[s₂], (s₁ − 1) // 4 = s₂
        ->   indices[length_0], offsets[4·batch + 1], target[batch]
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv

from pullback.compiler.torch.symbols import Symbols, size_of
from pullback.ir import Size, named, sizes
from pullback.ir.errors import ShapeError

BATCH = "batch"
MOST_VERDICTS = 4096

Lengths = tuple[int, ...]
"""One for each tensor. A scalar has length 1."""


def lengths_of(batch: Sequence[torch.Tensor]) -> Lengths:
    return tuple([x.shape[0] if x.ndim else 1 for x in batch])


class Assumptions:
    """What torch took for granted about the symbolic lengths while it traced."""

    def __init__(self, fakes: Sequence[torch.Tensor]) -> None:
        traced: Sequence[Any] = lengths_of(fakes)
        self.lengths = [sympy.Integer(n) if isinstance(n, int) else n.node.expr for n in traced]
        self.symbols = set().union(*(n.free_symbols for n in self.lengths))
        self._conditions: list[Any] = []
        self._ranges: dict[Any, Any] = {}
        if self.symbols:
            known = next(n for n in traced if not isinstance(n, int)).node.shape_env
            asserted = (a for group in known.deferred_runtime_asserts.values() for a in group)
            stated = {known.replace(condition.expr) for condition in (*known.guards, *asserted)}
            self._conditions = sorted(stated - {sympy.true}, key=str)
            self._ranges = {known.replace(s): valid for s, valid in known.var_to_range.items()}

    @property
    def landmarks(self) -> set[int]:
        """The numbers that a length is compared with."""
        bounds = [n for valid in self._ranges.values() for n in (valid.lower, valid.upper)]
        return {abs(int(n)) for x in (*self._conditions, *bounds) for n in x.atoms(sympy.Integer)}

    def hold(self, values: Mapping[Any, int]) -> bool:
        """The ranges say that a size is at least 2, which torch assumes without a guard."""
        given = {symbol: sympy.Integer(value) for symbol, value in values.items()}
        return all(
            n.free_symbols - given.keys() or n.xreplace(given) in valid
            for n, valid in self._ranges.items()
        ) and all(condition.xreplace(given) is sympy.true for condition in self._conditions)

    def solved(self, anchor: int) -> Symbols:
        """Each symbol in terms of names, where `batch` is the length of the tensor `anchor`."""
        equations = [c.lhs - c.rhs for c in self._conditions if isinstance(c, sympy.Eq)]
        equations = [e.replace(FloorDiv, lambda a, b: a / b) for e in equations]
        found: dict[Any, Any] = {}
        names: dict[Any, Size] = {}
        for position in (anchor, *range(len(self.lengths))):
            name = sympy.Dummy(integer=True)
            names[name] = named(BATCH if position == anchor else f"length_{position}")
            if self._solve(self.lengths[position] - name, found):
                while any(self._solve(equation, found) for equation in equations):
                    pass
        if self.symbols - found.keys():
            raise ShapeError("the lengths of the batch's tensors are no polynomials of each other")
        return {symbol: size_of(value, names) for symbol, value in found.items()}

    def _solve(self, zero: Any, found: dict[Any, Any]) -> bool:
        """Find one more symbol, if `zero` is linear in it and gives it whole coefficients."""
        zero = sympy.expand(zero.xreplace(found))
        if len(unknowns := zero.free_symbols & self.symbols) != 1 or not zero.is_polynomial():
            return False
        (unknown,) = unknowns
        if not (slope := zero.diff(unknown)).is_Rational:
            return False
        value = sympy.expand(unknown - zero / slope)
        if not all(c.is_Integer for c in value.as_coefficients_dict().values()):
            return False
        found[unknown] = value
        return True


class FirstAxes:
    """Decides at which lengths a trace is what the model does."""

    def __init__(
        self,
        first: Sequence[Size],
        example: Lengths,
        holds: Callable[[Lengths, Mapping[str, int]], bool] = lambda lengths, bound: True,
        landmarks: Collection[int] = (),
    ) -> None:
        self.sizes, self._holds, self.landmarks = first, holds, landmarks
        self.example = self._bound(example)
        """The value of each name in the example."""
        if {name.text for size in self.sizes for name in sizes.names_in(size)} - set(self.example):
            raise ShapeError(f"expected each name to be a whole axis, got {self.sizes}")
        self.suit = functools.lru_cache(MOST_VERDICTS)(self._suit)

    def fit(self, size: int, name: str = BATCH) -> bool:
        """With the other names as in the example."""
        return self.suit(tuple(sizes.evaluate(n, self.example | {name: size}) for n in self.sizes))

    def _suit(self, lengths: Lengths) -> bool:
        """True also for lengths that contradict each other, which the program then reports."""
        if len(lengths) != len(self.sizes):
            return True
        if any(
            isinstance(size, int) and size != n for size, n in zip(self.sizes, lengths, strict=True)
        ):
            return False
        bound = self._bound(lengths)
        if tuple(sizes.evaluate(size, bound) for size in self.sizes) != lengths:
            return True
        return self._holds(lengths, bound)

    def _bound(self, lengths: Lengths) -> dict[str, int]:
        pairs = reversed(list(zip(map(sizes.as_atom, self.sizes), lengths, strict=True)))
        return {atom.text: length for atom, length in pairs if isinstance(atom, sizes.Name)}
