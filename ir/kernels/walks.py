"""The parts of a `Walk`: products over a square, and sums along it, with no square ever stored.

    walk i < m over j < n {
      s = Σ q[i, d] · k[j, d]
      peak max= s
      total += exp(s − shift(peak))
      y += exp(s − shift(peak)) · v[j, d]
      out[i, d] = y / total
    }

A backend takes a tile of the last axis, and walks the other one a tile at a time.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from pullback.ir.kernels.scalars import Rewriter, Scalar, apply, identity, literal
from pullback.ir.sizes import Name
from pullback.ir.types import BOOL, DType

GRAIN = 64
"""A walk's span is the same for this many neighbouring points."""


@dataclass(frozen=True, eq=False, repr=False)
class Held(Scalar):
    """A score or a total, which a walk keeps in registers."""

    name: str
    result: DType

    @property
    def dtype(self) -> DType:
        return self.result


@dataclass(frozen=True)
class Score:
    """Σ own · walked over `depth`. Each has one of the square's two axes."""

    held: Held
    own: Scalar
    walked: Scalar
    depth: Name

    def rewritten(self, rewriter: Rewriter) -> Score:
        return replace(self, own=rewriter.scalar(self.own), walked=rewriter.scalar(self.walked))


@dataclass(frozen=True)
class Total:
    """The sum or the maximum of `term` along the walk, or the sum of `term` · `vector`."""

    held: Held
    term: Scalar
    combine: str = "add"
    vector: Scalar | None = None
    """It has the walked axis and `width`."""
    width: Name | None = None
    peak: Held | None = None
    """A maximum of the same walk, on which the term depends only by a factor of exp(−shift(peak)).

    So the sum can be taken online: from the maximum so far, and scaled again when that rises.
    """

    @property
    def identity(self) -> Scalar:
        return identity(self.combine, self.held.dtype)

    def rewritten(self, rewriter: Rewriter) -> Total:
        vector = self.vector and rewriter.scalar(self.vector)
        return replace(self, term=rewriter.scalar(self.term), vector=vector)


def shift(peak: Scalar) -> Scalar:
    """What is subtracted under `exp`: the maximum, unless that is infinite."""
    is_infinite = apply("equal", apply("abs", peak), literal(math.inf, peak.dtype), dtype=BOOL)
    return apply("select", is_infinite, literal(0, peak.dtype), peak)
