"""Compiling a whole training step."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch

from pullback import saving
from pullback.backends.cpu.tools import profiling
from pullback.backends.runtime.files import AnyPath
from pullback.compiler.frontends.torch.capture import LossFunction, Objective
from pullback.compiler.training.privacy import require_count
from pullback.ir.errors import ArgumentError, UnsupportedError
from pullback.ir.stage import Options, Precision
from pullback.privacy import Privacy, epsilon
from pullback.torch import step
from pullback.torch.accumulation import Group, group_to_use
from pullback.torch.noise import Noise

__all__ = ["TrainStep", "train_step"]


class TrainStep(step.TrainStep):
    def profile(self, *batch: Any, runs: int = 5, rows: int | None = None) -> str:
        """The median time of each kernel, slowest first, with the modules that it came from.

        It runs on the latest batch unless given one, and changes neither model nor optimizer.
        """
        if runs < 1:
            raise ArgumentError(f"profile: expected at least one run, got {runs}")
        run = self.rehearsal(*batch)
        with profiling.profile() as kernels:
            for _ in range(runs):
                run()
        if not kernels.medians():
            raise UnsupportedError(f"profile: expected a cpu target, got {self.target}")
        return kernels.table(rows)

    def save(self, path: AnyPath, target: str | None = None) -> None:
        """Write a `.pbk` file for `load`, with the model's and the optimizer's present state."""
        saving.save(self._blueprint(), path, target or self.target)

    def emit_c(self, folder: AnyPath, name: str = "model", target: str | None = None) -> None:
        """Write the same as a C library, its header and a file of weights."""
        saving.emit_c(self._blueprint(), folder, name, target or self.target)

    def epsilon(self, delta: float) -> float:
        """The ε for which the steps so far are (ε, δ)-differentially private."""
        return epsilon(self._private("epsilon").privacy, self.private_steps, delta)

    @property
    def private_steps(self) -> int:
        """How many steps `epsilon` accounts for. Set it when resuming from a checkpoint."""
        return int(self._private("private_steps").steps)

    @private_steps.setter
    def private_steps(self, count: int) -> None:
        self._private("private_steps").steps.fill_(require_count("private_steps", count))

    def _private(self, user: str) -> Noise:
        if self._noise is None:
            raise ArgumentError(f"{user}: expected a step that was given privacy, got privacy=None")
        return self._noise


def train_step(
    model: torch.nn.Module,
    loss_fn: LossFunction,
    optimizer: torch.optim.Optimizer,
    example_batch: Sequence[Any],
    privacy: Privacy | None = None,
    target: str | None = None,
    clip_grad_norm: float | None = None,
    process_group: Group = None,
    *,
    precision: Precision = "fast",
    tune: bool = False,
) -> TrainStep:
    """Compile `loss_fn(model(*inputs), target)`, its backward pass and the optimizer's update.

        step = pullback.train_step(model, F.cross_entropy, optimizer, (x, y))
        for x, y in loader:
            loss = step(x, y)

    The example batch is the model's inputs followed by the target. Its values do not matter, and
    its first axis may have any size later. Inputs may be nested, and a last input that is a dict
    of the model's parameter names is passed as keywords. `target` defaults to the model's device.

    `clip_grad_norm` limits the joint norm of the optimizer's gradients. Once torch.distributed is
    initialised, gradients are averaged over `process_group`, by default over all processes, and
    each process starts from the first one's weights.

    With `privacy`, the step is differentially private, and a batch may be empty. `precision` and
    `tune` are as in `compile`.
    """
    if privacy is not None and not isinstance(privacy, Privacy):
        raise ArgumentError(f"privacy: expected a pullback.Privacy or None, got {privacy!r}")
    if clip_grad_norm is not None and not (isinstance(clip_grad_norm, Real) and clip_grad_norm > 0):
        raise ArgumentError(f"clip_grad_norm: expected a positive number, got {clip_grad_norm!r}")
    objective, options = Objective(model, loss_fn), Options(precision, tune)
    recipe = step.Recipe(objective, optimizer, target, clip_grad_norm, privacy, options)
    return TrainStep(recipe, example_batch, group_to_use(process_group))
