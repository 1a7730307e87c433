"""Operators that draw random numbers: from the same laws as torch's, but not the same numbers."""

from __future__ import annotations

import math

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import direct, rule
from pullback.ir import Operand, Size, Tensor, TensorType
from pullback.ir.errors import ArgumentError
from pullback.ir.types import widened
from pullback.ops import distributions
from pullback.ops.pointwise import with_gradient_of


@rule("dropout")
def _dropout(key: Tensor, out: TensorType, x: Tensor, rate: float, training: bool) -> Tensor | None:
    return ops.dropout(x, key, rate) if training and rate else None


@rule("rand rand_like")
def _rand(key: Tensor, out: TensorType, *_: object) -> Tensor:
    return ops.random_uniform(key, out.shape, out.dtype)


@rule("randn randn_like")
def _randn(key: Tensor, out: TensorType, *_: object) -> Tensor:
    return ops.random_normal(key, out.shape, out.dtype)


@rule("uniform")
def _uniform(key: Tensor, out: TensorType, x: Tensor, low: float, high: float, _: None) -> Tensor:
    y = low + (high - low) * ops.random_uniform(key, out.shape, widened(out.dtype))
    y = y.astype(out.dtype)
    return ops.where(y < high, y, low)  # As in torch, a draw that rounds to the bound wraps around.


rule("normal")(lambda key, out, x, mean, std, _: mean + std * _randn(key, out))


@rule("normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor normal.float_float")
def _normal_about(key: Tensor, out: TensorType, mean: Operand, std: Operand, *_: object) -> Tensor:
    """Unlike `rsample`, torch.normal passes no gradient."""
    return ops.stop_gradient(_randn(key, out) * std + mean)


@rule("exponential")
def _exponential(key: Tensor, out: TensorType, x: Tensor, rate: float, _: None) -> Tensor:
    # In float64, a draw is as good as never zero, whose logarithm Gumbel noise would take.
    return (-ops.log1p(-ops.random_uniform(key, out.shape, "float64")) / rate).astype(out.dtype)


@rule("log_normal")
def _log_normal(
    key: Tensor, out: TensorType, x: Tensor, mean: float, std: float, _: None
) -> Tensor:
    return ops.exp(mean + std * _randn(key, out))


@rule("cauchy")
def _cauchy(
    key: Tensor, out: TensorType, x: Tensor, median: float, width: float, _: None
) -> Tensor:
    turn = math.pi * (ops.random_uniform(key, out.shape, "float64") - 0.5)
    return (median + width * ops.sin(turn) / ops.cos(turn)).astype(out.dtype)


@rule("geometric")
def _geometric(key: Tensor, out: TensorType, x: Tensor, chance: float, _: None) -> Tensor:
    if not 0 < chance < 1:
        raise ArgumentError(f"geometric: expected p in (0, 1), got {chance}")
    waits = ops.log1p(-ops.random_uniform(key, out.shape, "float64")) / math.log1p(-chance)
    return (ops.floor(waits) + 1).astype(out.dtype)


@rule("poisson")
def _poisson(key: Tensor, out: TensorType, rate: Tensor, _: None) -> Tensor:
    rate = ops.check(rate, rate >= 0, "poisson: expected a rate ≥ 0")
    # A gradient of zero is not none: an optimizer still decays the weights behind it.
    return with_gradient_of(distributions.random_poisson(key, rate), rate * 0)


rule("binomial")(lambda key, out, n, p, _: distributions.random_binomial(key, n, p))
rule("_standard_gamma")(lambda key, out, a, _: ops.random_gamma(key, a))
rule("_sample_dirichlet")(lambda key, out, a, _: distributions.random_dirichlet(key, a))
direct("_standard_gamma_grad", distributions.gamma_slope)
direct("_dirichlet_grad", distributions.dirichlet_slope)


@rule("randint.low")
def _randint(key: Tensor, out: TensorType, low: Size, high: Size, *_: object) -> Tensor:
    if isinstance(count := high - low, int) and count < 1:
        raise ArgumentError(f"randint: expected low < high, got {low} and {high}")
    return ((ops.random_bits(key, out.shape) % count).astype("int64") + low).astype(out.dtype)


@rule("bernoulli.p bernoulli.float bernoulli.Tensor")
def _bernoulli(key: Tensor, out: TensorType, x: Tensor, chance: Operand, _: None) -> Tensor:
    if not (isinstance(chance, int | float) and 0 <= chance <= 1):
        chance = ops.as_tensor(chance)
        chance = ops.check(chance, (chance >= 0) & (chance <= 1), "bernoulli: expected p in [0, 1]")
    return (ops.random_uniform(key, out.shape) < chance).astype(out.dtype)


rule("bernoulli")(lambda key, out, chance, _: _bernoulli(key, out, chance, chance, None))
rule("randint")(lambda key, out, high, *_: _randint(key, out, 0, high))
rule("randint_like")(lambda key, out, x, high, *_: _randint(key, out, 0, high))
rule("randint_like.low_dtype")(lambda key, out, x, low, high, *_: _randint(key, out, low, high))


@rule("randperm")
def _randperm(key: Tensor, out: TensorType, *_: object) -> Tensor:
    return ops.argsort(ops.random_bits(key, out.shape)).astype(out.dtype)


@rule("multinomial")
def _multinomial(
    key: Tensor, out: TensorType, weights: Tensor, count: Size, replaces: bool, _: None
) -> Tensor:
    """Of exponential clocks that run at the weights' rates, each rings first with its share."""
    is_fair = (weights >= 0) & (weights < math.inf) & (weights.sum(-1, keepdims=True) > 0)
    rates = ops.check(weights, is_fair, "multinomial: expected finite weights ≥ 0, not all zero")
    shape = (*out.shape, weights.shape[-1]) if replaces else weights.shape
    waits = -ops.log1p(-ops.random_uniform(key, shape, "float64"))
    if replaces or count == 1:
        return ops.argmax(rates[..., None, :] / waits.reshape(out.shape, shape[-1]), -1)
    return ops.argsort(rates / waits, -1, descending=True)[..., :count]
