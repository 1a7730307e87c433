"""bfloat16 and float16, which a backend only moves, and converts to and from float32."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pullback.compiler.driver import compile_graph
from pullback.conformance.cases import Case, Given, N, case
from pullback.conformance.primitives import STRUCTURE_CASES
from pullback.ir.errors import VerificationError
from pullback.ir.types import FLOAT32

_HALVES = ("bfloat16", "float16")
_NAMES = ("const", "transpose", "pad", "gather", "sum-outer", "scatter-add", "contract-matrices")

HALF_CASES = [replace(x, dtypes=_HALVES) for x in STRUCTURE_CASES if x.name in _NAMES]

CONVERSIONS = case(
    "cast",
    lambda half, wide: (half.astype(FLOAT32), wide.astype(half.dtype)),
    (N,),
    Given((3, N), "float32"),
    dtypes=" ".join(_HALVES),
)


def check_half_conversions(subject: Case, dtype: str, target: str) -> None:
    """Exactly: every value, and each tie between two of them with its neighbours in float32."""
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(FLOAT32)
        ties = wide / 2 + np.roll(wide, -1) / 2
        given = np.stack([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
        results = compile_graph(subject.graph(dtype), target)(every, given)
        for sources, result in zip((every, given), results, strict=True):
            got, expected = (x.astype(FLOAT32) for x in (result, sources.astype(result.dtype)))
            if (wrong := (got != expected) & ~(np.isnan(got) & np.isnan(expected))).any():
                raise VerificationError(
                    f"{float(sources[wrong][0])!r} as {result.dtype}: "
                    f"expected {expected[wrong][0]!r}, got {got[wrong][0]!r}"
                )
