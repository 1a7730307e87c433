"""Normalisation, losses, and what draws random numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pullback import ops
from pullback.compiler.frontends.onnx.reading import dtype_of
from pullback.compiler.frontends.onnx.rules.agreement import aligned, resized, shaped
from pullback.compiler.frontends.onnx.rules.reduction import log_softmax, norm
from pullback.compiler.frontends.onnx.rules.site import Site
from pullback.compiler.frontends.onnx.rules.table import rule
from pullback.ir import DType, Shape, Tensor, full, sizes, types
from pullback.ops.normalization import batch_axes, standardize

# No class has this number, so it ignores none.
_NO_CLASS = -(2**62)


@rule("BatchNormalization", settings="mean variance")
def _batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
) -> list[Tensor]:
    """Before opset 14, a node trains if it has further outputs, and those are refused."""
    if not spatial:
        rows = x.reshape(x.shape[0], sizes.product(x.shape[1:]))
        cells = (v.reshape(v.size) for v in (scale, bias, mean, variance))
        return [_batch_normalization(rows, *cells, epsilon=epsilon, momentum=0)[0].reshape(x.shape)]
    x = resized(x, 1, scale.shape[0])
    scale, bias = scale.astype(x.dtype), bias.astype(x.dtype)
    if not training_mode:
        statistics = mean.astype(x.dtype), variance.astype(x.dtype)
        return [ops.batch_norm(x, scale, bias, epsilon, statistics)]
    running = [
        old * momentum + new.reshape(old.shape).astype(old.dtype) * (1 - momentum)
        for old, new in zip((mean, variance), ops.moments(x, batch_axes(x)), strict=True)
    ]
    return [ops.batch_norm(x, scale, bias, epsilon), *running]


@rule("InstanceNormalization")
def _instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    channels = int(scale.shape[0])
    return ops.group_norm(resized(x, 1, channels), channels, scale, bias, epsilon)


@rule("GroupNormalization", since=21)
def _group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int, stash_type: int
) -> Tensor:
    return ops.group_norm(resized(x, 1, scale.shape[0]), num_groups, scale, bias, epsilon)


@rule("LayerNormalization")
def _layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
) -> list[Tensor]:
    axes = tuple(range(types.normalize_axis(axis, x.ndim), x.ndim))
    y = ops.multiply(*aligned(standardize(x, axes, epsilon), scale))
    mean, variance = ops.moments(x, axes)
    saved = [
        moment.astype(dtype_of(stash_type)) for moment in (mean, ops.rsqrt(variance + epsilon))
    ]
    return [y if bias is None else ops.add(*aligned(y, bias)), *saved]


@rule("LpNormalization")
def _lp_normalization(x: Tensor, *, axis: int, p: int) -> Tensor:
    length = norm(x, [axis], p)
    return x / ops.where(length == 0, 1, length)


@rule("NegativeLogLikelihoodLoss", settings="weight")
def _negative_log_likelihood(
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str,
    ignore_index: int = _NO_CLASS,
) -> Tensor:
    target = shaped(target, (scores.shape[0], *scores.shape[2:]))
    return ops.nll_loss(scores, target, weight, reduction, ignore_index)


@rule("SoftmaxCrossEntropyLoss", settings="weight")
def _softmax_cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None = None, **options: Any
) -> list[Tensor]:
    scores = log_softmax(logits, 1)
    return [_negative_log_likelihood(scores, target, weight, **options), scores]


# Random numbers follow the graph's `random_key`. ONNX gives `seed` no generator to be the seed of.
@rule("Dropout", known="ratio training")
def _dropout(
    x: Tensor,
    ratio: float | None = None,
    training: bool = False,
    *,
    is_test: int = 1,
    seed: int = 0,
    site: Site,
) -> list[Tensor]:
    mask = full(x.shape, True)
    if (training or not is_test) and ratio != 0:
        factors = ops.dropout(ops.ones_like(x), site.draw(), 0.5 if ratio is None else ratio)
        x, mask = x * factors, factors != 0
    return [x, mask.astype(x.dtype) if site.opset < 10 else mask]


@rule("RandomUniform RandomUniformLike")
def _random_uniform(*like: Tensor, low: float, high: float, site: Site, **form: Any) -> Tensor:
    return low + (high - low) * ops.random_uniform(site.draw(), *_drawn_type(*like, **form))


@rule("RandomNormal RandomNormalLike")
def _random_normal(*like: Tensor, mean: float, scale: float, site: Site, **form: Any) -> Tensor:
    return mean + scale * ops.random_normal(site.draw(), *_drawn_type(*like, **form))


@rule("Bernoulli")
def _bernoulli(chance: Tensor, *, site: Site, **form: Any) -> Tensor:
    _, dtype = _drawn_type(chance, **form)
    return (ops.random_uniform(site.draw(), chance.shape, chance.dtype) < chance).astype(dtype)


def _drawn_type(
    like: Tensor | None = None, *, shape: Sequence[int] = (), dtype: int = 0, seed: float = 0
) -> tuple[Shape, DType]:
    like = ops.zeros(shape) if like is None else like
    return like.shape, dtype_of(dtype) if dtype else like.dtype
