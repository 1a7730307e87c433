"""torch.distributions in a step: densities, entropies and divergences, and draws with gradients."""

import contextlib

import pytest
import torch
from eager_training import Formula, assert_close, normal, weight
from torch import distributions as D

import pullback as pb


def positive(x):
    return x.exp() + 0.3


def factor(x):
    return x[:3].tril(-1) + positive(x[3]).diag()


def covariance(x):
    return factor(x) @ factor(x).T


# From a matrix [5, 3] of free numbers.
FAMILIES = {
    "Beta": lambda x: D.Beta(*positive(x[:2])),
    "Cauchy": lambda x: D.Cauchy(x[0], positive(x[1]), validate_args=False),
    "Gamma": lambda x: D.Gamma(*positive(x[:2]), validate_args=False),
    "MultivariateNormal": lambda x: D.MultivariateNormal(x[4], covariance(x)),
    "NegativeBinomial": lambda x: D.NegativeBinomial(positive(x[0]), None, x[1], False),
    "Normal": lambda x: D.Normal(x[0], positive(x[1]), validate_args=False),
}


def slow_but(*quick):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.slow) for x in FAMILIES]


def first_step(function, data):
    """`function(w, data)` and the gradient of its sum, from a step and from eager torch."""
    model = Formula(lambda m, x: function(m.w, x), w=weight(5, 3))
    model.w.data /= 2
    expected = model(data)
    start, (gradient,) = model.w.detach().clone(), torch.autograd.grad(expected.sum(), model.w)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1), (data, torch.zeros(len(data)))
    step = pb.train_step(model, lambda y, _: (y.sum(), y), optimizer, batch, target="reference")
    return (step(*batch)[1], start - model.w.detach()), (expected.detach(), gradient)


@pytest.mark.parametrize("name", slow_but("Gamma"))
def test_formulas(name):
    def formulas(w, data):
        p, q = FAMILIES[name](w), FAMILIES[name](w.flip(0) / 2)
        terms = [p.log_prob(data)]
        for formula in (p.entropy, lambda: D.kl_divergence(p, q), lambda: p.icdf(p.cdf(data))):
            with contextlib.suppress(NotImplementedError):
                terms.append(formula().nan_to_num(posinf=0))
        return torch.cat([y.flatten() for y in terms])

    torch.manual_seed(0)
    data = FAMILIES[name](normal(5, 3) / 2 - 1).sample((4,))
    # torch's own trigamma is good to only nine digits.
    torch.testing.assert_close(*first_step(formulas, data), rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("name", slow_but("Gamma"))
def test_draws_and_their_gradients(name):
    def mean_of_draws(w, _):
        p = FAMILIES[name](w)
        draws = p.rsample((3000,)) if p.has_rsample else p.sample((3000,)) + 0 * w.sum()
        means = draws.to(w.dtype).atan().mean(0).flatten()
        return means * torch.arange(1, len(means) + 1).cos()

    torch.manual_seed(0)
    torch.testing.assert_close(*first_step(mean_of_draws, torch.zeros(2)), rtol=0.1, atol=0.06)


def test_a_hidden_write_keeps_the_gradient():
    def clamped(w, _):
        y = w * 3
        y.detach().clamp_(min=0)
        with torch.no_grad():
            y[0] += 1
        return y * y

    assert_close(*first_step(clamped, torch.zeros(2)))


def test_a_write_that_autograd_misses_is_refused():
    def clamped(w, _):
        y = w.exp()
        y.data.clamp_(min=1)
        return y

    with pytest.raises(pb.PullbackError, match=r"through detach|\.data"):
        first_step(clamped, torch.zeros(2))
