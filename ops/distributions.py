"""The gamma and beta distributions: their tails, draws, and the gradients of draws.

A draw x keeps its quantile F(x) while a parameter a moves, so dx/da = −∂F/∂a / p(x). Both F and
∂F/∂a are integrals over a tail. One quadrature of fixed length serves for them at any parameters,
where series and continued fractions would take ever more terms as those grow.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from pullback.ir import Composite, Operand, Tensor, iota
from pullback.ir.tensor import broadcast, promote
from pullback.ir.types import finfo
from pullback.ops.halves import in_float32
from pullback.ops.indexing import gather_along
from pullback.ops.movement import arange
from pullback.ops.pointwise import (
    as_float64,
    clip,
    exp,
    expm1,
    floor,
    log,
    log1p,
    maximum,
    sqrt,
    stop_gradient,
    where,
)
from pullback.ops.random import derive_key, random_normal, random_uniform
from pullback.ops.reduction import argmax, softmax
from pullback.ops.scan import cumsum
from pullback.ops.special import digamma, lgamma, ndtri

__all__ = ["gammainc", "gammaincc", "random_gamma"]

# Each of Marsaglia and Tsang's proposals fails less than once in 20, so all do once in 3e10.
_PROPOSALS = 8
# A count lies within so many of its estimate from the normal quantile.
_REACH = 16


class _Tail(NamedTuple):
    """From a point away from the mode, in log(x) or logit(x). The nodes are a last axis."""

    is_upper: Tensor
    shares: Tensor
    """The density at each node over that at the point, times the node's weight."""
    growth: Tensor
    """How much log(x) has grown there."""

    def slope(self, score: Tensor) -> Tensor:
        """Of that coordinate of a draw. `score` is ∂ log p / ∂a at the point."""
        total = (self.shares * (score.astype(self.shares.dtype)[..., None] + self.growth)).sum(-1)
        return where(self.is_upper, total, -total)


def _nodes(slope: Tensor, curvature: Tensor, last_slope: Tensor) -> tuple[Tensor, Tensor]:
    """Distances and weights for ∫₀^∞ exp(f), given f′ and f″ at 0 and −f′ far away.

    It is the trapezoidal rule in t, where a distance is `width · exp(t − exp(−t))`.
    """
    count, first, depth = (32, -2.8, 20) if slope.dtype == "float32" else (80, -3.6, 40)
    width = 1 / (1 + abs(slope) + sqrt(curvature))
    step = ((log(depth * maximum(1 / (width * last_slope), 1)) - first) / (count - 1))[..., None]
    t = first + step * arange(count, slope.dtype)
    distances = width[..., None] * exp(t - exp(-t))
    return stop_gradient(distances), stop_gradient(step * distances * (1 + exp(-t)))


def _gamma_tail(a: Tensor, x: Tensor) -> _Tail:
    is_upper = x > a + 1
    distances, weights = _nodes(x - a, x, where(is_upper, math.inf, a))
    growth = where(is_upper[..., None], distances, -distances)
    fall = a[..., None] * growth - x[..., None] * expm1(growth)
    return _Tail(is_upper, weights * exp(fall), growth)


def _beta_tail(a: Tensor, b: Tensor, x: Tensor) -> _Tail:
    total = a + b
    is_upper = x > (a + 1) / (total + 2)
    # The upper tail is the lower one of 1 − x, with a and b swapped.
    own, near = where(is_upper, b, a), where(is_upper, 1 - x, x)
    distances, weights = _nodes(a - total * x, total * x * (1 - x), own)
    shrink = log1p(near[..., None] * expm1(-distances))
    fall = -own[..., None] * distances - total[..., None] * shrink
    return _Tail(is_upper, weights * exp(fall), where(is_upper[..., None], 0, -distances) - shrink)


@in_float32
def gammainc(a: Operand, x: Operand) -> Tensor:
    """The gamma distribution's function at x: the regularised lower incomplete gamma function."""
    a, x = broadcast(*promote(a, x, to_float=True))
    return _gamma_mass(as_float64(a), as_float64(x), False).astype(x.dtype)


@in_float32
def gammaincc(a: Operand, x: Operand) -> Tensor:
    """`1 - gammainc(a, x)`, accurate where that is tiny."""
    a, x = broadcast(*promote(a, x, to_float=True))
    return _gamma_mass(as_float64(a), as_float64(x), True).astype(x.dtype)


@Composite
def _gamma_mass(a: Tensor, x: Tensor, is_above: bool) -> Tensor:
    tail = _gamma_tail(a, x)
    mass = exp(a * log(x) - x - lgamma(a)) * tail.shares.sum(-1)
    mass = where(tail.is_upper == is_above, mass, 1 - mass)
    mass = where(((a == 0) | (x == math.inf)) & (x > a), 1 - is_above, mass)
    mass = where(((x == 0) | (a == math.inf)) & (a > x), int(is_above), mass)
    return where((a < 0) | (x < 0), math.nan, mass)


@_gamma_mass.backward
def _by_density(grad: Tensor, a: Tensor, x: Tensor, is_above: bool) -> tuple[Tensor, Tensor]:
    by_x = (-grad if is_above else grad) * exp((a - 1) * log(x) - x - lgamma(a))
    return where((x == 0) | (x == math.inf), 0, -by_x * gamma_slope(a, x)), by_x


def gamma_slope(a: Tensor, x: Tensor) -> Tensor:
    """dx/da for a draw x from Gamma(a)."""
    score = log(as_float64(x)) - digamma(as_float64(a))
    return where(x == 0, 0, x * _gamma_tail(a, x).slope(score))


def dirichlet_slope(x: Tensor, a: Tensor, total: Tensor) -> Tensor:
    """dx/da / (1 − x) for a draw x from Beta(a, total − a)."""
    score = log(as_float64(x)) - digamma(as_float64(a)) + digamma(as_float64(total))
    # Beside a large a, the others may have been lost in the total's rounding.
    b = maximum(total - a, total * float(finfo(a.dtype).eps / 4))
    return where(x == 0, 0, x * _beta_tail(a, b, x).slope(score))


@in_float32
def random_gamma(key: Operand, concentration: Operand) -> Tensor:
    """A draw from the gamma distribution of rate 1 for each concentration, with its gradient."""
    (a,) = promote(concentration, to_float=True)
    x = maximum(exp(_log_gamma_draws(key, a)), float(finfo(a.dtype).tiny))
    return _following(a, stop_gradient(x))


@Composite
def _following(a: Tensor, draw: Tensor) -> Tensor:
    return draw


_following.backward(lambda grad, a, draw: (grad * gamma_slope(a, _following(a, draw)), None))


def random_dirichlet(key: Operand, a: Tensor) -> Tensor:
    """Along the last axis, without a gradient. No share is 0 or 1."""
    limits = finfo(a.dtype)
    shares = softmax(_log_gamma_draws(key, a))
    return stop_gradient(clip(shares, float(limits.tiny), float(1 - limits.epsneg)))


def _log_gamma_draws(key: Operand, a: Tensor) -> Tensor:
    """Marsaglia and Tsang's rejection method. Logarithms, since a small a makes draws underflow."""
    shape = (*a.shape, _PROPOSALS)
    d = where(a < 1, a + 2 / 3, a - 1 / 3)[..., None]
    z = random_normal(derive_key(key, 1), shape, a.dtype)
    log_v = 3 * log1p(z / sqrt(9 * d))  # NaN rejects.
    chance = random_uniform(derive_key(key, 2), shape, a.dtype)
    is_taken = log1p(-chance) < z * z / 2 + d * (log_v - expm1(log_v))
    first = gather_along(where(is_taken, log_v, 0), argmax(is_taken, -1, keepdims=True), -1)
    # Below 1, Gamma(a) is Gamma(a + 1) · U^(1/a).
    boost = log1p(-random_uniform(derive_key(key, 3), a.shape, a.dtype)) / a
    return (log(d) + first)[..., 0] + where(a < 1, where(a > 0, boost, -math.inf), 0)


def random_poisson(key: Operand, rate: Tensor) -> Tensor:
    mean = stop_gradient(as_float64(rate))
    chance, counts = _candidates(key, mean, mean)
    masses = exp(counts * log(mean)[..., None] - mean[..., None] - lgamma(counts + 1))
    found = _inverted(chance, counts, gammaincc(counts[..., 0], mean), masses)
    return where(mean == 0, 0, found).astype(rate.dtype)


def random_binomial(key: Operand, trials: Tensor, success: Tensor) -> Tensor:
    n, p = broadcast(*(stop_gradient(as_float64(x)) for x in (trials, success)))
    chance, counts = _candidates(key, n * p, n * p * (1 - p))
    rest, least = n[..., None] - counts, counts[..., 0]
    choices = lgamma(n + 1)[..., None] - lgamma(counts + 1) - lgamma(rest + 1)
    masses = exp(choices + counts * log(p)[..., None] + rest * log1p(-p)[..., None])
    # Fewer than k succeed if the k-th smallest of n uniform numbers, a beta draw, is above p.
    tail = _beta_tail(least, n + 1 - least, p)
    beyond = masses[..., 0] * least * (1 - p) * tail.shares.sum(-1)
    fewer = where(least == 0, 0, where(tail.is_upper, beyond, 1 - beyond))
    found = clip(_inverted(chance, counts, fewer, masses), 0, n)
    return where(p <= 0, 0, where(p >= 1, n, found)).astype(trials.dtype)


def _candidates(key: Operand, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """A uniform draw, and on a last axis the counts among which its quantile lies."""
    chance = random_uniform(key, mean.shape, "float64")
    least = maximum(floor(mean + sqrt(variance) * ndtri(chance)) - _REACH, 0)
    return chance, least[..., None] + iota(2 * _REACH)


def _inverted(chance: Tensor, counts: Tensor, fewer: Tensor, masses: Tensor) -> Tensor:
    """`fewer` is the mass below the first of the counts."""
    return counts[..., 0] + (fewer[..., None] + cumsum(masses) <= chance[..., None]).sum(-1)
