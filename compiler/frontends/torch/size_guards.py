"""The dynamic axes of a batch's tensors as named sizes, and the lengths at which a trace holds.

torch gives each axis a symbol, and notes the equations between them that the model relies on.
Solving those leaves the fewest names, each of them a whole axis:

    indices[s₀], offsets[s₁], target[s₂], (s₁ − 1) // 4 = s₂
        ->   indices[length_0], offsets[4·batch + 1], target[batch]
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import FloorDiv, Mod

from pullback.backends.runtime.interface import Span
from pullback.compiler.frontends.torch.symbols import Symbols, condition_of, names_in, size_of
from pullback.compiler.training.domain import Case
from pullback.ir import Size, named, sizes
from pullback.ir.errors import ShapeError, UnsupportedError

_MOST_MULTIPLE = 256

Traced = Sequence[Any]
"""The length of each dynamic axis, as an int or as torch's symbolic one."""


def symbolic_lengths(traced: Traced) -> list[Any]:
    """As sympy expressions."""
    return [sympy.Integer(n) if isinstance(n, int) else n.node.expr for n in traced]


def multiples(traced: Traced) -> dict[Any, int]:
    """The symbols that must be multiples of a number, as a U-Net's height must, and that number."""
    equations = [x for x in _relations(traced) if isinstance(x, sympy.Eq)]
    found = {}
    for n in traced:
        symbol = n.node.expr if isinstance(n, torch.SymInt) else None
        if own := [x for x in equations if x.free_symbols == {symbol}]:
            near = range(n.node.hint, n.node.hint + _MOST_MULTIPLE + 1)
            taken = (k for k in near if all(_holds(x, {symbol: sympy.Integer(k)}) for x in own))
            if (divisor := math.gcd(*itertools.islice(taken, 3))) > 1:
                found[symbol] = divisor
    return found


def _holds(relation: Any, given: Mapping[Any, Any]) -> bool:
    try:
        return relation.xreplace(given) is sympy.true
    except ZeroDivisionError:  # another of the relations rules that divisor out
        return False


def _relations(traced: Traced) -> list[Any]:
    """What torch took for granted about the lengths while it traced, as sympy relations."""
    symbolic: list[Any] = [n for n in traced if isinstance(n, torch.SymInt)]
    if not symbolic:
        return []
    known = symbolic[0].node.shape_env
    asserted = (a for group in known.deferred_runtime_asserts.values() for a in group)
    stated = sorted({known.replace(c.expr) for c in (*known.guards, *asserted)}, key=str)
    # The ranges say that a size is at least 2, which torch assumes without a guard.
    for symbol, valid in known.var_to_range.items():
        for compare, end in (sympy.Ge, valid.lower), (sympy.Le, valid.upper):
            if end.is_Integer:
                stated.append(compare(known.replace(symbol), end, evaluate=False))
    symbols = {symbol for n in symbolic for symbol in n.node.expr.free_symbols}
    # The others are about data, and the graph checks them.
    return [x for x in stated if x.free_symbols & symbols and not free_unbacked_symbols(x)]


def name_lengths(traced: Traced, offered: Mapping[int, str], tensors: int) -> Symbols:
    """Each symbol in terms of names. Each length is `offered` one, and the first come first.

    The lengths start with those of the first axes of so many `tensors`.
    """
    lengths = symbolic_lengths(traced)
    symbols = {symbol for n in lengths for symbol in n.free_symbols}
    found: dict[Any, Any] = {}

    def solve(zero: Any) -> bool:
        """Find one more symbol, if `zero` is linear in it and gives it whole coefficients."""
        zero = sympy.expand(zero.xreplace(found))
        if len(unknowns := zero.free_symbols & symbols) != 1 or not zero.is_polynomial():
            return False
        (unknown,) = unknowns
        if (slope := zero.diff(unknown)).has(unknown):
            return False
        value = sympy.expand(sympy.cancel(unknown - zero / slope))
        is_whole = all(c.is_Integer for c in value.as_coefficients_dict().values())
        if not (is_whole and value.is_polynomial()):
            return False
        found[unknown] = value
        return True

    def solve_rounded(zero: Any) -> bool:
        """The same for a quotient of known ones, as a sound's frames are. No first axis is one."""
        zero = zero.xreplace(found)
        if len(unknowns := zero.free_symbols & symbols) == 1:
            for unknown in unknowns.difference(lengths[:tensors]):
                for value in (unknown - zero, unknown + zero):
                    if not value.has(unknown):
                        found[unknown] = value
                        return True
        return False

    stated = [c.lhs - c.rhs for c in _relations(traced) if isinstance(c, sympy.Eq)]
    # Of the many solutions, take that in which all divisions are exact, if it is the traced one.
    hints = {n.node.expr: n.node.hint for n in traced if isinstance(n, torch.SymInt)}
    hints = {symbol: sympy.Integer(n) for symbol, n in hints.items() if symbol.is_Symbol}
    exact = (e.replace(FloorDiv, lambda a, b: a / b) for e in stated)
    equations = [e for e in exact if e.xreplace(hints) == 0 or e.free_symbols - hints.keys()]
    firsts: dict[str, Any] = {}
    for position, text in offered.items():
        if lengths[position].free_symbols:
            equations.insert(0, lengths[position] - firsts.setdefault(text, lengths[position]))
    names: dict[Any, Size] = {}
    for text, length in firsts.items():
        name = sympy.Dummy(integer=True)
        names[name] = named(text)
        if solve(length - name):
            while any(map(solve, equations)) or any(map(solve_rounded, stated)):
                pass
    if symbols - found.keys():
        raise ShapeError("the lengths of the batch's tensors are no polynomials of each other")
    return {symbol: size_of(value, names) for symbol, value in found.items()}


class SizeGuards:
    """What a trace assumes of the named sizes. It took those in `fixed` for constants."""

    def __init__(
        self,
        traced: Traced,
        symbols: Symbols,
        fixed: Mapping[str, int],
        divisors: Mapping[Any, int],
    ) -> None:
        self.symbols, self.fixed, self.divisors = symbols, fixed, divisors
        divisible = [sympy.Eq(Mod(symbol, k), 0) for symbol, k in divisors.items()]
        self._relations = list(dict.fromkeys([*_relations(traced), *divisible]))

    @property
    def landmarks(self) -> set[int]:
        """The numbers that a length is compared with."""
        return {abs(int(n)) for relation in self._relations for n in relation.atoms(sympy.Integer)}

    def values(self, bound: Mapping[str, int]) -> dict[Any, int]:
        return {symbol: sizes.evaluate(size, bound) for symbol, size in self.symbols.items()}

    def hold(self, bound: Mapping[str, int]) -> bool:
        if not self.fixed.items() <= bound.items():
            return False
        given = {symbol: sympy.Integer(value) for symbol, value in self.values(bound).items()}
        return all(_holds(relation, given) for relation in self._relations)

    def case(self, traced: Mapping[str, int]) -> Case:
        """What the IR cannot compute holds at the `traced` sizes, and so is tied to them."""
        spans = {name: Span() for name in traced} | {k: Span(n, n) for k, n in self.fixed.items()}
        kept = {}
        for relation in self._relations:
            try:
                narrowed = self._as_spans(relation)
                if narrowed is None:
                    kept[relation] = condition_of(relation, self.symbols)
                    continue
            except UnsupportedError:
                names = names_in(relation, self.symbols)
                narrowed = {name: Span(traced[name], traced[name]) for name in names}
            spans |= {name: _overlap(spans[name], span) for name, span in narrowed.items()}
        for relation in kept:
            spans |= self._raised(relation, spans)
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

    def _raised(self, relation: Any, spans: Mapping[str, Span]) -> dict[str, Span]:
        """If it is about one name: that span, from the first size at which it holds."""
        if len(names := names_in(relation, self.symbols)) != 1:
            return {}
        (name,) = names
        least, most = spans[name].least, spans[name].most
        for n in range(least, least + _MOST_MULTIPLE):
            values = self.values(dict.fromkeys(spans, n))
            if _holds(relation, {symbol: sympy.Integer(x) for symbol, x in values.items()}):
                return {name: Span(n, most)}
        return {}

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
