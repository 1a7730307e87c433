"""Compiling a whole training step."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pullback.compiler.torch.capture import LossFunction
from pullback.compiler.torch.step import TrainStep
from pullback.ir.errors import UnsupportedError

__all__ = ["TrainStep", "train_step"]


def train_step(
    model: torch.nn.Module,
    loss_fn: LossFunction,
    optimizer: torch.optim.Optimizer,
    example_batch: Sequence[torch.Tensor],
    privacy: object = None,
    target: str = "cpu",
    clip_grad_norm: float | None = None,
    process_group: object = None,
) -> TrainStep:
    """Compile `loss_fn(model(*inputs), target)`, its backward pass and the optimizer's update.

        step = pullback.train_step(model, F.cross_entropy, optimizer, (x, y))
        for x, y in loader:
            loss = step(x, y)

    The example batch is the model's inputs followed by the target. Only its shapes, dtypes and
    strides matter, and its first axis may have any size later.
    """
    options = {"privacy": privacy, "clip_grad_norm": clip_grad_norm, "process_group": process_group}
    for name, value in options.items():
        if value is not None:
            raise UnsupportedError(
                f"train_step: {name} is not supported; expected None, got {value}"
            )
    return TrainStep(model, loss_fn, optimizer, example_batch, target)
