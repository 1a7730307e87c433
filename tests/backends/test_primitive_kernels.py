"""Every primitive's cpu kernel against the reference backend."""

import itertools

import numpy as np
import pytest
from differences import program_for
from primitive_cases import SCALAR_CASES, STRUCTURE_CASES

TOLERANCES = {np.dtype("float32"): 1e-5, np.dtype("float64"): 1e-12}
MAGNITUDES = [0, 1e-10, 0.5, 1, 1.5, 2, 2.5, 3, 30, 80, 1e4, 1e20, np.inf]


def assert_same(actual, expected, cancels=False):
    """Where terms may cancel, the error is relative to the largest value and not to each."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype not in TOLERANCES:
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = TOLERANCES[expected.dtype]
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    floor = tolerance * largest if cancels else np.finfo(expected.dtype).tiny
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=floor)


def comparison(case, dtype, cancels):
    programs = [program_for(case.function, case.types(dtype), t) for t in ("cpu", "reference")]

    def compare(arrays):
        for actual, expected in zip(*(program(*arrays) for program in programs), strict=True):
            assert_same(actual, expected, cancels)

    return compare


def by_dtype(cases):
    listed = [(case, dtype) for case in cases for dtype in case.dtypes]
    return pytest.mark.parametrize(("case", "dtype"), listed, ids=str)


def extremes(dtype):
    if dtype.kind == "f":
        return [np.nan, *MAGNITUDES, *(-float(x) for x in MAGNITUDES)]
    if dtype.kind == "b":
        return [False, True]
    limits = np.iinfo(dtype)
    return [limits.min, limits.max, 0, 1, 2, 7, *([-1, -2, -7] if limits.min else [])]


@by_dtype(SCALAR_CASES)
def test_scalar_functions(case, dtype):
    compare = comparison(case, dtype, cancels=False)
    for n in (0, 1, 5):
        compare(case.draw(dtype, n))
    # Every combination of extreme values, repeated to fill whole rows.
    types = case.types(dtype)
    columns = list(zip(*itertools.product(*(extremes(x.dtype) for x in types)), strict=True))
    width = types[0].shape[1]
    shape = (len(columns[0]) // width + 2, width)
    compare([np.resize(np.array(c, x.dtype), shape) for c, x in zip(columns, types, strict=True)])


@by_dtype(STRUCTURE_CASES)
def test_structure(case, dtype):
    compare = comparison(case, dtype, cancels=True)
    for n in (0, 1, 5, 67):
        compare(case.draw(dtype, n))
    # A float that does not fit an integer has no defined cast.
    if np.dtype(dtype).kind == "f" and case.name not in ("cast", "cast-signed"):
        for special in (np.nan, np.inf, -np.inf):
            arrays = case.draw(dtype, 5)
            arrays[0].flat[1::23] = special
            compare(arrays)


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8"])
def test_the_maximum_of_nothing_is_the_lowest_value(dtype):
    (case,) = (case for case in STRUCTURE_CASES if case.name == "max-inner")
    program = program_for(lambda x: x.max(0), case.types(dtype), "cpu")
    lowest = -np.inf if dtype == "float32" else np.iinfo(dtype).min
    np.testing.assert_array_equal(program(*case.draw(dtype, 0))[0], np.full(37, lowest))
