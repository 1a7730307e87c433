"""Running a case on a backend and on `reference`, and comparing the two."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from pullback.backends import backend_for
from pullback.compiler.driver import compile_graph
from pullback.compiler.passes.inline import inline_calls
from pullback.conformance.cases import Case
from pullback.ir import Array, DType
from pullback.ir.errors import VerificationError
from pullback.ir.loops import all_nodes
from pullback.ir.types import (
    BFLOAT16,
    DTYPES,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    as_dtype,
    finfo,
    is_float,
    widened,
)

# A 16-bit result is a float32 one, rounded. So it may differ in its last place, and by no more.
TOLERANCES: dict[DType, float] = {FLOAT32: 1e-5, FLOAT64: 1e-12, BFLOAT16: 2**-7, FLOAT16: 2**-10}
MAGNITUDES = [0.0, 1e-10, 0.5, 1, 1.5, 2, 2.5, 3, 30, 80, 1e4, 1e20, np.inf]


def dtypes_of(target: str) -> set[DType]:
    return set(map(as_dtype, backend_for(target).dtypes))


def can_run(case: Case, dtype: str, target: str) -> bool:
    """Whether the target declares every type that the case holds."""
    if (declared := dtypes_of(target)) == {*DTYPES}:
        return True
    graph = inline_calls(case.graph(dtype))
    return all(node.dtype in declared for node in (*graph.inputs, *all_nodes(graph)))


def check_scalar_function(case: Case, dtype: str, target: str) -> None:
    compare = _comparison(case, dtype, target, least_scale=None)
    for n in (0, 1, 5):
        compare(case.draw(dtype, n))
    # Every combination of extreme values, repeated to fill whole rows.
    types = case.types(dtype)
    columns = list(zip(*itertools.product(*(_extremes(x.dtype) for x in types)), strict=True))
    width = int(types[0].shape[1])
    shape = (len(columns[0]) // width + 2, width)
    compare([np.resize(np.array(c, x.dtype), shape) for c, x in zip(columns, types, strict=True)])


def check_structure(case: Case, dtype: str, target: str) -> None:
    compare = _comparison(case, dtype, target, least_scale=1)
    for n in (0, 1, 5, 67):
        compare(case.draw(dtype, n))
    # A float that does not fit an integer has no defined cast.
    if is_float(np.dtype(dtype)) and case.name not in ("cast", "cast-signed"):
        for special in (np.nan, np.inf, -np.inf):
            arrays = case.draw(dtype, 5)
            arrays[0].flat[1::23] = special
            compare(arrays)


def check_operator(case: Case, dtype: str, target: str) -> None:
    compare = _comparison(case, dtype, target, least_scale=0)
    for n in (0, 1, 5):
        compare(case.draw(dtype, n))


def require_same(
    what: str, actual: Array, expected: Array, least_scale: float | None = None
) -> None:
    """The error is relative to each value, or where terms may cancel, to the largest of them.

    Then `least_scale` is given, and is the least that counts as the largest.
    """
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        types = (f"{x.dtype}{list(x.shape)}" for x in (expected, actual))
        raise VerificationError("{}: expected {}, got {}".format(what, *types))
    is_right = np.asarray(actual == expected)
    if tolerance := TOLERANCES.get(expected.dtype):
        floor = float(finfo(dtype := expected.dtype).tiny)
        actual, expected = (x.astype(widened(dtype)) for x in (actual, expected))
        if least_scale is not None:
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=least_scale)
            floor = TOLERANCES[widened(dtype)] * largest
        is_right = np.asarray(np.isclose(actual, expected, tolerance, floor, equal_nan=True))
    if not is_right.all():
        position = tuple(np.argwhere(~is_right)[0].tolist())
        raise VerificationError(
            f"{what} at {list(position)} of {list(expected.shape)}: expected {expected[position]}, "
            f"got {actual[position]} ({np.count_nonzero(~is_right)} elements differ)"
        )


def _comparison(
    case: Case, dtype: str, target: str, least_scale: float | None
) -> Callable[[Sequence[Array]], None]:
    graph = case.graph(dtype)
    programs = [
        compile_graph(graph, t, typical_sizes={"n": case.typical}) for t in (target, "reference")
    ]

    def compare(arrays: Sequence[Array]) -> None:
        pairs = zip(*(program(*arrays) for program in programs), strict=True)
        for number, (actual, expected) in enumerate(pairs):
            require_same(f"result {number}", actual, expected, least_scale)

    return compare


def _extremes(dtype: DType) -> Sequence[float]:
    if is_float(dtype):
        return [np.nan, *MAGNITUDES, *(-x for x in MAGNITUDES)]
    if dtype.kind == "b":
        return [False, True]
    limits = np.iinfo(dtype)
    return [limits.min, limits.max, 0, 1, 2, 7, *([-1, -2, -7] if limits.min else [])]
