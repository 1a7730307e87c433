"""A torch model's gradients, or its whole training step, as one ONNX graph."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import torch

from pullback.compiler.export.standard import DEFAULT_OPSET
from pullback.compiler.frontends.torch.capture import LossFunction, Objective
from pullback.compiler.jit.dynamic_axes import DynamicAxes
from pullback.compiler.training.privacy import Privacy
from pullback.compiler.training.step import StepConfig
from pullback.ir.errors import ArgumentError
from pullback.onnx.from_torch import export_torch
from pullback.torch.optimizer import require_compilable


def export_gradient(
    model: torch.nn.Module,
    loss_fn: LossFunction,
    batch: Sequence[Any],
    path: str | os.PathLike[str],
    *,
    wrt: Sequence[str] | None = None,
    per_example: bool = False,
    privacy: Privacy | None = None,
    dynamic_axes: DynamicAxes | None = None,
    fixed_sizes: bool = False,
    opset: int = DEFAULT_OPSET,
    check: bool = True,
) -> None:
    """Write the ONNX graph of `loss_fn(model(*batch[:-1]), batch[-1])` and its gradients.

    The graph takes the batch, in order, at any size, and then `random_key` if it draws random
    numbers. It holds the parameters as initializers that a caller may override, and returns `loss`
    and `<name>_grad` for each name in `wrt`: parameters, or inputs such as `input`. The default is
    every parameter that is not frozen. The model is exported in its present mode, and not changed.

    `dynamic_axes` lets other axes than the first vary, as in `train_step`. With `fixed_sizes` none
    does, which suits more runtimes. Extra results of the loss function come last, under names such
    as `extras.accuracy`.

    With `per_example`, each gradient has a leading axis for the examples. With `privacy` they are
    clipped, summed, noised and divided as `Privacy` says, and `random_key` takes the seed's place.
    The key's other 192 bits are the input `random_key_rest`, which each export draws a default for.

    Unless `check` is false, the graph first runs in onnxruntime on `batch`, and is written only if
    it matches torch's autograd.
    """
    if per_example and privacy is not None:
        raise ArgumentError("export_gradient: expected per_example or privacy, got both")
    objective, config = Objective(model, loss_fn), StepConfig(privacy)
    export_torch(
        objective,
        None,
        batch,
        path,
        config,
        dynamic_axes,
        fixed_sizes,
        opset,
        check,
        wrt,
        per_example,
    )


def export_step(
    model: torch.nn.Module,
    loss_fn: LossFunction,
    optimizer: torch.optim.Optimizer,
    batch: Sequence[Any],
    path: str | os.PathLike[str],
    *,
    privacy: Privacy | None = None,
    clip_grad_norm: float | None = None,
    loss_scaling: bool = True,
    dynamic_axes: DynamicAxes | None = None,
    fixed_sizes: bool = False,
    opset: int = DEFAULT_OPSET,
    check: bool = True,
) -> None:
    """Write the ONNX graph of what `train_step` does with these arguments.

    It returns `loss`, and `<name>_next` for each parameter, buffer and tensor of the optimizer's
    state that a step changes. Feed those back as `<name>`; their present values are the defaults.
    So are those of hyperparameters, such as `group_0.lr`. The rest is as in `export_gradient`.
    """
    config = StepConfig(privacy, clip_grad_norm, loss_scaling=loss_scaling)
    require_compilable(optimizer)
    objective = Objective(model, loss_fn)
    export_torch(objective, optimizer, batch, path, config, dynamic_axes, fixed_sizes, opset, check)
