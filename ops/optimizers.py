"""Optimizers. Each update is one pointwise chain, so it can be the epilogue of its gradient.

Hyperparameters are scalar tensors: a scheduler changes their values, and never the graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from pullback.ir import Operand, Tensor, as_tensor
from pullback.ir.types import FLOAT64, widened
from pullback.ops.halves import update_in_float32
from pullback.ops.pointwise import add, lerp, maximum, minimum, rsqrt, sqrt, where

__all__ = ["adagrad", "adam", "clip_by_global_norm", "sgd"]


@update_in_float32
def sgd(
    parameter: Tensor,
    gradient: Tensor,
    velocity: Tensor | None = None,
    *,
    lr: Operand,
    weight_decay: Operand = 0.0,
    momentum: Operand = 0.0,
    dampening: Operand = 0.0,
    is_first: Operand = False,
    nesterov: bool = False,
    maximize: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The new parameter and velocity, as `torch.optim.SGD` computes them.

    Without a velocity there is no momentum, and without momentum the velocity is left alone. At a
    parameter's first step the old velocity is ignored, and the new one is the undamped gradient.
    """
    lr, momentum, dampening = (as_tensor(x, parameter.dtype) for x in (lr, momentum, dampening))
    gradient = with_decay(-gradient if maximize else gradient, parameter, weight_decay)
    if velocity is None:
        return parameter - lr * gradient, None
    moving = where(is_first, gradient, momentum * velocity + (1 - dampening) * gradient)
    direction = where(momentum == 0, gradient, gradient + momentum * moving if nesterov else moving)
    return parameter - lr * direction, where(momentum == 0, velocity, moving)


@update_in_float32
def adam(
    parameter: Tensor,
    gradient: Tensor,
    step: Tensor,
    mean: Tensor,
    square: Tensor,
    peak: Tensor | None = None,
    *,
    lr: Operand,
    beta1: Operand = 0.9,
    beta2: Operand = 0.999,
    eps: Operand = 1e-8,
    weight_decay: Operand = 0.0,
    decoupled: bool = False,
    maximize: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """The new parameter, count of steps and moments, as `torch.optim.Adam` computes them.

    Decoupled weight decay makes it AdamW. With a `peak` of the second moment it is AMSGrad.
    """

    def narrow(x: Tensor) -> Tensor:
        return x.astype(parameter.dtype)

    # 1 − β loses most of its digits in float32.
    lr, beta1, beta2, eps, weight_decay, count = (
        as_tensor(value, FLOAT64) for value in (lr, beta1, beta2, eps, weight_decay, step + 1)
    )
    gradient = -gradient if maximize else gradient
    if decoupled:
        parameter = parameter * narrow(1 - lr * weight_decay)
    else:
        gradient = with_decay(gradient, parameter, weight_decay)
    mean = lerp(mean, gradient, narrow(1 - beta1))
    square = narrow(beta2) * square + narrow(1 - beta2) * gradient * gradient
    peak = None if peak is None else maximum(peak, square)
    spread = sqrt(square if peak is None else peak) * narrow(rsqrt(1 - beta2**count)) + narrow(eps)
    moved = parameter - narrow(lr / (1 - beta1**count)) * mean / spread
    return moved, step + 1, mean, square, peak


@update_in_float32
def adagrad(
    parameter: Tensor,
    gradient: Tensor,
    step: Tensor,
    squares: Tensor,
    *,
    lr: Operand,
    lr_decay: Operand = 0.0,
    eps: Operand = 1e-10,
    weight_decay: Operand = 0.0,
    maximize: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The new parameter, count of steps and sum of squares, as `torch.optim.Adagrad` has them."""
    lr, lr_decay, eps = (as_tensor(x, parameter.dtype) for x in (lr, lr_decay, eps))
    gradient = with_decay(-gradient if maximize else gradient, parameter, weight_decay)
    squares = squares + gradient * gradient
    rate = lr / (1 + step.astype(lr.dtype) * lr_decay)
    return parameter - rate * gradient / (sqrt(squares) + eps), step + 1, squares


def with_decay(gradient: Tensor, parameter: Tensor, weight_decay: Operand) -> Tensor:
    """A decay of zero adds nothing, not even the NaN of 0·∞."""
    if isinstance(weight_decay, int | float) and weight_decay == 0:
        return gradient
    rate = as_tensor(weight_decay, parameter.dtype)
    return where(rate == 0, gradient, gradient + rate * parameter)


def clip_by_global_norm(gradients: Sequence[Tensor], limit: Operand) -> list[Tensor]:
    """Scale all alike, so that their joint norm is at most `limit`, as `clip_grad_norm_` does."""
    norm = sqrt(reduce(add, ((g.widened() ** 2).sum() for g in gradients)))
    factor = minimum(as_tensor(limit, norm.dtype) / (norm + 1e-6), 1)
    return [(g * factor.astype(widened(g.dtype))).astype(g.dtype) for g in gradients]
