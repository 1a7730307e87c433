"""Compiling a whole training step."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch

from pullback import saving
from pullback.account import note_discarded
from pullback.backends.cpu import profiling
from pullback.backends.runtime.files import AnyPath
from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.compiler.driver import collector_paused
from pullback.compiler.frontends.torch import autocast
from pullback.compiler.frontends.torch.axes import AxisHistory
from pullback.compiler.frontends.torch.batches import flatten_batch
from pullback.compiler.frontends.torch.capture import LossFunction, Objective
from pullback.compiler.jit.dynamic_axes import DynamicAxes, parse
from pullback.compiler.training.step import MicroBatches, StepConfig
from pullback.ir.errors import ArgumentError, ShapeError, UnsupportedError
from pullback.ir.stage import Options, Precision
from pullback.privacy import Privacy
from pullback.saving import EntryPoints
from pullback.torch.account import TorchAccount
from pullback.torch.accumulation import Accumulator, Group, copy_from_first_process, group_to_use
from pullback.torch.forward import Compiler, Forward
from pullback.torch.loss_scale import LossScale
from pullback.torch.modes import as_trained
from pullback.torch.noise import Noise
from pullback.torch.readers import Readers
from pullback.torch.sampling import Batches
from pullback.torch.step import Setup, Variant
from pullback.torch.tensors import raise_if_out_of_memory
from pullback.torch.tf32 import WithoutTF32
from pullback.torch.variants import Variants

__all__ = ["TrainStep", "train_step"]


class TrainStep:
    """`loss = step(*inputs, target)` runs the forward pass, the backward pass and the update.

    It changes the model's and the optimizer's own tensors, and neither reads nor sets `.grad`.
    Keywords go to the model. Calls from several threads take turns. Once it has begun to change
    anything, Ctrl-C waits until it has finished.
    """

    @collector_paused()
    def __init__(
        self, setup: Setup, example_batch: Sequence[Any], history: AxisHistory, group: Group
    ) -> None:
        self._setup, self._noise = setup, setup.noise
        self._lock = threading.RLock()
        self._sums = Accumulator(group)
        is_private, witness = self._noise is not None, None
        if is_private:
            witness = [x.detach().clone() for x in flatten_batch(example_batch, True)[0]]
        self._steps = Variants(partial(Variant, setup), history, witness, setup.optimizer)
        self._readers = Readers(setup, witness)
        self._saved: saving.Programs = {}
        variant, tensors = self._steps.prepare(example_batch)
        alone = Objective(setup.objective.model, setup.objective.loss_fn, has_backward=False)
        forward, history = partial(Forward, alone, setup.compile), self._steps.history
        self._evaluations = Variants(partial(forward, is_private), history, witness)
        self._whole_batches = Variants(partial(forward, False), history)
        """For the extra results of a private step, whose own program sees each example alone."""
        if group is None:
            variant.compile_whole(tensors)
        else:
            variant.compile_split(tensors, self._sums, is_last=True)
            shared = [*setup.objective.parameters(), *setup.objective.buffers(), *variant.trained]
            copy_from_first_process([*dict.fromkeys(shared), *variant.scale], group)

    def __call__(self, *batch: Any, **keywords: Any) -> Any:
        """Returns the loss of the whole batch, micro-batches and other processes included.

        If the loss function returns a tuple, so does this, with this call's own extra results.
        """
        batch = (*batch[:-1], keywords, *batch[-1:]) if keywords else batch
        with self._lock:
            try:
                if self._noise is not None:
                    return self._with_extras(self._steps, batch, self._step)
                return self._step(batch)
            except BaseException as error:
                self._fail(error)

    def accumulate(self, *batch: Any, **keywords: Any) -> Any:
        """Let a micro-batch join the next step's batch, and return its own loss."""
        batch = (*batch[:-1], keywords, *batch[-1:]) if keywords else batch
        with self._lock:
            try:
                if self._noise is not None:
                    return self._with_extras(self._steps, batch, self._accumulate)
                return self._accumulate(batch)
            except BaseException as error:
                self._fail(error)

    def evaluate(self, *batch: Any, **keywords: Any) -> Any:
        """What a step on this batch alone would return, in the model's present mode.

        It changes no weight or buffer, and takes no part in micro-batches or in other processes.
        """
        batch = (*batch[:-1], keywords, *batch[-1:]) if keywords else batch
        evaluate = partial(self._evaluations.run, action=Forward.evaluate)
        with self._lock, collector_paused():
            self._evaluations.history = self._evaluations.history.joined(self._steps.history)
            try:
                if self._noise is not None:
                    return self._with_extras(self._evaluations, batch, evaluate)
                return evaluate(batch)
            except BaseException as error:
                raise_if_out_of_memory(error)
                raise

    def explain(self) -> str:
        """The graph of the latest step, then its kernels, their schedules and its memory."""
        return "\n\n".join(stage.compiled.explain() for stage in self._steps.known[0].latest)

    @property
    def target(self) -> str:
        """What the latest step was compiled for."""
        return self._steps.known[0].latest[0].target

    def profile(self, *batch: Any, runs: int = 5, rows: int | None = None) -> str:
        """The median time of each kernel, slowest first, with the modules that it came from.

        It runs on the latest batch unless given one, and changes neither model nor optimizer.
        """
        if runs < 1:
            raise ArgumentError(f"profile: expected at least one run, got {runs}")
        with self._as_latest():
            run = self._steps.run(batch or self._steps.latest_batch, Variant.dry_run)
        with profiling.profile() as kernels:
            for _ in range(runs):
                run()
        if not kernels.medians():
            raise UnsupportedError(f"profile: expected a cpu target, got {self.target}")
        return kernels.table(rows)

    def save(
        self, path: AnyPath, target: str | None = None, *, entry_points: EntryPoints = None
    ) -> None:
        """Write a `.pbk` file for `load`, with the model's and the optimizer's present state.

        Beside `run`, it has those of `accumulate`, `evaluate` and `predict` that the model allows.
        With `entry_points` it has exactly those that are listed, or this raises.
        """
        with self._lock:
            saving.save(self._module(entry_points), path, target or self.target)

    def emit_c(
        self,
        folder: AnyPath,
        name: str = "model",
        target: str | None = None,
        *,
        entry_points: EntryPoints = None,
    ) -> None:
        """Write the same as a C library, its header and a file of weights."""
        with self._lock:
            saving.emit_c(self._module(entry_points), folder, name, target or self.target)

    def emit_js(
        self, folder: AnyPath, name: str = "model", *, entry_points: EntryPoints = None
    ) -> None:
        """Write the same as an ES module, with its types, WebAssembly and a file of weights."""
        with self._lock:
            saving.emit_js(self._module(entry_points), folder, name)

    def batches(
        self, dataset: Any, steps: int, *, micro_batch_size: int | None = None, **options: Any
    ) -> Batches:
        """Secret Poisson draws for a private step, empty ones too, from this process's shard.

        With `micro_batch_size`, each is a list of micro-batches. `options` are a `DataLoader`'s.
        """
        return self._account("batches").batches(dataset, steps, micro_batch_size, options)

    def epsilon(self, delta: float) -> float:
        """The ε for which the steps so far are (ε, δ)-differentially private."""
        return self._account("epsilon").epsilon(delta)

    @property
    def privacy(self) -> Privacy | None:
        """It is compiled in. For another, call `train_step` again with the same optimizer."""
        return None if self._noise is None else self._noise.privacy

    @property
    def private_steps(self) -> int:
        """How many steps `epsilon` accounts for. Setting it adds some, and never removes any."""
        return self._account("private_steps").ledger.steps

    @private_steps.setter
    def private_steps(self, count: int) -> None:
        self._account("private_steps").set_steps(count)

    @property
    def loss_scale(self) -> float | None:
        """For the next step in float16, or None if there has been no need of one. It may be set."""
        return self._setup.loss_scale.value

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self._setup.loss_scale.set(value)

    def _as_latest(self) -> contextlib.AbstractContextManager[None]:
        """The autocast of the latest call, unless the caller has one."""
        latest = self._steps.known[0].autocast
        return autocast.restored(autocast.present() if autocast.is_on() else latest)

    def _account(self, user: str) -> TorchAccount:
        if self._noise is None:
            raise ArgumentError(f"{user}: expected a step that was given privacy, got privacy=None")
        return self._noise.account

    def _module(self, entry_points: EntryPoints = None) -> saving.Module:
        """Of the next step, for batches like the latest."""
        if not self._sums.is_empty:
            raise ArgumentError("expected to save between steps, got micro-batches that wait")
        model, modes = self._setup.objective.model, self._steps.known[0].modes
        with self._as_latest(), as_trained(model, modes), collector_paused():
            variant, tensors = self._steps.prepare(batch := self._steps.latest_batch)
            variant = variant.for_a_file(batch)
            step = dataclasses.replace(variant.module(batch, tensors), programs=self._saved)
            makers = {
                "accumulate": partial(variant.accumulation, step, tensors),
                "evaluate": partial(self._readers.evaluate, step, variant, batch),
                "predict": partial(self._readers.predict, step, variant, batch),
            }
            return step.with_entry_points(makers, entry_points)

    def _step(self, batch: Sequence[Any]) -> Any:
        if self._sums.is_empty and self._sums.group is None:
            if not torch.is_grad_enabled():
                _refuse_no_grad()
            return self._steps.run(batch, Variant.run_whole)
        return self._join(batch)

    def _accumulate(self, batch: Sequence[Any]) -> Any:
        batch, is_empty = self._part(batch)

        def add(variant: Variant, tensors: Sequence[torch.Tensor]) -> Any:
            split = variant.compile_split(tensors, self._sums, is_last=False)
            if is_empty:
                return _alone(variant, split.loss_of_none(variant.arguments(split, tensors)))
            with Uninterrupted():
                outputs = variant.accumulate(split, tensors, self._sums)
                return variant.finish(outputs["loss"], variant.results_in(outputs))

        return self._steps.run(batch, add, self._sums.outcomes, may_be_empty=True)

    def _part(self, batch: Sequence[Any]) -> tuple[Sequence[Any], bool]:
        """Also whether it is empty. It then adds nothing, and the latest batch stands in for it."""
        if not torch.is_grad_enabled():
            _refuse_no_grad()
        lengths = [len(x) for x in flatten_batch(batch, may_be_empty=True)[0] if x.ndim]
        is_empty = self._noise is None and lengths[0] == lengths[-1] == 0
        return self._steps.latest_batch if is_empty else batch, is_empty

    def _join(self, batch: Sequence[Any]) -> Any:
        """A step on this batch, the micro-batches that wait, and those of the other processes."""
        sums, buffers = self._sums, self._setup.objective.buffers

        def add(variant: Variant, tensors: Sequence[torch.Tensor]) -> Callable[[], Any]:
            """Returns the rest of the step."""
            split = variant.compile_split(tensors, sums, is_last=True)
            sums.require_one_batch(split, None if is_empty else tensors)
            with contextlib.ExitStack() as attempt:
                attempt.enter_context(Uninterrupted())
                attempt.enter_context(sums.undone_on_failure(split, buffers()))
                outputs = None if is_empty else variant.accumulate(split, tensors, sums)
                until_done.push(attempt.pop_all())

            def update() -> Any:
                loss = variant.apply(split, tensors, sums)
                if outputs is None:
                    return _alone(variant, loss)
                return variant.finish(loss, variant.results_in(outputs))

            return update

        with contextlib.ExitStack() as until_done:
            with sums.announcing_failure():
                batch, is_empty = self._part(batch)
                if is_empty and sums.is_empty:
                    raise ShapeError(
                        "batch[0]: expected at least one example in this process, got none"
                    )
                update = self._steps.run(batch, add, sums.outcomes, may_be_empty=True)
            return update()

    def _with_extras(
        self, variants: Variants[Any], batch: Sequence[Any], run: Callable[[Sequence[Any]], Any]
    ) -> Any:
        """A private program gives the loss alone. The rest takes a forward pass of its own."""
        if self._steps.known[0].extras is None:
            return run(batch)
        with self._sums.announcing_failure() if run == self._step else contextlib.nullcontext():
            variant, tensors = variants.prepare(batch)
            rest = None
            if variant.extras is not None and len(tensors[-1]):
                _, *rest = self._whole_batches.run(batch, partial(Forward.evaluate, writes=False))
        return _alone(variant, run(batch)) if rest is None else (run(batch), *rest)

    def _fail(self, error: BaseException) -> NoReturn:
        if self._noise is not None:
            self._noise.account.discard()
            note_discarded(error, self._sums.discard())
        raise_if_out_of_memory(error)
        raise error


def _alone(variant: Forward, loss: torch.Tensor) -> Any:
    """The result for a batch without examples, which models often cannot take."""
    return loss if variant.extras is None else (loss, *[None] * (variant.extras.count - 1))


def _refuse_no_grad() -> NoReturn:
    raise ArgumentError(
        "expected a training step with gradients enabled, got one under torch.no_grad() or "
        "inference_mode(); for the loss alone, call step.evaluate"
    )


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
    dynamic_axes: DynamicAxes | None = None,
    micro_batches: MicroBatches = "exact",
    loss_scaling: bool = True,
    precision: Precision = "fast",
    tune: bool = False,
) -> TrainStep:
    """Compile `loss_fn(model(*inputs), target)`, its backward pass and the optimizer's update.

        step = pullback.train_step(model, F.cross_entropy, optimizer, (x, y))
        for x, y in loader:
            loss = step(x, y)

    The example batch is the model's inputs followed by the target. Inputs may be nested, and a last
    input that is a dict of the model's parameter names is passed as keywords. `loss_fn` may return
    `(loss, extras)`. `target` defaults to the model's device.

    Any axis may change between calls. First axes are dynamic from the start, and another becomes so
    when it first changes, or when `dynamic_axes` names it: `{"input": {0: "batch", 1: "length"}}`.

    `clip_grad_norm` limits the joint norm of the optimizer's gradients. Once torch.distributed is
    initialised, gradients are averaged over `process_group`, by default over all processes, and
    each process starts from the first one's weights.

    `step.accumulate` joins micro-batches into one batch, or refuses. With `micro_batches="mean"`
    it averages their losses by their numbers of examples instead.

    Each call follows `torch.autocast`. Where gradients pass through float16, `loss_scaling` does
    what `torch.amp.GradScaler` would, and skips a step whose gradients overflow.

    With `privacy`, the step is differentially private, and a batch may be empty. `precision` and
    `tune` are as in `compile`.
    """
    config = StepConfig(privacy, clip_grad_norm, micro_batches, loss_scaling)
    options, group, noise = Options(precision, tune), group_to_use(process_group), None
    if privacy is not None:
        size = len(flatten_batch(example_batch, may_be_empty=True)[0][-1])
        noise, options = Noise(privacy, size, optimizer, group), WithoutTF32(precision, tune)
        config = dataclasses.replace(config, privacy=noise.privacy)
    objective, compiler = Objective(model, loss_fn), Compiler(target, options)
    setup = Setup(objective, optimizer, config, compiler, noise, LossScale(optimizer))
    return TrainStep(setup, example_batch, AxisHistory(parse(dynamic_axes)), group)
