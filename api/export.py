"""A torch model's gradients, or its whole training step, as one ONNX graph."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import torch

from pullback.compiler.onnx.from_torch import TorchModel
from pullback.compiler.onnx.standard import DEFAULT_OPSET
from pullback.compiler.torch.capture import LossFunction, Objective


def export_gradient(
    model: torch.nn.Module,
    loss_fn: LossFunction,
    batch: Sequence[Any],
    path: str | os.PathLike[str],
    *,
    wrt: Sequence[str] | None = None,
    opset: int = DEFAULT_OPSET,
    check: bool = True,
) -> None:
    """Write the ONNX graph of `loss_fn(model(*batch[:-1]), batch[-1])` and its gradients.

    The graph takes the batch, in order, at any size, and then `random_key` if it draws random
    numbers. It holds the parameters as initializers that a caller may override, and returns `loss`
    and `<name>_grad` for each name in `wrt`: parameters, or inputs such as `input`. The default is
    every parameter that is not frozen. The model is exported in its present mode, and not changed.

    Unless `check` is false, the graph first runs in onnxruntime on `batch`, and is written only if
    it matches torch's autograd.
    """
    source = TorchModel(Objective(model, loss_fn), batch)
    source.write(source.gradients(wrt), path, check, opset)


def export_step(
    model: torch.nn.Module,
    loss_fn: LossFunction,
    optimizer: torch.optim.Optimizer,
    batch: Sequence[Any],
    path: str | os.PathLike[str],
    *,
    clip_grad_norm: float | None = None,
    opset: int = DEFAULT_OPSET,
    check: bool = True,
) -> None:
    """Write the ONNX graph of what `train_step` does with these arguments.

    It returns `loss`, and `<name>_next` for each parameter, buffer and tensor of the optimizer's
    state that a step changes. Feed those back as `<name>`; their present values are the defaults.
    So are those of hyperparameters, such as `group_0.lr`. The rest is as in `export_gradient`.
    """
    source = TorchModel(Objective(model, loss_fn), batch)
    source.write(source.step(optimizer, clip_grad_norm), path, check, opset)
