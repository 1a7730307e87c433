"""Take a sum before the row's statistics that its terms need are known.

    Σ exp(s − max) / total · v   =   (Σ exp(s − shift) · v) · exp(shift − max) / total

The sum on the right needs only a shift, for which the maximum so far will do. A rounding to 16 bits
on the way then rounds the weight before it is normalised, as fused attention does everywhere.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from pullback.ir.kernels import Load, Scalar, scalars
from pullback.ir.kernels.scalars import Apply, apply
from pullback.ir.kernels.walks import Held, shift
from pullback.ir.sizes import Name
from pullback.ir.types import is_half


@dataclass(frozen=True)
class Factors:
    term: Scalar
    """It needs no pending statistic."""
    scale: Scalar
    """It is the same along a row."""
    peak: Held


class Factoring:
    def __init__(
        self, column: Name, pending: Collection[Load], peaks: Mapping[Scalar, tuple[Load, Held]]
    ) -> None:
        """`peaks` holds the values whose maxima this walk finds, each with that statistic."""
        self._column, self._peaks = column, peaks
        self.needs = functools.cache(lambda x: set(scalars.loads_in([x])).intersection(pending))

    def of(self, x: Scalar) -> Factors | None:
        """A `select` is no factor: where it hides a whole row, it also hides a scale of NaN."""
        match x:
            case Apply("exp", (exponent,)):
                return self._exponential(exponent)
            case Apply("multiply", (a, b)):
                return self._scaled(a, x.function, b) or self._scaled(b, x.function, a)
            case Apply("divide", (a, b)):
                return self._scaled(a, x.function, b)
            case Apply("negative" | "cast", (a,)) if _keeps_scale(x) and (found := self.of(a)):
                return replace(found, term=apply(x.function, found.term, dtype=x.dtype))
        return None

    def _scaled(self, x: Scalar, function: str, by: Scalar) -> Factors | None:
        is_term = not self.needs(by)
        if not (is_term or self._column not in by.names) or not (found := self.of(x)):
            return None
        if is_term:
            return replace(found, term=apply(function, found.term, by))
        return replace(found, scale=apply(function, found.scale, by))

    def _exponential(self, exponent: Scalar) -> Factors | None:
        score = exponent
        while score not in self._peaks:
            match score:
                case Apply("add" | "subtract", (a, b)) if self._column not in b.names:
                    score = a
                case _:
                    return None
        statistic, peak = self._peaks[score]
        if statistic not in self.needs(exponent):
            return None
        term = apply("exp", apply("subtract", score, shift(peak)))
        scale = apply("exp", scalars.Replacement({score: shift(peak)}).scalar(exponent))
        return Factors(term, scale, peak)


def _keeps_scale(x: Apply) -> bool:
    """Whether a factor of the operand's type can be taken out of it."""
    dtypes = x.dtype, x.operands[0].dtype
    return x.function != "cast" or any(map(is_half, dtypes))
