"""Running sums and sorts against numpy and torch, at lengths known only when they run."""

import numpy as np
import pytest
import torch
from against_torch import assert_matches_torch, normal
from differences import program_for, run

from pullback import ir, ops

LENGTHS = (0, 1, 33, 1500)


def for_any_length(function, dtype, target="reference"):
    program = program_for(function, [ir.TensorType((2, ir.named("n")), np.dtype(dtype))], target)
    return lambda x: program(x)[0]


def awkward(dtype, length):
    """Every magnitude that the dtype has, and many ties."""
    rng, dtype = np.random.default_rng(length), np.dtype(dtype)
    pool = np.frombuffer(rng.bytes(400 * dtype.itemsize), dtype) if dtype.kind != "b" else [0, 1]
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        edges = [0, 1, 2, 1 - limits.epsneg, limits.max, limits.tiny, limits.tiny / 4, np.inf]
        pool = np.array([*pool, *edges * 5, *np.negative(edges * 5), np.nan], dtype)
    return rng.choice(np.array(pool, dtype), (2, length))


@pytest.mark.parametrize("target", ["reference", "cpu:check", "cuda-sim"])
@pytest.mark.parametrize("rows", [1, 6])
def test_a_tally_against_a_loop(rows, target):
    types = [ir.TensorType((2, ir.named("n")), np.dtype(dtype)) for dtype in ("int16", "int64")]
    tally = program_for(lambda x, index: x.apply(ir.primitives.Tally(rows), index), types, target)
    for length in (*LENGTHS, 5000):
        x, index = awkward("int16", length), awkward("uint8", length).astype("int64") % 8 - 1
        expected, totals = np.zeros((2, length), "int64"), np.zeros((2, rows), "int64")
        for b, i in zip(*np.nonzero((index >= 0) & (index < rows)), strict=True):
            expected[b, i] = totals[b, index[b, i]]
            totals[b, index[b, i]] += x[b, i]
        np.testing.assert_array_equal(tally(x, index)[0], expected.astype("int16"), strict=True)


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_cumsum_of_any_length(target):
    cumsum = for_any_length(ops.cumsum, "int32", target)
    for length in (*LENGTHS, 70_000):
        x = awkward("int32", length)
        np.testing.assert_array_equal(cumsum(x), x.cumsum(-1), strict=True)


@pytest.mark.parametrize(("shape", "axis"), [((5, 3), 0), ((2, 100, 3), 1), ((3000,), -1)])
def test_cumsum_and_its_gradient(shape, axis):
    assert_matches_torch(lambda x: ops.cumsum(x, axis), lambda x: x.cumsum(axis), normal(*shape))


def test_a_later_nan_leaves_earlier_sums_alone():
    x = np.ones(100)
    x[70], x[80] = np.inf, np.nan
    np.testing.assert_array_equal(run(ops.cumsum, x)[0], x.cumsum())


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "int8", "uint16", "bool"])
def test_argsort_is_stable(dtype):
    argsort = for_any_length(ops.argsort, dtype)
    for length in LENGTHS:
        x = awkward(dtype, length)
        expected = x.argsort(-1, kind="stable")
        np.testing.assert_array_equal(argsort(x), expected)
        np.testing.assert_array_equal(run(ops.argsort, x)[0], expected)


@pytest.mark.parametrize(("dtype", "bound"), [("float32", None), ("int64", 1000)])
def test_argsort_in_kernels(dtype, bound):
    argsort = for_any_length(lambda x: ops.argsort(x, bound=bound), dtype, "cpu")
    for length in (*LENGTHS, 70_000):
        x = awkward(dtype, length) % bound if bound else awkward(dtype, length)
        np.testing.assert_array_equal(argsort(x), x.argsort(-1, kind="stable"))


@pytest.mark.parametrize("descending", [False, True])
def test_sort_and_its_gradient(descending):
    assert_matches_torch(
        lambda x: ops.sort(x, 0, descending),
        lambda x: torch.sort(x, dim=0, descending=descending, stable=True).values,
        normal(20, 3).round(),
    )
