"""Named sizes: integer expressions over names that are known only at call time.

A size is a plain `int` or a `Symbolic` polynomial whose variables are *atoms*: names, floor
quotients, minima and maxima. Polynomials are kept in a normal form and interned, so sizes that are
equal by algebra are one object, and what is computed about one is remembered:

    >>> n = named("n")
    >>> (n * 64) // 16 == 4 * n
    True

Kernels index memory with the same expressions. There a name is a loop axis with a known extent,
and the extent lets most divisions cancel: with `j < 4`, `(4*i + j) // 4` is `i`.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NoReturn, TypeAlias

from pullback.ir.errors import ArgumentError, TracingError, UnsupportedError
from pullback.ir.interning import Interned, interning, memoized
from pullback.ir.lazy import cached_property

Size: TypeAlias = "int | Symbolic"
Monomial: TypeAlias = "tuple[Atom, ...]"
Interval: TypeAlias = tuple[float, float]


class Atom(metaclass=Interned):
    """A variable of a polynomial. Subclasses are frozen dataclasses."""

    __match_args__: ClassVar[tuple[str, ...]]

    @property
    def bounds(self) -> Interval:
        """The least and greatest value, infinite where unknown."""
        raise NotImplementedError

    @cached_property
    def names(self) -> frozenset[Name]:
        """The names that the value depends on."""
        return frozenset().union(*map(names_in, self.parts))

    def map_sizes(self, change: Callable[[Size], Size]) -> Size:
        """This atom, rebuilt with `change` applied to the sizes inside it."""
        raise NotImplementedError

    def render(self, show: Callable[[Size], str]) -> str:
        """The text form, given that of the sizes inside it."""
        raise NotImplementedError

    def evaluate(self, values: Mapping[str, int]) -> int:
        return operator.index(self.map_sizes(lambda inner: evaluate(inner, values)))

    @property
    def parts(self) -> tuple[Size, ...]:
        """The sizes inside it."""
        return ()

    @cached_property
    def sort_key(self) -> str:
        return self.render(str)

    @property
    @memoized  # Held by the atom, the size would keep its own key in the interning table alive.
    def size(self) -> Symbolic:
        return Symbolic({(self,): 1})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field) for field in self.__match_args__)


@dataclass(frozen=True, eq=False)
class Name(Atom):
    """A non-negative integer. With an `extent` it is a loop axis, and stays below the extent."""

    text: str
    extent: Size | None = None
    is_from_data: ClassVar[bool] = False

    @cached_property
    def bounds(self) -> Interval:
        return 0, math.inf if self.extent is None else max(bounds(self.extent)[1] - 1, 0)

    @cached_property
    def names(self) -> frozenset[Name]:
        return frozenset([self])

    def map_sizes(self, change: Callable[[Size], Size]) -> Size:
        return self.size

    def render(self, show: Callable[[Size], str]) -> str:
        return self.text

    def evaluate(self, values: Mapping[str, int]) -> int:
        return values[self.text]


@dataclass(frozen=True, eq=False)
class Quotient(Atom):
    """`dividend // divisor`, for a positive divisor."""

    dividend: Size
    divisor: Size

    @cached_property
    def bounds(self) -> Interval:
        low, high = bounds(self.dividend)
        if not isinstance(self.divisor, int):
            return min(low, 0), max(high, 0)
        return (
            low if math.isinf(low) else low // self.divisor,
            high if math.isinf(high) else high // self.divisor,
        )

    @property
    def parts(self) -> tuple[Size, ...]:
        return self.dividend, self.divisor

    def map_sizes(self, change: Callable[[Size], Size]) -> Size:
        return floor_divide(change(self.dividend), change(self.divisor))

    def evaluate(self, values: Mapping[str, int]) -> int:
        divisor = evaluate(self.divisor, values)
        return evaluate(self.dividend, values) // divisor if divisor else 0

    def render(self, show: Callable[[Size], str]) -> str:
        a, b = (s if s.replace("_", "").isalnum() else f"({s})" for s in map(show, self.parts))
        return f"({a} // {b})"


@dataclass(frozen=True, eq=False)
class Extremum(Atom):
    """The lesser or the greater of two sizes."""

    kind: Literal["min", "max"]
    left: Size
    right: Size

    @cached_property
    def bounds(self) -> Interval:
        pick = min if self.kind == "min" else max
        left, right = bounds(self.left), bounds(self.right)
        return pick(left[0], right[0]), pick(left[1], right[1])

    @property
    def parts(self) -> tuple[Size, ...]:
        return self.left, self.right

    def map_sizes(self, change: Callable[[Size], Size]) -> Size:
        return (minimum if self.kind == "min" else maximum)(change(self.left), change(self.right))

    def evaluate(self, values: Mapping[str, int]) -> int:
        pick = min if self.kind == "min" else max
        return pick(evaluate(self.left, values), evaluate(self.right, values))

    def render(self, show: Callable[[Size], str]) -> str:
        return f"{self.kind}({show(self.left)}, {show(self.right)})"


class Symbolic:
    """A size that is not a constant. `==` compares expressions, not run-time values."""

    __array_ufunc__ = None

    terms: Mapping[Monomial, int]
    """Sorted, with the constant last."""

    def __new__(cls, terms: Mapping[Monomial, int]) -> Symbolic:
        return _polynomial(frozenset(terms.items()))

    @cached_property
    def all_atoms(self) -> tuple[Atom, ...]:
        """At any depth, each before those inside it."""
        found: list[Atom] = []
        for atom in atoms_in(self):
            found.append(atom)
            for part in atom.parts:
                found += part.all_atoms if isinstance(part, Symbolic) else ()
        return tuple(found)

    @cached_property
    def names(self) -> frozenset[Name]:
        return frozenset().union(*[atom.names for atom in atoms_in(self)])

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbolic, (self.terms,)

    @memoized
    def __repr__(self) -> str:
        return render(self, _sort_key)

    def __add__(self, other: Size) -> Size:
        return _add(self, other, 1) if isinstance(other, _SIZES) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other) if isinstance(other, _SIZES) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return _add(self, other, -1) if isinstance(other, _SIZES) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return _add(other, self, -1) if isinstance(other, int) else NotImplemented

    def __floordiv__(self, other: Size) -> Size:
        return floor_divide(self, other) if isinstance(other, _SIZES) else NotImplemented

    def __rfloordiv__(self, other: Size) -> Size:
        return floor_divide(other, self) if isinstance(other, int) else NotImplemented

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other if isinstance(other, _SIZES) else NotImplemented

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def _refuse(self, *_: object) -> NoReturn:
        if any(name.is_from_data for name in self.names):
            raise UnsupportedError("over a size that depends on data")
        raise TracingError(
            f"the size {self} is known only at call time, so Python cannot branch or loop on it"
        )

    __bool__ = __index__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


_SIZES = (int, Symbolic)
_sort_key = operator.attrgetter("sort_key")


@interning
def _polynomial(terms: frozenset[tuple[Monomial, int]]) -> Symbolic:
    size = object.__new__(Symbolic)
    size.terms = {m: int(c) for m, c in sorted(terms, key=lambda term: _rank(term[0]))}
    return size


@memoized
def _rank(monomial: Monomial) -> tuple[bool, list[str]]:
    return not monomial, list(map(_sort_key, monomial))


@memoized
def _add(a: Size, b: Size, scale: int) -> Size:
    """a + scale·b."""
    sums = dict(terms_of(a))
    for monomial, coefficient in terms_of(b).items():
        sums[monomial] = sums.get(monomial, 0) + scale * coefficient
    return _from_terms(sums)


@memoized
def _multiply(a: Symbolic, b: Size) -> Size:
    if isinstance(b, int):
        return _add(0, a, b)
    return _collect(
        (tuple(sorted(left + right, key=_sort_key)), m * n)
        for left, m in a.terms.items()
        for right, n in b.terms.items()
    )


def named(text: str) -> Symbolic:
    """The size called `text`."""
    if not (isinstance(text, str) and text.isascii() and text.isidentifier()):
        raise ArgumentError(f"a size's name must be an ASCII identifier, got {text!r}")
    return Name(text).size


def terms_of(size: Size) -> Mapping[Monomial, int]:
    """The coefficient of each product of atoms. The constant's key is `()`."""
    if isinstance(size, Symbolic):
        return size.terms
    return {(): size} if size else {}


def addends(size: Size) -> list[Size]:
    """Each term as a size of its own. The constant comes last."""
    return [Symbolic({m: c}) if m else c for m, c in terms_of(size).items()]


def atoms_in(size: Size) -> Iterator[Atom]:
    return itertools.chain.from_iterable(terms_of(size))


def names_in(size: Size) -> frozenset[Name]:
    return size.names if isinstance(size, Symbolic) else frozenset()


@memoized
def as_atom(size: Size) -> Atom | None:
    """The atom, if `size` is nothing more than one."""
    atom = next(atoms_in(size), None)
    return atom if atom is not None and size == atom.size else None


def total(sizes: Iterable[Size]) -> Size:
    return _collect([term for size in sizes for term in terms_of(size).items()])


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def ceil_divide(dividend: Size, divisor: Size) -> Size:
    return (dividend + divisor - 1) // divisor


def minimum(a: Size, b: Size) -> Size:
    if at_most(a, b) or at_most(b, a):
        return a if at_most(a, b) else b
    return Extremum("min", *sorted((a, b), key=str)).size


def maximum(a: Size, b: Size) -> Size:
    if at_most(a, b) or at_most(b, a):
        return b if at_most(a, b) else a
    return Extremum("max", *sorted((a, b), key=str)).size


def from_start(index: Size, length: Size) -> Size:
    """A position along an axis, given an index that counts from the end wherever it is negative."""
    is_negative = minimum(maximum(-index, 0), 1)
    return index + is_negative * length


@memoized
def bounds(size: Size) -> Interval:
    """The least and greatest value, by interval arithmetic."""
    low: float = 0
    high: float = 0
    for monomial, coefficient in terms_of(size).items():
        corners: list[float] = [coefficient]
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in corners for b in atom.bounds]
        low, high = low + min(corners), high + max(corners)
    return low, high


@memoized
def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` can be proved."""
    gap = b - a
    if bounds(gap)[0] >= 0:
        return True
    # Intervals cannot show that an axis stays below a named extent: try its last value.
    for name in sorted(names_in(gap), key=lambda name: name.text):
        if isinstance(name.extent, Symbolic):
            step = slope(gap, name)
            if step is not None and bounds(step)[1] <= 0:
                return at_most(0, substitute(gap, {name: name.extent - 1}))
    return False


@memoized
def slope(size: Size, name: Name) -> Size | None:
    """How much `size` grows when `name` grows by one, or None if it is not linear in `name`."""
    terms = []
    for monomial, coefficient in terms_of(size).items():
        rest = tuple(atom for atom in monomial if name not in atom.names)
        if len(rest) < len(monomial):
            if len(rest) != len(monomial) - 1 or name not in monomial:
                return None
            terms.append((rest, coefficient))
    return _collect(terms)


def map_atoms(size: Size, change: Callable[[Atom], Size]) -> Size:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms_of(size).items():
        value = change(monomial[0]) if len(monomial) == 1 else product(map(change, monomial))
        for factors, scale in terms_of(value).items():
            sums[factors] = sums.get(factors, 0) + scale * coefficient
    return _from_terms(sums)


def substitute(size: Size, values: Mapping[Name, Size]) -> Size:
    """Replace names, all at once, and simplify again."""
    if names_in(size).isdisjoint(values):
        return size

    def change(atom: Atom) -> Size:
        if isinstance(atom, Name):
            return values.get(atom, atom.size)
        return atom.map_sizes(lambda inner: substitute(inner, values))

    return map_atoms(size, change)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    """The value of `size`, given that of each name in it."""
    if isinstance(size, int):
        return size
    result = 0
    for monomial, term in size.terms.items():
        for atom in monomial:
            term *= atom.evaluate(values)
        result += term
    return result


def render(size: Size, show_atom: Callable[[Atom], str]) -> str:
    """The text form. Equal sizes have equal text."""
    terms = [(sorted(map(show_atom, m)), c) for m, c in terms_of(size).items()]
    text = ""
    for factors, coefficient in sorted(terms, key=lambda term: (not term[0], term[0])):
        scale = [] if factors and abs(coefficient) == 1 else [str(abs(coefficient))]
        text += (" - " if coefficient < 0 else " + ") + "*".join(scale + factors)
    return "-" + text[3:] if text.startswith(" - ") else text[3:] or "0"


@memoized
def floor_divide(dividend: Size, divisor: Size) -> Size:
    """`dividend // divisor` for a divisor that is not negative. Dividing by zero gives zero."""
    if divisor == 0:
        return 0
    if isinstance(divisor, int):
        if isinstance(dividend, int):
            return dividend // divisor
        if divisor < 0:
            return floor_divide(-dividend, -divisor)
    whole, rest = _long_division(dividend, divisor)
    if at_most(0, rest) and (rest == 0 or at_most(rest, divisor - 1)):
        return whole
    if isinstance(divisor, int):
        return whole + _divide_by_constant(rest, divisor)
    # (a // c) // d == 0 when 0 <= a < c*d.
    if isinstance(inner := as_atom(rest), Quotient):
        last = inner.divisor * divisor - 1
        if at_most(0, inner.dividend) and at_most(inner.dividend, last):
            return whole
    return whole + Quotient(rest, divisor).size


def _long_division(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """A pair with `dividend == whole * divisor + rest`, where `rest` has no multiple left."""
    lead = max(terms_of(divisor), key=lambda m: (len(m), *map(_sort_key, m)))
    scale = terms_of(divisor)[lead]
    whole: Size = 0
    rest = dividend
    # Each round lowers the degree of what divides, so the dividend's degree bounds the rounds.
    for _ in range(max(map(len, terms_of(dividend)), default=0) + 1):
        step = _collect(
            (cofactor, coefficient // scale)
            for monomial, coefficient in terms_of(rest).items()
            if (cofactor := _without(monomial, lead)) is not None
            and (coefficient % scale == 0 or not monomial)
        )
        if step == 0:
            break
        whole, rest = whole + step, rest - step * divisor
    return whole, rest


def _divide_by_constant(dividend: Size, divisor: int) -> Size:
    low, high = bounds(dividend)
    if math.isfinite(high - low) and low // divisor == high // divisor:
        return int(low // divisor)
    # (g*a + b) // (g*d) == a // d when 0 <= b < g.
    factors = {math.gcd(divisor, coefficient) for coefficient in terms_of(dividend).values()}
    for factor in sorted(factors - {1, divisor}, reverse=True):
        whole, rest = _long_division(dividend, factor)
        if at_most(0, rest) and at_most(rest, factor - 1):
            return floor_divide(whole, divisor // factor)
    if isinstance(inner := as_atom(dividend), Quotient):
        return floor_divide(inner.dividend, inner.divisor * divisor)
    # a // d + c == (a + c*d) // d, unless d is zero, as a named one may be.
    shift = terms_of(dividend).get((), 0)
    if isinstance(inner := as_atom(dividend - shift), Quotient) and isinstance(inner.divisor, int):
        return floor_divide(inner.dividend + shift * inner.divisor, inner.divisor * divisor)
    return Quotient(dividend, divisor).size


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    return _from_terms(sums)


def _from_terms(sums: dict[Monomial, int]) -> Size:
    if not all(sums.values()):
        sums = {monomial: coefficient for monomial, coefficient in sums.items() if coefficient}
    return _polynomial(frozenset(sums.items())) if any(sums) else sums.get((), 0)
