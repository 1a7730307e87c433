"""Scalar expressions: what a kernel computes at one point of its loops.

Movement has been folded into the indices, which are sizes over the loop axes. Like graph nodes,
expressions are interned, so equal subexpressions are one object and are computed once.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from pullback.ir import sizes
from pullback.ir.graph import postorder
from pullback.ir.interning import Interned, memoized
from pullback.ir.lazy import cached_property
from pullback.ir.primitives import Const
from pullback.ir.sizes import Atom, Name, Size
from pullback.ir.types import BOOL, FLOAT32, INT64, DType, is_float, is_half, lowest

Conditions: TypeAlias = tuple[Size, ...]
"""They hold where none of them is negative."""

NEVER: Conditions = (-1,)


@dataclass(frozen=True, eq=False)
class Buffer:
    """A flat run of `count` elements."""

    name: str
    dtype: DType
    count: Size

    @property
    def nbytes(self) -> Size:
        return self.count * self.dtype.itemsize

    def __repr__(self) -> str:
        return self.name


class Scalar(metaclass=Interned):
    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return ()

    @property
    def indices(self) -> tuple[Size, ...]:
        """The sizes that stand in this node itself."""
        return ()

    @cached_property
    def children(self) -> tuple[Scalar, ...]:
        """The operands, and the values that the indices are computed from."""
        return (*self.operands, *(value for index in self.indices for value in data_in(index)))

    @cached_property
    def names(self) -> frozenset[Name]:
        own = map(sizes.names_in, self.indices)
        return frozenset().union(*own, *(operand.names for operand in self.operands))

    @cached_property
    def digest(self) -> str:
        """Equal for equal expressions over equally named buffers and axes, in any process."""
        # Leaves first, since the text of each level would take several frames of Python's stack.
        below = postorder(self.children, lambda x: () if "digest" in vars(x) else x.children)
        list(map(repr, below))
        fields = (getattr(self, field) for field in getattr(self, "__match_args__", ()))
        text = repr((type(self).__name__, *fields))
        return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()

    def __repr__(self) -> str:
        return f"#{self.digest}"


@dataclass(frozen=True, eq=False, repr=False)
class Literal(Scalar):
    const: Const

    @property
    def dtype(self) -> DType:
        return self.const.type.dtype

    @property
    def value(self) -> float:
        value: float = self.const.value.item()
        return value


@dataclass(frozen=True, eq=False, repr=False)
class IndexValue(Scalar):
    index: Size

    @property
    def dtype(self) -> DType:
        return INT64

    @property
    def indices(self) -> tuple[Size, ...]:
        return (self.index,)


@dataclass(frozen=True, eq=False, repr=False)
class Holds(Scalar):
    conditions: Conditions

    @property
    def dtype(self) -> DType:
        return BOOL

    @property
    def indices(self) -> tuple[Size, ...]:
        return self.conditions


@dataclass(frozen=True, eq=False, repr=False)
class Load(Scalar):
    """`buffer[index]` where `when` holds. Elsewhere it is zero, and touches no memory."""

    buffer: Buffer
    index: Size
    when: Conditions

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def indices(self) -> tuple[Size, ...]:
        return (self.index, *self.when)


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Scalar):
    """A function of the IR's scalar table, or `cast`, or `fma` (a·b + c, rounded once or twice)."""

    function: str
    arguments: tuple[Scalar, ...]
    result: DType

    @property
    def dtype(self) -> DType:
        return self.result

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return self.arguments


@dataclass(frozen=True, eq=False, repr=False)
class Product(Scalar):
    """In a contraction's epilogue, the finished sum at this point."""

    result: DType

    @property
    def dtype(self) -> DType:
        return self.result


@dataclass(frozen=True, eq=False)
class Data(Atom):
    """An integer that the kernel computes from its data, as part of an index."""

    value: Scalar

    @property
    def bounds(self) -> sizes.Interval:
        return -math.inf, math.inf

    @property
    def names(self) -> frozenset[Name]:
        return self.value.names

    def map_sizes(self, change: Callable[[Size], Size]) -> Size:
        return as_index(Rewriter(change).scalar(self.value))

    def render(self, show: Callable[[Size], str]) -> str:
        return repr(self.value)


def literal(value: float, dtype: DType) -> Scalar:
    return Literal(Const.of(value, dtype))


def identity(combine: str | None, dtype: DType) -> Literal:
    """What a sum or a maximum starts from."""
    return Literal(Const.of(lowest(dtype) if combine == "maximum" else 0, dtype))


def index_value(index: Size) -> Scalar:
    return literal(index, INT64) if isinstance(index, int) else IndexValue(index)


def as_index(value: Scalar) -> Size:
    if isinstance(value, Literal) and value.dtype.kind == "i":
        return int(value.value)
    return value.index if isinstance(value, IndexValue) else Data(value).size


def conditions(candidates: Iterable[Size]) -> Conditions:
    """The normal form: without those that always hold, and `NEVER` if one never does."""
    kept = {_without_quotient(c) for c in candidates if not sizes.at_most(0, c)}
    if any(sizes.at_most(condition, -1) for condition in kept):
        return NEVER
    return tuple(sorted(kept, key=str))


@memoized
def in_range(index: Size, length: Size) -> Conditions:
    return conditions([index, length - 1 - index])


def holds(when: Conditions) -> Scalar:
    return Holds(when) if when and when != NEVER else literal(not when, BOOL)


def load(buffer: Buffer, index: Size, when: Conditions = ()) -> Scalar:
    return literal(0, buffer.dtype) if when == NEVER else Load(buffer, index, when)


def apply(function: str, *arguments: Scalar, dtype: DType | None = None) -> Scalar:
    """The result has the last argument's dtype, unless `dtype` says otherwise."""
    if function == "select" and isinstance(condition := arguments[0], Literal):
        return arguments[1 if condition.value else 2]
    if function == "cast" and dtype is not None and is_half(dtype):
        (x,) = arguments
        if narrow(x).dtype == dtype:
            return narrow(x)
    return Apply(function, arguments, arguments[-1].dtype if dtype is None else dtype)


def narrow(value: Scalar) -> Scalar:
    """The 16-bit float that it widens, or else itself."""
    is_cast = isinstance(value, Apply) and value.function == "cast"
    return value.operands[0] if is_cast and is_half(value.operands[0].dtype) else value


def widened(value: Scalar) -> Scalar:
    return apply("cast", value, dtype=FLOAT32) if is_half(value.dtype) else value


def is_masked(value: Scalar, when: Conditions) -> bool:
    """Whether it is a load that gives zero by itself where the conditions fail."""
    source = uncast(value)
    return isinstance(source, Load) and set(when) <= set(source.when)


def uncast(value: Scalar) -> Scalar:
    while isinstance(value, Apply) and value.function == "cast":
        (value,) = value.operands
    return value


def word(block: Scalar, number: int) -> Scalar:
    """One of the results of `chacha20`, which has no value of its own."""
    return apply("word", block, literal(number, block.dtype))


def float_factors(value: Scalar) -> tuple[Scalar, ...]:
    """The two factors if `value` is a product of floats, and otherwise nothing."""
    is_product = isinstance(value, Apply) and value.function == "multiply"
    return value.operands if is_product and is_float(value.dtype) else ()


def combined(function: str, a: Scalar, b: Scalar) -> Scalar:
    """Multiply-adds are fused here, as an expression is first written, and nowhere later.

    Every kernel that recomputes a value then gets the same bits, which `x == max(x)` relies on.
    """
    for addend, product in ((a, b), (b, a)) if function == "add" else ():
        if factors := float_factors(product):
            return apply("fma", *factors, addend)
    return apply(function, a, b)


@memoized
def data_in(index: Size) -> tuple[Scalar, ...]:
    """The values of the `Data` atoms in `index`, at any depth."""
    if isinstance(index, int):
        return ()
    return tuple(atom.value for atom in index.all_atoms if isinstance(atom, Data))


def subexpressions(roots: Iterable[Scalar]) -> list[Scalar]:
    return postorder(roots, lambda scalar: scalar.children)


def loads_in(roots: Iterable[Scalar]) -> list[Load]:
    return [scalar for scalar in subexpressions(roots) if isinstance(scalar, Load)]


class Rewriter:
    """Rebuilds expressions from the leaves up, folding what becomes constant.

    `on_size` maps each index. `on_scalar` sees each node once it is rebuilt.
    """

    def __init__(
        self,
        on_size: Callable[[Size], Size] | None = None,
        on_scalar: Callable[[Scalar], Scalar] = lambda scalar: scalar,
    ) -> None:
        self._on_size, self._on_scalar = on_size, on_scalar
        self._done: dict[Scalar, Scalar] = {}

    def scalar(self, old: Scalar) -> Scalar:
        if old not in self._done:
            self._done[old] = self._on_scalar(self.rebuilt(old))
        return self._done[old]

    def conditions(self, old: Conditions) -> Conditions:
        new = tuple(map(self.size, old))
        return old if new == old else conditions(new)

    def rebuilt(self, old: Scalar) -> Scalar:
        match old:
            case IndexValue(index):
                return index_value(self.size(index))
            case Holds(when):
                return holds(self.conditions(when))
            case Load(buffer, index, when):
                return load(buffer, self.size(index), self.conditions(when))
            case Apply(function, arguments, dtype):
                return apply(function, *map(self.scalar, arguments), dtype=dtype)
        return old

    def size(self, size: Size) -> Size:
        if self._on_size is not None:
            return self._on_size(size)
        return self._through_atoms(size) if data_in(size) else size

    def _through_atoms(self, size: Size) -> Size:
        def change(atom: Atom) -> Size:
            if isinstance(atom, Data):
                return as_index(self.scalar(atom.value))
            return atom.map_sizes(self.size)

        return sizes.map_atoms(size, change)


class Replacement(Rewriter):
    """Swaps whole subexpressions for others, such as a load of what is stored anyway."""

    def __init__(self, replacements: Mapping[Scalar, Scalar]) -> None:
        super().__init__()
        self._replacements = replacements

    def scalar(self, old: Scalar) -> Scalar:
        return self._replacements.get(old) or super().scalar(old)


class Substitution(Rewriter):
    """Replaces names by sizes, all at once."""

    def __init__(self, values: Mapping[Name, Size]) -> None:
        super().__init__()
        self._values, self._pairs = values, tuple(values.items())

    def may_change(self, names: frozenset[Name]) -> bool:
        return not names.isdisjoint(self._values)

    def scalar(self, old: Scalar) -> Scalar:
        return super().scalar(old) if self.may_change(old.names) else old

    def size(self, size: Size) -> Size:
        if isinstance(size, int) or not self.may_change(size.names):
            return size
        if not data_in(size):
            return _substituted(size, self._pairs)
        return sizes.map_atoms(size, self._atom)

    def _atom(self, atom: Atom) -> Size:
        if isinstance(atom, Name):
            return self._values.get(atom, atom.size)
        return self._through_atoms(atom.size)


@memoized
def _substituted(size: Size, values: tuple[tuple[Name, Size], ...]) -> Size:
    """The blocks of a model repeat each other's indices."""
    return sizes.substitute(size, dict(values))


class MaskedSubstitution(Substitution):
    """Also masks each load by the conditions of the axes that it uses, such as being in bounds."""

    def __init__(
        self, positions: Mapping[Name, Size], in_bounds: Mapping[Name, Conditions]
    ) -> None:
        super().__init__(positions)
        self._in_bounds = in_bounds

    def scalar(self, old: Scalar) -> Scalar:
        new = super().scalar(old)
        if not isinstance(old, Load) or not isinstance(new, Load):
            return new
        extra = [c for axis, test in self._in_bounds.items() if axis in old.names for c in test]
        return load(new.buffer, new.index, conditions([*new.when, *extra])) if extra else new


def _without_quotient(condition: Size) -> Size:
    """m // d + r ≥ 0 means m + r·d ≥ 0, and r − m // d ≥ 0 means r·d + d − 1 − m ≥ 0."""
    quotients = [atom for atom in sizes.atoms_in(condition) if isinstance(atom, sizes.Quotient)]
    if len(quotients) != 1 or not isinstance(divisor := quotients[0].divisor, int):
        return condition
    (quotient,) = quotients
    sign = sizes.terms_of(condition).get((quotient,))
    if sign not in (1, -1) or not isinstance(rest := condition - quotient.size * sign, int):
        return condition
    return rest * divisor + (quotient.dividend if sign == 1 else divisor - 1 - quotient.dividend)


def product_as(value: Scalar) -> Rewriter:
    """Puts `value` where an epilogue reads its sum."""
    return Rewriter(on_scalar=lambda x: value if isinstance(x, Product) else x)
