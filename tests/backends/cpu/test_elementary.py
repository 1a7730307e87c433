"""The polynomials for float32, against the C library in float64."""

import math

import numpy as np
import pytest

import pullback as pb

EXACT = {"erf": np.vectorize(math.erf)}


@pytest.mark.parametrize("name", ["cos", "erf", "exp", "expm1", "log", "log1p", "sin", "tanh"])
def test_within_a_few_units_in_the_last_place(name):
    rng = np.random.default_rng(0)
    anywhere = rng.integers(2**32, size=200_000, dtype="uint32").view("float32")
    usual = [rng.uniform(-reach, reach, 100_000) for reach in (1, 5, 110)]
    edges = [
        0,
        -0.0,
        1,
        -1,
        np.inf,
        -np.inf,
        88.72,
        88.73,
        -103.9,
        1e-45,
        *np.arange(99) * np.pi / 2,
    ]
    with np.errstate(all="ignore"):
        x = np.concatenate([anywhere, *usual, edges]).astype("float32")
        exact = EXACT.get(name, getattr(np, name, None))(x.astype("float64"))
        rounded = exact.astype("float32")
    got, is_finite = pb.compile(getattr(pb.ops, name))(x), np.isfinite(rounded)
    np.testing.assert_array_equal(got[~is_finite], rounded[~is_finite])
    units = np.abs(got[is_finite] - exact[is_finite]) / np.spacing(np.abs(rounded[is_finite]))
    assert units.max() <= 4
