"""Losses. aten numbers the reductions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import rule
from pullback.ir import Tensor, TensorType
from pullback.ops.loss import reduce_losses

_REDUCTIONS = ("none", "mean", "sum")


def _loss(overloads: str, function: Callable[..., Tensor], reduction: int) -> None:
    """`reduction` is the position of that argument."""

    @rule(overloads)
    def _(out: TensorType, *arguments: Any) -> Tensor:
        named = [_REDUCTIONS[x] if i == reduction else x for i, x in enumerate(arguments)]
        return function(*named).astype(out.dtype)


def _smooth_l1(x: Tensor, target: Tensor, reduction: str, beta: float) -> Tensor:
    if beta == 0:
        return ops.l1_loss(x, target, reduction)
    return ops.huber_loss(x, target, reduction, beta) / beta


_loss("cross_entropy_loss", ops.cross_entropy, 3)
_loss("nll_loss nll_loss_nd", ops.nll_loss, 3)
_loss("mse_loss", ops.mse_loss, 2)
_loss("l1_loss", ops.l1_loss, 2)
_loss("huber_loss", ops.huber_loss, 2)
_loss("smooth_l1_loss", _smooth_l1, 2)
_loss("soft_margin_loss", lambda x, y, how: reduce_losses(-ops.log_sigmoid(x * y), how), 2)
_loss("binary_cross_entropy", ops.binary_cross_entropy, 3)
_loss(
    "binary_cross_entropy_with_logits",
    lambda x, y, weight, pos, how: ops.binary_cross_entropy_with_logits(x, y, weight, how, pos),
    4,
)
