"""Prove where a sweep's terms are all zero, or lose their maximum: its mask.

    max(select(j <= i, s, −∞)), Σ exp(that − max), Σ (exp(…) / Σ) · v      all need only j <= i

Each question about a value is answered by *tests*: bools that need no square. Where any one of them
fails, the value is zero, or is low. A product with zero counts as zero, whatever the other factor.

Models also mask with finite numbers, such as −1e9. That hides a column only from a row that sees
some other, so it counts only if the tests hold every mask that there is. The scores must also be
far smaller than the fill, which only a run can tell: see `magnitudes`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from pullback.compiler.lowering.blocks.folding import folded
from pullback.compiler.lowering.blocks.inlining import is_cheap
from pullback.compiler.lowering.blocks.magnitudes import Magnitudes, Maxima, has_fill
from pullback.compiler.lowering.blocks.regions import Member, Region
from pullback.ir.kernels import Contraction, Load, MapReduce, Scalar, scalars
from pullback.ir.kernels.scalars import Apply, Holds, IndexValue, Literal, apply, literal
from pullback.ir.types import BOOL, FLOAT16, FLOAT32, is_float

Tests: TypeAlias = frozenset[Scalar]

# A fill is at most this. Half of it is left for the scores, and the rest makes `exp` underflow.
_LOW, _LOW_IN_FLOAT16 = -1e8, -6e4
_NEVER: Tests = frozenset()
_ALWAYS: Tests = frozenset([literal(False, BOOL)])
_KEEPS_ZERO = ("negative", "cast", "abs", "sqrt", "tanh", "relu", "divide")
_ZERO_IF_LOW = ("exp", "sigmoid", "relu", "isnan")


@dataclass(frozen=True)
class Mask:
    tests: tuple[Scalar, ...]
    """A point must pass them all to matter."""
    is_valid: Scalar | None = None
    """Unless this is false. It has no axes."""


def mask_of(region: Region, members: Sequence[Member], maxima: Maxima) -> Mask | None:
    values = scalars.subexpressions([x for member in members for x in member.kernel.roots])
    is_half = any(x.dtype == FLOAT16 for x in values)
    proof = _Proof(region, members, _LOW_IN_FLOAT16 if is_half else _LOW)
    finite, infinite = proof.mask(), _Proof(region, members, -math.inf).mask()
    tests, is_valid = frozenset(filter(_is_worth_testing, infinite)), None
    if finite != infinite and proof.seen <= finite and all(map(_is_worth_testing, finite)):
        is_valid = proof.scores_are_small(maxima)
        tests = tests if is_valid is None else finite
    has_columns = any(region.coordinates.column in test.names for test in tests)
    return Mask(tuple(sorted(tests, key=repr)), is_valid) if has_columns else None


def _is_worth_testing(test: Scalar) -> bool:
    """A bias that is gathered, or computed from the distance, is hardly ever a mask."""
    casts = (x for x in scalars.subexpressions([test]) if isinstance(x, Apply))
    has_distance = any(is_float(x.dtype) and isinstance(x.operands[0], IndexValue) for x in casts)
    return is_cheap(test) and not has_distance


class _Proof:
    def __init__(self, region: Region, members: Sequence[Member], bound: float) -> None:
        self.region, self.members, self.bound = region, members, bound
        self.column = region.coordinates.column
        self.maps = {
            x.store.buffer: x.store.value
            for x in members
            if isinstance(x.kernel, MapReduce) and not x.summed
        }
        self.seen: set[Scalar] = set()
        """The tests of all masks that make a value low."""
        self.scores: list[Scalar] = []
        """The values that are taken to be small, but for their fills."""
        self.zero, self.low = functools.cache(self._zero), functools.cache(self._low)
        self.is_leaf = functools.cache(self._is_leaf)

    def mask(self) -> Tests:
        sums = (self._idle(member) for member in self.members if member.summed)
        return functools.reduce(_common, sums, _ALWAYS)

    def scores_are_small(self, maxima: Maxima) -> Scalar | None:
        """None if no bound on them is known."""
        magnitudes = Magnitudes(
            self.region, self.members, maxima, lambda x, fill: bool(self.low(x, fill)), self.bound
        )
        bounds = dict.fromkeys(magnitudes.of(x, self.bound) for x in self.scores)
        unknown = literal(math.inf, FLOAT32)
        largest = functools.reduce(functools.partial(apply, "maximum"), bounds or [unknown])
        if unknown in scalars.subexpressions([largest]):
            return None
        return apply("less", largest, literal(-self.bound / 2, FLOAT32), dtype=BOOL)

    def _outweighed(self, x: Scalar, *rivals: Scalar) -> Tests:
        tests = self.low(x, self.bound)
        self.scores += [x, *rivals] if tests else []
        return tests

    def _idle(self, member: Member) -> Tests:
        kernel, store = member.kernel, member.store
        if isinstance(kernel, Contraction):
            return self.zero(kernel.left.value) | self.zero(kernel.right.value)
        if store.combine == "add":
            return self.zero(store.value)
        is_peak = isinstance(kernel, MapReduce) and member.summed == {self.column}
        return self._outweighed(store.value) if is_peak else _NEVER

    def _is_leaf(self, x: Scalar) -> bool:
        """Whether it needs nothing of the region, and no axis but the coordinates."""
        if isinstance(x, Load) and self.region.is_inner(x):
            return False
        axes = {name for name in x.names if name.extent is not None}
        return axes <= self.region.coordinates.all and all(map(self.is_leaf, x.children))

    def _defined(self, x: Scalar) -> Scalar:
        is_square = isinstance(x, Load) and self.region.is_inner(x) and self.column in x.names
        return self.maps.get(x.buffer, x) if isinstance(x, Load) and is_square else x

    def _zero(self, x: Scalar) -> Tests:
        if self._defined(x) is not x:
            return self.zero(self._defined(x))
        match x:
            case Literal():
                return _NEVER if x.value else _ALWAYS
            case _ if x.dtype == BOOL and self.is_leaf(x):
                return _conjuncts(x)
            case Load() if self.is_leaf(x) and self.column in x.names:
                return frozenset([apply("not_equal", x, literal(0, x.dtype), dtype=BOOL)])
            case Apply("multiply" | "logical_and", (a, b)):
                return self.zero(a) | self.zero(b)
            case Apply("add" | "subtract" | "logical_or", (a, b)):
                return _common(self.zero(a), self.zero(b))
            case Apply("fma", (a, b, c)):
                return _common(self.zero(a) | self.zero(b), self.zero(c))
            case Apply("select", (test, a, b)):
                return self._either(test, self.zero(a), self.zero(b))
            case Apply("equal", (a, b)) if self.column not in b.names and not self.is_leaf(b):
                return self._outweighed(a, b)
            case Apply(function, (a, *_)):
                tests = self.zero(a) if function in _KEEPS_ZERO else _NEVER
                return tests | (self._outweighed(a) if function in _ZERO_IF_LOW else _NEVER)
        return _NEVER

    def _low(self, x: Scalar, bound: float) -> Tests:
        """Low is at most `bound`."""
        if not is_float(x.dtype):
            return _NEVER
        if self._defined(x) is not x:
            return self.low(self._defined(x), bound)
        tests = self._low_by_cases(x, bound)
        self.seen |= tests - _ALWAYS
        return tests

    def _low_by_cases(self, x: Scalar, bound: float) -> Tests:
        match x:
            case Literal():
                return _ALWAYS if x.value <= bound else _NEVER
            case Apply("select", (test, a, b)):
                sides = self.low(a, bound), self.low(b, bound)
                if not self.is_leaf(test) and any(sides):
                    self.seen.add(test)
                return self._either(test, *sides)
            case _ if self.is_leaf(x) and not has_fill(x):
                is_low = apply("less_equal", x, literal(bound, x.dtype), dtype=BOOL)
                return _conjuncts(is_low, False) if self.column in x.names else _NEVER
            case Apply("fma", (a, b, c)):
                return self._low_sum(apply("multiply", a, b), c, bound)
            case Apply("add", (a, b)):
                return self._low_sum(a, b, bound)
            case Apply("subtract", (a, b)):
                tests = self._low_sum(a, apply("negative", b), bound)
                # A column's own maximum would lift a finite fill again.
                is_lifted = self.column in b.names and math.isfinite(bound)
                return tests - self.low(a, bound) if is_lifted else tests
            case Apply("multiply", (a, Literal() as by) | (Literal() as by, a)) if by.value > 0:
                return self.low(a, bound / by.value)
            case Apply("divide", (a, Literal() as by)) if by.value > 0:
                return self.low(a, bound * by.value)
            case Apply("cast", (a,)):
                return self.low(a, bound)
            case Apply("maximum", (a, b)):
                return _common(self.low(a, bound), self.low(b, bound))
        for operand in x.operands:
            self.low(operand, bound)  # Only so that its masks are seen.
        return _NEVER

    def _low_sum(self, a: Scalar, b: Scalar, bound: float) -> Tests:
        """Two squares might carry one mask with opposite signs."""
        sides = self.low(a, bound), self.low(b, bound)
        are_squares = all(self.column in x.names and not self.is_leaf(x) for x in (a, b))
        return _common(*sides) if are_squares else sides[0] | sides[1]

    def _either(self, test: Scalar, if_true: Tests, if_false: Tests) -> Tests:
        tests = _common(if_true, if_false)
        if if_false >= _ALWAYS:
            tests |= self.zero(test)
        if if_true >= _ALWAYS and self.is_leaf(test):
            tests |= _conjuncts(test, False)
        return tests


def _common(a: Tests, b: Tests) -> Tests:
    return b if a >= _ALWAYS else a if b >= _ALWAYS else a & b


def _conjuncts(test: Scalar, outcome: bool = True) -> Tests:
    """Tests that all pass exactly where `test` has that outcome."""
    match test:
        case Literal():
            return _NEVER if test.value == outcome else _ALWAYS
        case Apply("logical_not", (a,)):
            return _conjuncts(a, not outcome)
        case Apply(function, (a, b)) if function == ("logical_and" if outcome else "logical_or"):
            return _conjuncts(a, outcome) | _conjuncts(b, outcome)
        case Holds(conditions) if outcome:
            return frozenset(Holds((condition,)) for condition in conditions)
    return frozenset([test if outcome else folded(apply("logical_not", test))])
