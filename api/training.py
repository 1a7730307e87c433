"""Compiling a whole training step."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from pullback import saving
from pullback.backends.cpu import profiling
from pullback.backends.runtime.files import AnyPath
from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.compiler.driver import collector_paused
from pullback.compiler.frontends.torch.batches import flatten_batch
from pullback.compiler.frontends.torch.capture import LossFunction, Objective
from pullback.compiler.jit.python.guards import liftable
from pullback.compiler.training.privacy import require_count
from pullback.compiler.training.step import MicroBatches, StepConfig
from pullback.ir.errors import ArgumentError, PullbackError, ShapeError, UnsupportedError
from pullback.ir.stage import Options, Precision
from pullback.privacy import Privacy, epsilon
from pullback.torch.accumulation import Accumulator, Group, copy_from_first_process, group_to_use
from pullback.torch.noise import Noise
from pullback.torch.step import Setup, Variant
from pullback.torch.tensors import Metadata, metadata_of, raise_if_out_of_memory

__all__ = ["TrainStep", "train_step"]

MOST_VARIANTS = 8


class TrainStep:
    """`loss = step(*inputs, target)` runs the forward pass, the backward pass and the update.

    It changes the model's and the optimizer's own tensors, and neither reads nor sets `.grad`.
    Keywords go to the model. Calls from several threads take turns. Once it has begun to change
    anything, Ctrl-C waits until it has finished.
    """

    @collector_paused()
    def __init__(self, setup: Setup, example_batch: Sequence[Any], group: Group) -> None:
        self._setup, self._noise = setup, setup.noise
        self._lock = threading.RLock()
        self._sums = Accumulator(group)
        self._variants: list[Variant] = []
        """One for each state that the model was seen in, such as eval mode; the latest first."""
        self._latest_metadata: Metadata | None = None
        variant, tensors = self._prepare(example_batch, {})
        if group is None:
            variant.compile_whole(tensors)
        else:
            variant.compile_split(tensors, self._sums, is_last=True)
            shared = [*setup.objective.parameters(), *setup.objective.buffers(), *variant.trained]
            copy_from_first_process(list(dict.fromkeys(shared)), group)

    def __call__(self, *batch: Any, **keywords: Any) -> torch.Tensor:
        """Returns the loss of the whole batch, micro-batches and other processes included."""
        with self._lock:
            try:
                if self._sums.is_empty and self._sums.group is None:
                    variant, tensors = self._prepare(batch, keywords)
                    return variant.run_whole(tensors)
                return self._join(batch, keywords)
            except BaseException as error:
                self._fail(error)

    def accumulate(self, *batch: Any, **keywords: Any) -> torch.Tensor:
        """Let a micro-batch join the next step's batch, and return its own loss."""
        with self._lock:
            try:
                variant, tensors, is_empty = self._prepare_part(batch, keywords)
                split = variant.compile_split(tensors, self._sums, is_last=False)
                if is_empty:
                    return split.loss_of_none(variant.arguments(split, tensors))
                with Uninterrupted():
                    variant.write(outputs := variant.accumulate(split, tensors, self._sums))
                    return outputs["loss"]
            except BaseException as error:
                self._fail(error)

    def explain(self) -> str:
        """The graph of the latest step, then its kernels, their schedules and its memory."""
        return "\n\n".join(stage.compiled.explain() for stage in self._variants[0].latest)

    @property
    def target(self) -> str:
        """What the latest step was compiled for."""
        return self._variants[0].latest[0].target

    def profile(self, *batch: Any, runs: int = 5, rows: int | None = None) -> str:
        """The median time of each kernel, slowest first, with the modules that it came from.

        It runs on the latest batch unless given one, and changes neither model nor optimizer.
        """
        if runs < 1:
            raise ArgumentError(f"profile: expected at least one run, got {runs}")
        variant, tensors = self._prepare(batch or self._latest_batch, {})
        run = variant.dry_run(tensors)
        with profiling.profile() as kernels:
            for _ in range(runs):
                run()
        if not kernels.medians():
            raise UnsupportedError(f"profile: expected a cpu target, got {self.target}")
        return kernels.table(rows)

    def save(self, path: AnyPath, target: str | None = None) -> None:
        """Write a `.pbk` file for `load`, with the model's and the optimizer's present state."""
        saving.save(self._module(), path, target or self.target)

    def emit_c(self, folder: AnyPath, name: str = "model", target: str | None = None) -> None:
        """Write the same as a C library, its header and a file of weights."""
        saving.emit_c(self._module(), folder, name, target or self.target)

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

    def _module(self) -> saving.Module:
        """Of the next step, for batches like the latest."""
        if not self._sums.is_empty:
            raise ArgumentError("expected to save between steps, got micro-batches that wait")
        variant, tensors = self._prepare(self._latest_batch, {})
        return variant.module(self._latest_batch, tensors)

    def _prepare(
        self, batch: Sequence[Any], keywords: dict[str, Any], may_be_empty: bool = False
    ) -> tuple[Variant, Sequence[torch.Tensor]]:
        batch = (*batch[:-1], keywords, *batch[-1:]) if keywords else batch
        metadata = metadata_of(batch)
        is_like_latest = metadata is not None and metadata == self._latest_metadata
        if is_like_latest and self._variants[0].is_valid(batch):
            self._latest_batch: Sequence[Any] = batch
            return self._variants[0], batch
        tensors, form = flatten_batch(batch, may_be_empty or self._noise is not None)
        for position, x in enumerate(tensors):
            if x.requires_grad:
                raise UnsupportedError(
                    f"batch[{position}] requires a gradient, which a step does not send back to "
                    "where the tensor came from; detach it"
                )
        variant = next((known for known in self._variants if known.suits(tensors, form)), None)
        if variant is None:
            varying = [x for known in self._variants for x in known.python.guards.varying()]
            variant = Variant(self._setup, batch, liftable(varying))
            variant.python.load(tensors)
        if self._variants[:1] != [variant]:
            others = [known for known in self._variants if known is not variant]
            self._variants = [variant, *others][:MOST_VARIANTS]
        self._latest_batch, self._latest_metadata = batch, metadata
        return variant, tensors

    def _prepare_part(
        self, batch: Sequence[Any], keywords: dict[str, Any]
    ) -> tuple[Variant, Sequence[torch.Tensor], bool]:
        """Also whether it is empty. It then adds nothing, and the latest batch stands in for it."""
        whole = (*batch[:-1], keywords, *batch[-1:]) if keywords else batch
        lengths = [len(x) for x in flatten_batch(whole, may_be_empty=True)[0] if x.ndim]
        is_empty = self._noise is None and lengths[0] == lengths[-1] == 0
        variant, tensors = self._prepare(self._latest_batch if is_empty else whole, {}, True)
        return variant, tensors, is_empty

    def _join(self, batch: Sequence[Any], keywords: dict[str, Any]) -> torch.Tensor:
        """A step on this batch, the micro-batches that wait, and those of the other processes."""
        sums = self._sums
        with sums.announcing_failure():
            variant, tensors, is_empty = self._prepare_part(batch, keywords)
            if is_empty and sums.is_empty:
                raise ShapeError(
                    "batch[0]: expected at least one example in this process, got none"
                )
            split = variant.compile_split(tensors, sums, is_last=True)
            sums.require_one_batch(split, None if is_empty else tensors)
        with Uninterrupted(), sums.undone_on_failure(self._setup.objective.buffers()):
            with sums.announcing_failure():
                outputs = None if is_empty else variant.accumulate(split, tensors, sums)
            loss = variant.apply(split, tensors, sums)
            if outputs is not None:
                variant.write(outputs)
            return loss

    def _fail(self, error: BaseException) -> NoReturn:
        """A private step drops its micro-batches. They would join the next draw, which may hold
        the same example, and that would move the sum by twice the bound.
        """
        if self._noise is not None and (count := self._sums.discard()):
            note = f"The private step has discarded its micro-batches, {count} in all."
            if isinstance(error, PullbackError) and len(error.args) == 1:
                error.args = (f"{error}\n{note}",)
            else:
                error.add_note(note)
        raise_if_out_of_memory(error)
        raise error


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
    micro_batches: MicroBatches = "exact",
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

    `step.accumulate` joins micro-batches into one batch, or refuses. With `micro_batches="mean"`
    it averages their losses by their numbers of examples instead.

    With `privacy`, the step is differentially private, and a batch may be empty. `precision` and
    `tune` are as in `compile`.
    """
    config, options = StepConfig(privacy, clip_grad_norm, micro_batches), Options(precision, tune)
    group, noise = group_to_use(process_group), None
    if privacy is not None:
        noise = Noise(privacy, len(flatten_batch(example_batch, may_be_empty=True)[0][0]), group)
        config = StepConfig(noise.privacy, clip_grad_norm, micro_batches)
    setup = Setup(Objective(model, loss_fn), optimizer, config, target, options, noise)
    return TrainStep(setup, example_batch, group)
