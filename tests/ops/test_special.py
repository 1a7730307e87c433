"""Special functions and the gamma and beta distributions, against scipy and torch."""

import numpy as np
import pytest
import torch
from against_torch import assert_matches_torch
from differences import check_derivatives, run
from scipy import special, stats

from pullback import ops
from pullback.ops import distributions

RNG = np.random.default_rng(0)
WIDE = np.concatenate([RNG.normal(size=300) * 8, 10 ** RNG.uniform(-30, 30, 100)])
UNIT = np.concatenate([RNG.uniform(-1, 1, 200), 10 ** RNG.uniform(-37, 0, 100)])
UNIT = np.concatenate([UNIT, 1 - 10 ** RNG.uniform(-16, 0, 100)])
EDGES = np.array([0, 1, -1, 2, -2, 0.5, np.inf, -np.inf, np.nan])
KEY = np.array(3)
NAMES = [name for name in ops.special.__all__ if name != "polygamma"]


def namesake(module, name):
    return getattr(module, "gammaln" if name == "lgamma" else name)


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 2e-7), ("float64", 1e-12)])
@pytest.mark.parametrize("name", NAMES)
def test_values_far_into_the_tails(name, dtype, rtol):
    x = (UNIT if name in ("erfinv", "ndtri") else WIDE).astype(dtype)
    (found,) = run(getattr(ops, name), np.concatenate([x, EDGES.astype(dtype)]))
    with np.errstate(over="ignore"):
        expected = namesake(special, name)(x.astype(float)).astype(dtype)
    # These two have roots, near which only the absolute error is small.
    atol = 1e-14 if name in ("lgamma", "digamma") else np.finfo(dtype).tiny
    np.testing.assert_allclose(found[: len(x)], expected, rtol, atol, strict=True)
    at_edges = namesake(torch.special, name)(torch.tensor(EDGES))
    np.testing.assert_allclose(found[len(x) :], at_edges, rtol)


@pytest.mark.parametrize("name", NAMES)
def test_two_derivatives(name):
    x = [0.03, 0.5, 0.9] if name in ("erfinv", "ndtri") else [-2.6, -0.4, 0.3, 1, 2, 3.5]
    check_derivatives(getattr(ops, name), [np.array(x)])


@pytest.mark.parametrize("order", [1, 2, 5])
def test_polygamma(order):
    (found,) = run(lambda x: ops.polygamma(order, x), WIDE)
    np.testing.assert_allclose(found, special.polygamma(order, WIDE), rtol=1e-11)


@pytest.mark.slow
def test_compiled_code_agrees():
    def formula(module):
        return lambda x: module.log_ndtr(-40 * x) * module.i1e(30 * x) + module.erfinv(x)

    x = np.linspace(-0.99, 0.99, 37)
    assert_matches_torch(formula(ops), formula(torch.special), x, target="cpu")


def test_incomplete_gamma_at_any_concentration():
    a = 10 ** RNG.uniform(-3, 4, 400)
    x = np.concatenate([RNG.gamma(a[:200]), 10 ** RNG.uniform(-4, 3, 200)])
    lower, upper = run(lambda a, x: (ops.gammainc(a, x), ops.gammaincc(a, x)), a, x)
    np.testing.assert_allclose(lower, special.gammainc(a, x), rtol=1e-9, atol=1e-290)
    np.testing.assert_allclose(upper, special.gammaincc(a, x), rtol=1e-9, atol=1e-290)
    check_derivatives(ops.gammainc, [np.array([0.3, 2, 9]), np.array([0.7, 5, 8.0])])
    a, x = np.meshgrid(EDGES[:-1], EDGES[:-1])
    expected = torch.igamma(torch.tensor(a), torch.tensor(x))
    np.testing.assert_allclose(run(ops.gammainc, a, x)[0], expected, rtol=1e-12)


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 1e-4), ("float64", 1e-6)])
def test_a_draw_moves_with_its_quantile(dtype, rtol):
    (a, b), chance = 10 ** RNG.uniform(-0.5, 3, (2, 300)), RNG.uniform(0.01, 0.9, 300)
    for quantile, slope in (
        (special.gammaincinv, lambda x, a, _: distributions.gamma_slope(a, x)),
        (
            lambda a, chance: special.betaincinv(a, b, chance),
            lambda x, a, total: (1 - x) * distributions.dirichlet_slope(x, a, total),
        ),
    ):
        x = quantile(a, chance)
        expected = (quantile(a * 1.0001, chance) - quantile(a * 0.9999, chance)) / (2e-4 * a)
        (found,) = run(slope, *(y.astype(dtype) for y in (x, a, a + b)))
        is_resolved = abs(1 - x) > 1e-2
        np.testing.assert_allclose(found[is_resolved], expected[is_resolved], rtol)


@pytest.mark.parametrize("concentration", [0.2, 1, 3, 1e4])
def test_gamma_draws(concentration):
    (draws,) = run(ops.random_gamma, KEY, np.full(5000, concentration, "float32"))
    assert stats.kstest(draws, stats.gamma(concentration).cdf).pvalue > 0.01


def test_counts_are_the_quantiles_of_their_uniform_draws():
    def draws(key, rate, trials, success):
        return (
            ops.random_uniform(key, rate.shape, "float64"),
            distributions.random_poisson(key, rate),
            distributions.random_binomial(key, trials, success),
        )

    rate, success = 10 ** RNG.uniform(-3, 6, 500), special.expit(RNG.normal(size=500) * 5)
    trials = np.floor(10 ** RNG.uniform(-1, 6, 500))
    chance, poisson, binomial = run(draws, KEY, rate, trials, success)
    np.testing.assert_array_equal(poisson, stats.poisson.ppf(chance, rate))
    np.testing.assert_array_equal(binomial, stats.binom.ppf(chance, trials, success))
