"""For each block of rows, the range of columns outside which its mask hides everything.

Small kernels find the ranges before the sweep. A row's range is solved from the indices where the
mask is computed from those alone, and otherwise found by looking at its columns. All heads, sweeps
and layers with the same mask share that work.

A row that sees nothing gets every column, so whatever the model makes of such a row still happens.
So do all rows if the scores are large enough to rival a finite fill.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from pullback.compiler.lowering.blocks.magnitudes import Maxima
from pullback.compiler.lowering.blocks.masks import mask_of
from pullback.compiler.lowering.blocks.regions import Coordinates
from pullback.compiler.lowering.blocks.sweeps import Sweep
from pullback.ir import Size, sizes
from pullback.ir.kernels import Buffer, Load, MapReduce, Scalar, Store, scalars
from pullback.ir.kernels.indexing import dense_index, extent, volume
from pullback.ir.kernels.scalars import Holds, apply, as_index, index_value, literal
from pullback.ir.sizes import Name
from pullback.ir.types import BOOL, INT64, DType, as_dtype

# It has twice the lanes of int64.
_POSITION = as_dtype("int32")


@dataclass(frozen=True)
class Range:
    first: Load
    count: Load
    block: Name
    """Both are in terms of this, and of the outer coordinates."""


class Ranges:
    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], Range] = {}
        self._turned: dict[Range, tuple[Load, Load]] = {}
        self._maxima = Maxima()

    def of(
        self, sweep: Sweep, height: int, is_shared: bool = False
    ) -> tuple[list[MapReduce], Range | None]:
        """With the kernels that must run first, unless they have for an earlier sweep.

        A shared range serves all points of the outer coordinates.
        """
        at = sweep.region.coordinates
        mask = mask_of(sweep.region, sweep.members, self._maxima)
        kernels = self._maxima.new_kernels()
        if mask is None:
            return kernels, None
        key: tuple[object, ...] = (*mask.tests, at.row, at.column, height, is_shared)
        if key not in self._known:
            search = _Search(mask.tests, at, is_shared, f"#{len(self._known)}")
            self._known[key] = search.blocks(height)
            kernels += search.kernels
        found = self._known[key]
        if mask.is_valid is not None:
            key = (*key, mask.is_valid)
            if key not in self._known:
                search = _Search(mask.tests, at, is_shared, f"#{len(self._known)}")
                self._known[key] = search.whole_unless(mask.is_valid, found)
                kernels += search.kernels
        return kernels, self._known[key]

    def span(
        self, found: Range, at: Coordinates, own: Name, height: int
    ) -> tuple[list[MapReduce], tuple[Scalar, Scalar]]:
        """The start and the end of what a row needs, or of the rows whose ranges reach a column."""
        first, stop = found.first, apply("add", found.first, found.count)
        block = scalars.Substitution({found.block: own.size // height})
        if own == at.row:
            return [], (block.scalar(first), block.scalar(stop))
        rows, turned = extent(at.row), Name("%turned", sizes.ceil_divide(extent(own), height))
        search = _Search([first], at, False, f".turned#{len(self._turned)}")
        if found not in self._turned:
            start, top = turned.size * height, found.block.size * height
            meets = [as_index(stop) - 1 - start, start + height - 1 - as_index(first)]
            ends = map(index_value, (rows - top, sizes.minimum(top + height, rows)))
            reaching = [apply("select", Holds(tuple(meets)), x, index_value(0)) for x in ends]
            kept = [*search.outer, turned]
            self._turned[found] = search.stored("block", kept, [found.block], reaching)
        block = scalars.Substitution({turned: own.size // height})
        # With no rows at all, both are the lowest integer.
        reach, end = (sizes.maximum(as_index(block.scalar(x)), 0) for x in self._turned[found])
        return search.kernels, (index_value(rows - reach), index_value(end))


class _Search:
    """A range's start is kept as its distance from the row's end, so that both are maxima."""

    def __init__(
        self, tests: Sequence[Scalar], at: Coordinates, is_shared: bool, suffix: str
    ) -> None:
        self.tests, self.at, self.suffix = tests, at, suffix
        self.names = frozenset().union(*(test.names for test in tests))
        self.outer = [name for name in at.outer if name in self.names]
        self.apart = [] if is_shared else self.outer
        """The outer coordinates whose points have ranges of their own."""
        self.width = extent(at.column)
        self.kernels: list[MapReduce] = []

    def blocks(self, height: int) -> Range:
        reach, stop = self._solved() or self._searched()
        width, rows = index_value(self.width), extent(self.at.row)
        is_blind = apply("less_equal", apply("add", reach, stop), width, dtype=BOOL)
        block, offset = Name("%block", sizes.ceil_divide(rows, height)), Name("%offset", height)
        row = sizes.minimum(block.size * height + offset.size, rows - 1)
        in_block = scalars.Substitution({self.at.row: row})
        ends = [in_block.scalar(apply("select", is_blind, width, x)) for x in (reach, stop)]
        joined = [*(x for x in self.outer if x not in self.apart), offset]
        reach, stop = self.stored("block", [*self.apart, block], joined, ends, INT64)
        first = apply("subtract", width, reach)
        bounds = first, apply("subtract", stop, first)
        return Range(*self.stored("range", [*self.apart, block], [], bounds), block)

    def whole_unless(self, test: Scalar, found: Range) -> Range:
        pairs = (found.first, index_value(0)), (found.count, index_value(self.width))
        bounds = [apply("select", test, *pair) for pair in pairs]
        return Range(*self.stored("range", [*self.apart, found.block], [], bounds), found.block)

    def _solved(self) -> tuple[Scalar, Scalar] | None:
        first: Size = 0
        stop, column = self.width, self.at.column
        for test in self.tests:
            if not isinstance(test, scalars.Holds) or test.children:
                return None
            (condition,) = test.conditions
            step = sizes.slope(condition, column)
            if step == 1:
                first = sizes.maximum(first, column.size - condition)
            elif step == -1:
                stop = sizes.minimum(stop, condition + column.size + 1)
            else:
                return None
        return index_value(self.width - first), index_value(stop)

    def _searched(self) -> tuple[Scalar, Scalar]:
        column = self.at.column
        is_seen = functools.reduce(functools.partial(apply, "logical_and"), self.tests)
        ends = [
            apply("select", is_seen, apply("cast", x, dtype=_POSITION), literal(0, _POSITION))
            for x in map(index_value, (self.width - column.size, column.size + 1))
        ]
        kept = [*self.outer, *({self.at.row} & self.names)]
        reach, stop = self.stored("row", kept, [column], ends, _POSITION)
        return apply("cast", reach, dtype=INT64), apply("cast", stop, dtype=INT64)

    def stored(
        self,
        stem: str,
        kept: Sequence[Name],
        reduced: Sequence[Name],
        values: Sequence[Scalar],
        dtype: DType = INT64,
    ) -> tuple[Load, Load]:
        index = dense_index(kept)
        a, b = (Buffer(f"{stem}{i}{self.suffix}", dtype, volume(kept)) for i in range(2))
        combine = "maximum" if reduced else None
        stores = Store(a, index, values[0], combine), Store(b, index, values[1], combine)
        self.kernels.append(MapReduce((*kept, *reduced), stores))
        return Load(a, index, ()), Load(b, index, ())
