"""The first axes of a batch's tensors as named sizes, and the lengths at which a trace holds.

torch gives each axis a symbol, and notes the equations between them that the model relies on.
Solving those leaves the fewest names, each of them a whole axis:

    indices[s₀], offsets[s₁], target[s₂], (s₁ − 1) // 4 = s₂
        ->   indices[length_0], offsets[4·batch + 1], target[batch]
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv

from pullback.backends.runtime.interface import Span
from pullback.compiler.frontends.torch.symbols import Symbols, condition_of, names_in, size_of
from pullback.compiler.training.domain import Case
from pullback.ir import Size, named, sizes
from pullback.ir.errors import ShapeError, UnsupportedError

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
        try:
            return all(
                n.free_symbols - given.keys() or n.xreplace(given) in valid
                for n, valid in self._ranges.items()
            ) and all(condition.xreplace(given) is sympy.true for condition in self._conditions)
        except ZeroDivisionError:  # another of the conditions rules that divisor out
            return False

    @property
    def relations(self) -> list[Any]:
        """The conditions and the ranges alike, less those that are about data alone."""
        stated = list(self._conditions)
        for n, valid in self._ranges.items():
            ends = (sympy.Ge, valid.lower), (sympy.Le, valid.upper)
            stated += [compare(n, end, evaluate=False) for compare, end in ends if end.is_Integer]
        return [relation for relation in stated if relation.free_symbols & self.symbols]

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


@dataclass(frozen=True)
class Guards:
    """A trace's assumptions, as those about the named sizes."""

    assumptions: Assumptions
    symbols: Symbols
    fixed: Mapping[str, int] = field(default_factory=dict)
    """The names that this trace took for constants."""

    def values(self, bound: Mapping[str, int]) -> dict[Any, int]:
        return {symbol: sizes.evaluate(size, bound) for symbol, size in self.symbols.items()}

    def hold(self, bound: Mapping[str, int]) -> bool:
        return self.fixed.items() <= bound.items() and self.assumptions.hold(self.values(bound))

    def case(self, traced: Mapping[str, int]) -> Case:
        """What the IR cannot compute holds at the `traced` sizes, and so is tied to them."""
        spans = {name: Span() for name in traced} | {k: Span(n, n) for k, n in self.fixed.items()}
        kept = {}
        for relation in self.assumptions.relations:
            try:
                narrowed = self._as_spans(relation)
                if narrowed is None:
                    kept[relation] = condition_of(relation, self.symbols)
                    continue
            except UnsupportedError:
                names = names_in(relation, self.symbols)
                narrowed = {name: Span(traced[name], traced[name]) for name in names}
            spans |= {name: _overlap(spans[name], span) for name, span in narrowed.items()}
        needed = (kept[relation] for relation in kept if not self._follows(relation, spans))
        return Case(spans, frozenset(needed))

    def _gap(self, relation: Any) -> Size | None:
        """Its left side less its right, if it compares integers."""
        if not relation.is_Relational or not (relation.lhs.is_integer and relation.rhs.is_integer):
            return None
        return size_of(relation.lhs, self.symbols) - size_of(relation.rhs, self.symbols)

    def _as_spans(self, relation: Any) -> dict[str, Span] | None:
        """The same, if it is always true or a linear bound on one name."""
        if (gap := self._gap(relation)) is None:
            return None
        if relation.rel_op in ("==", "!="):
            return {} if isinstance(gap, int) else None
        surplus = {">=": gap, ">": gap - 1, "<=": -gap, "<": -gap - 1}[relation.rel_op]
        if sizes.at_most(0, surplus):
            return {}
        match list(sizes.names_in(surplus)):
            case [name] if isinstance(slope := sizes.slope(surplus, name), int):
                start = sizes.evaluate(surplus, {name.text: 0})
                span = Span(-(start // slope)) if slope > 0 else Span(0, start // -slope)
                return {name.text: span}
        return None

    def _follows(self, relation: Any, spans: Mapping[str, Span]) -> bool:
        """As `batch != 1` does from a batch of at least 2."""
        if (gap := self._gap(relation)) is None or relation.rel_op != "!=":
            return False
        shifted = {sizes.Name(name): named(name) + span.least for name, span in spans.items()}
        low, high = sizes.bounds(sizes.substitute(gap, shifted))
        return not low <= 0 <= high


def _overlap(a: Span, b: Span) -> Span:
    ends = [span.most for span in (a, b) if span.most is not None]
    return Span(max(a.least, b.least), min(ends, default=None))


Retrace = Callable[[Mapping[str, int]], tuple[Guards, bool]]
"""Traces at those sizes. Returns the guards, and whether within them the graph is the same."""


class FirstAxes:
    """Decides at which lengths a trace is what the model does."""

    def __init__(
        self,
        first: Sequence[Size],
        example: Lengths,
        holds: Callable[[Lengths, Mapping[str, int]], bool] = lambda lengths, bound: True,
        guards: Guards | None = None,
        retrace: Retrace | None = None,
    ) -> None:
        self.sizes, self._holds, self.guards, self.retrace = first, holds, guards, retrace
        self.example = self._bound(example)
        """The value of each name in the example."""
        if {name.text for size in self.sizes for name in sizes.names_in(size)} - set(self.example):
            raise ShapeError(f"expected each name to be a whole axis, got {self.sizes}")
        self.suit = functools.lru_cache(MOST_VERDICTS)(self._suit)

    def lengths_at(self, bound: Mapping[str, int]) -> Lengths:
        return tuple(sizes.evaluate(size, bound) for size in self.sizes)

    def _suit(self, lengths: Lengths) -> bool:
        """True also for lengths that contradict each other, which the program then reports."""
        if len(lengths) != len(self.sizes):
            return True
        if any(
            isinstance(size, int) and size != n for size, n in zip(self.sizes, lengths, strict=True)
        ):
            return False
        bound = self._bound(lengths)
        if self.lengths_at(bound) != lengths:
            return True
        return self._holds(lengths, bound)

    def _bound(self, lengths: Lengths) -> dict[str, int]:
        pairs = reversed(list(zip(map(sizes.as_atom, self.sizes), lengths, strict=True)))
        return {atom.text: length for atom, length in pairs if isinstance(atom, sizes.Name)}
