"""How an index varies across the lanes of a vector, which decides how memory is accessed."""

from __future__ import annotations

import enum
import itertools
import math
from dataclasses import dataclass

from pullback.ir import Size, sizes
from pullback.ir.interning import Interned, memoized
from pullback.ir.kernels import Load, scalars
from pullback.ir.kernels.axes import quotients_in
from pullback.ir.lazy import cached_property
from pullback.ir.sizes import Name

# Elements that lie within this many vectors are loaded whole and shuffled.
_WIDEST_SPAN = 4
# Lengths that divide any vector. Lowering pads a row of three.
_SHORT_ROWS = (2, 4)


class Pattern(enum.Enum):
    UNIFORM = enum.auto()
    CONTIGUOUS = enum.auto()
    NEARBY = enum.auto()
    SCATTERED = enum.auto()


@dataclass(frozen=True)
class Spread:
    """An index as `base + offsets[lane] + varying`. Only `varying` needs vector arithmetic."""

    base: Size
    offsets: tuple[int, ...]
    varying: Size

    @property
    def span(self) -> int:
        return max(self.offsets) - min(self.offsets) + 1

    @property
    def pattern(self) -> Pattern:
        width = len(self.offsets)
        if self.varying != 0 or self.span > _WIDEST_SPAN * width:
            return Pattern.SCATTERED
        if self.span == 1:
            return Pattern.UNIFORM
        return Pattern.CONTIGUOUS if self.offsets == tuple(range(width)) else Pattern.NEARBY


@dataclass(frozen=True)
class ShortRow:
    """A gathered row of a few elements, which lies within its table wherever one of them does."""

    first: Load
    length: int


@dataclass(frozen=True, eq=False)
class Lanes(metaclass=Interned):
    """The names that count within one vector, outermost first."""

    order: tuple[Name, ...] = ()

    @cached_property
    def names(self) -> frozenset[Name]:
        return frozenset(self.order)

    @cached_property
    def width(self) -> int:
        return len(self._points)

    @cached_property
    def _points(self) -> list[dict[str, int]]:
        ranges = (range(int(name.bounds[1]) + 1) for name in self.order)
        texts = [name.text for name in self.order]
        return [dict(zip(texts, point, strict=True)) for point in itertools.product(*ranges)]

    def spread(self, index: Size) -> Spread:
        """The accesses of an unrolled tile differ by constants, and share the work."""
        shift = sizes.terms_of(index).get((), 0)
        known = self._spread(index - shift)
        return Spread(known.base + shift, known.offsets, known.varying)

    def short_row(self, load: Load) -> ShortRow | None:
        """The row that holds the element, if each lane picks a row of its own by data."""
        if not scalars.data_in(load.index):
            return None
        if not scalars.data_in(varying := self.spread(load.index).varying):
            return None
        # The step from one picked row to the next.
        length = math.gcd(*sizes.terms_of(varying).values())
        start = load.index - sizes.terms_of(load.index).get((), 0) % length
        is_aligned = start % length == 0 and load.buffer.count % length == 0
        if length not in _SHORT_ROWS or length > self.width or not is_aligned:
            return None
        return ShortRow(Load(load.buffer, start, load.when), length)

    @memoized
    def _spread(self, index: Size) -> Spread:
        base: list[Size] = []
        static: list[Size] = []
        varying: list[Size] = []
        for term in sizes.addends(index):
            names = sizes.names_in(term)
            if names.isdisjoint(self.names):
                base.append(term)
            else:
                is_static = names <= self.names and not scalars.data_in(term)
                (static if is_static else varying).append(term)
        offsets = self.values(sizes.total(static))
        shifted = tuple(offset - offsets[0] for offset in offsets)
        return Spread(sizes.total(base) + offsets[0], shifted, sizes.total(varying))

    @memoized
    def values(self, static: Size) -> tuple[int, ...]:
        """A size that depends on nothing but the lane, for each lane."""
        return tuple(sizes.evaluate(static, point) for point in self._points)


def is_transposed(index: Size, spread: Spread, across: Name | None) -> bool:
    """Whether an access is better made along `across`, and transposed."""
    is_awkward = spread.pattern in (Pattern.NEARBY, Pattern.SCATTERED)
    is_plain = not scalars.data_in(spread.varying) and not any(quotients_in(index))
    return across is not None and is_awkward and is_plain and sizes.slope(index, across) == 1
