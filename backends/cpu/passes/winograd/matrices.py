"""The transforms of F(m, 3), by Toom–Cook: evaluate at m + 2 points, multiply, interpolate.

For m outputs y of a filter w of three taps over m + 2 inputs x,

    Σ dy·y = Σ (A·dy) ⊙ (G·w) ⊙ (Bᵀ·x)

Leaving out dy gives the outputs, Aᵀ[(G·w) ⊙ (Bᵀ·x)]. Leaving out w gives its gradient,
Gᵀ[(A·dy) ⊙ (Bᵀ·x)].
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from pullback.ir.kernels import Scalar, scalars

Matrix: TypeAlias = tuple[tuple[float, ...], ...]

TAPS = 3
# Besides ∞. Pairs ±p share half their arithmetic, and magnitudes near 1 keep the rounding low.
POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


@dataclass(frozen=True)
class Transforms:
    outputs: Matrix
    """A."""
    filters: Matrix
    """G."""
    inputs: Matrix
    """Bᵀ."""


@functools.cache
def transforms(side: int) -> Transforms:
    points = POINTS[side]
    others = [[q for q in points if q != p] for p in points]

    def powers(count: int, scales: Sequence[float]) -> Matrix:
        rows = [
            [p**k / scale for k in range(count)] for p, scale in zip(points, scales, strict=True)
        ]
        return tuple(map(tuple, [*rows, [0.0] * (count - 1) + [1.0]]))

    def with_roots(roots: Sequence[float]) -> tuple[float, ...]:
        ascending = np.poly(roots)[::-1].tolist()
        return (*ascending, *[0.0] * (len(points) - len(roots)))

    gaps = [math.prod(p - q for q in rest) for p, rest in zip(points, others, strict=True)]
    inputs = tuple(map(with_roots, [*others, points]))
    return Transforms(powers(side, [1] * len(points)), powers(TAPS, gaps), inputs)


def transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def on_both_axes(matrix: Matrix, square: Sequence[Sequence[Scalar]]) -> list[list[Scalar]]:
    """matrix · square · matrixᵀ."""
    columns = zip(*(_times(matrix, row) for row in square), strict=True)
    return [list(row) for row in zip(*(_times(matrix, column) for column in columns), strict=True)]


def _times(matrix: Matrix, values: Sequence[Scalar]) -> list[Scalar]:
    rows, values = [list(row) for row in matrix], list(values)
    # Two columns of a pair ±p act on the sum and the difference of their values.
    for j in range(1, len(values) - 2, 2):
        if all(abs(row[j]) == abs(row[j + 1]) for row in rows) and len(values) > len(rows):
            values[j : j + 2] = (scalars.apply(f, *values[j : j + 2]) for f in ("add", "subtract"))
            for row in rows:
                row[j : j + 2] = (row[j], 0) if row[j] == row[j + 1] else (0, row[j])
    results: list[Scalar] = []
    while len(results) < len(rows):
        row, *later = rows[len(results) :]
        # Two rows of a pair are the sum and the difference of an even and an odd part.
        if any(row[::2]) and any(row[1::2]) and later[:1] == [_alternating(row)]:
            parts = [_dot(row[start::2], values[start::2]) for start in (0, 1)]
            results += [scalars.apply(function, *parts) for function in ("add", "subtract")]
        else:
            results.append(_dot(row, values))
    return results


def _alternating(row: Sequence[float]) -> list[float]:
    return [-x if k % 2 else x for k, x in enumerate(row)]


def _dot(factors: Sequence[float], values: Sequence[Scalar]) -> Scalar:
    terms = sorted(
        ((f, v) for f, v in zip(factors, values, strict=True) if f), key=lambda t: t[0] != 1
    )
    (factor, total), *rest = terms
    if factor != 1:
        total = scalars.apply("multiply", scalars.literal(factor, total.dtype), total)
    for factor, value in rest:
        total = scalars.apply("fma", scalars.literal(factor, value.dtype), value, total)
    return total
