"""Losses. aten numbers the reductions."""

from __future__ import annotations

from typing import Any

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import rule
from pullback.ir import Tensor, TensorType
from pullback.ops.loss import reduce_losses

_REDUCTIONS = ("none", "mean", "sum")


@rule("cross_entropy_loss")
def _cross_entropy(
    out: TensorType, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, *rest: Any
) -> Tensor:
    return ops.cross_entropy(x, target, weight, _REDUCTIONS[reduction], *rest)


@rule("nll_loss nll_loss_nd")
def _nll(
    out: TensorType, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Tensor:
    return ops.nll_loss(x, target, weight, _REDUCTIONS[reduction], ignored)


@rule("mse_loss")
def _mse(out: TensorType, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return ops.mse_loss(x, target, _REDUCTIONS[reduction])


@rule("l1_loss")
def _l1(out: TensorType, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return ops.l1_loss(x, target, _REDUCTIONS[reduction])


@rule("huber_loss")
def _huber(out: TensorType, x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    return ops.huber_loss(x, target, _REDUCTIONS[reduction], delta)


@rule("smooth_l1_loss")
def _smooth_l1(out: TensorType, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    if beta == 0:
        return _l1(out, x, target, reduction)
    return _huber(out, x, target, reduction, beta) / beta


@rule("binary_cross_entropy")
def _bce(out: TensorType, x: Tensor, y: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    return ops.binary_cross_entropy(x, y, weight, _REDUCTIONS[reduction])


@rule("binary_cross_entropy_with_logits")
def _bce_with_logits(out: TensorType, *arguments: Any) -> Tensor:
    x, target, weight, pos_weight, reduction = arguments
    losses = ops.binary_cross_entropy_with_logits(
        x, target, weight, _REDUCTIONS[reduction], pos_weight
    )
    return losses.astype(out.dtype)


@rule("soft_margin_loss")
def _soft_margin(out: TensorType, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return reduce_losses(-ops.log_sigmoid(x * target), _REDUCTIONS[reduction])
