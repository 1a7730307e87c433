"""Proving that each point of an axis touches a slice of a buffer that no other point does."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pullback.ir import Size, sizes
from pullback.ir.interning import memoized
from pullback.ir.kernels.indexing import extent
from pullback.ir.kernels.scalars import Conditions
from pullback.ir.sizes import Name


@dataclass(frozen=True)
class Slice:
    """An index as `(outer · extent(axis) + axis) · stride + inner`, with inner in [0, stride)."""

    outer: Size
    stride: Size
    inner: Size

    def within(self, position: Size, length: Size) -> Size:
        """The index in a buffer that holds only `length` points of the axis."""
        return (self.outer * length + position) * self.stride + self.inner


@memoized
def disjoint_slice(index: Size, when: Conditions, axis: Name) -> Slice | None:
    index, meanings = _bounded(index, when, axis)
    stride = sizes.slope(index, axis)
    if stride is None or stride == 0 or not sizes.at_most(0, stride):
        return None
    period = stride * extent(axis)
    outer: Size = 0
    for term in sizes.addends(index - axis.size * stride):
        if term % period == 0 or (isinstance(term, int) and isinstance(period, int)):
            outer += term // period
    inner = index - axis.size * stride - outer * period
    if not (sizes.at_most(0, inner) and sizes.at_most(inner, stride - 1)):
        return None
    return Slice(sizes.substitute(outer, meanings), stride, sizes.substitute(inner, meanings))


def _bounded(index: Size, when: Conditions, axis: Name) -> tuple[Size, dict[Name, Size]]:
    """The index with an axis in place of each part that the conditions keep within a range.

    Such a part is a padded position, or a row number that is data.
    """
    meanings: dict[Name, Size] = {}
    for condition in when:
        moving = {m: c for m, c in sizes.terms_of(condition).items() if len(m) == 1}
        if not moving or (axis,) in moving:
            continue
        # With a condition from the other side, the two add up to the width of the range.
        widths = [sizes.bounds(condition + other)[1] for other in (0, *when)]
        lead, coefficient = next(iter(moving.items()))
        scale, rest = divmod(sizes.terms_of(index).get(lead, 0), coefficient)
        remainder = index - condition * scale
        if scale > 0 and not rest and math.isfinite(min(widths)):
            name = Name(f"%bounded{len(meanings)}", int(min(widths)) + 1)
            index, meanings[name] = remainder + name.size * scale, condition
    return index, meanings
