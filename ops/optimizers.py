"""Optimizers. Each update is one pointwise chain, so it can be the epilogue of its gradient.

Hyperparameters are scalar tensors: a scheduler changes their values, and never the graph.
"""

from __future__ import annotations

from pullback.ir import Operand, Tensor, as_tensor
from pullback.ops.pointwise import where


def sgd(
    parameter: Tensor,
    gradient: Tensor,
    velocity: Tensor | None,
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

    Without a velocity there is no momentum. At a parameter's first step the old velocity is
    ignored, and the new one is the undamped gradient.
    """
    lr, weight_decay, momentum, dampening = (
        as_tensor(value, parameter.dtype) for value in (lr, weight_decay, momentum, dampening)
    )
    direction = (-gradient if maximize else gradient) + weight_decay * parameter
    if velocity is not None:
        velocity = where(is_first, direction, momentum * velocity + (1 - dampening) * direction)
        direction = direction + momentum * velocity if nesterov else velocity
    return parameter - lr * direction, velocity
