"""Tell whether the transforms have spoiled any result of a tile.

They mix all of a tile's inputs, and count on cancellation to part them again. A NaN, an infinity or
an overflow does not cancel, and a huge value leaves its rounding error behind. The tile then holds
a result that is not finite, or one that is dwarfed by the products that it comes from.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from pullback.ir.kernels import Scalar, scalars
from pullback.ir.kernels.scalars import Conditions
from pullback.ir.types import BOOL, FLOAT32, INT64

# How far the sum of a tile's magnitudes may exceed its least result. Normal numbers reach about
# 500 times, so a result may lose six bits more than it usually does.
_WIDEST_SPREAD = 2.0**15
# Smaller results count as this large, which lets errors of about 1e-6 pass. Sparse gradients are
# full of exact zeros, and repairing those would cost a step several percent.
_NEGLIGIBLE = 2.0**-10

_add = functools.partial(scalars.apply, "add")


def scale(product: Callable[[int, int], Scalar], span: int) -> Scalar:
    """Of a tile's products. All points but 0 and ∞ mix the same inputs, so one stands for them."""
    points = itertools.product((0, 1, span - 1), repeat=2)
    return functools.reduce(_add, (scalars.apply("abs", product(*point)) for point in points))


def margins(results: Sequence[tuple[Scalar, Conditions]], scale: Scalar) -> list[Scalar]:
    """For one filter's results, each with where it exists. Add them up over a panel of filters.

    One filter has a small result by chance now and then, but not all of them do. In the second sum
    each filter counts by its size, so that many sound ones cannot cover for one with a huge value.
    """
    least, total = scalars.literal(math.inf, FLOAT32), scale
    for result, exists in results:
        magnitude = scalars.apply("abs", result)
        # Cheaper than `minimum`, which keeps a NaN. The total does that.
        is_less = scalars.apply("less", magnitude, least, dtype=BOOL)
        lesser = scalars.apply("select", is_less, magnitude, least)
        least = scalars.apply("select", scalars.holds(exists), lesser, least)
        total = _add(total, magnitude)
    least = _add(least, scalars.literal(_NEGLIGIBLE, FLOAT32))
    margin = scalars.apply("fma", scalars.literal(-1 / _WIDEST_SPREAD, FLOAT32), total, least)
    return [margin, scalars.apply("multiply", margin, total)]


def is_spoiled(sums: Sequence[Scalar]) -> Conditions:
    """Where a sum of margins is negative or NaN."""
    least = scalars.apply("minimum", *sums)
    is_sound = scalars.apply("less_equal", scalars.literal(0, FLOAT32), least, dtype=BOOL)
    return scalars.conditions([-scalars.as_index(scalars.apply("cast", is_sound, dtype=INT64))])
