"""A whole training step as one native call on the memory of the user's own tensors."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch

from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.compiler.collector import collector_paused
from pullback.compiler.frontends.torch.batches import Form, flatten_batch
from pullback.compiler.frontends.torch.capture import Objective
from pullback.compiler.frontends.torch.examples import ImportedExamples, import_examples
from pullback.compiler.frontends.torch.first_axes import lengths_of
from pullback.compiler.frontends.torch.importer import ImportedLoss, import_loss
from pullback.compiler.jit.module import Blueprint
from pullback.compiler.training import step as training
from pullback.compiler.training.loss_weighting import Share, share_of
from pullback.compiler.training.privacy import Privacy
from pullback.compiler.training.step import Phase, chain
from pullback.ir import as_tensor
from pullback.ir.errors import ArgumentError, PullbackError, UnsupportedError
from pullback.ir.stage import DEFAULTS, Options
from pullback.torch.accumulation import Accumulator, Group, copy_from_first_process
from pullback.torch.guards import Snapshot
from pullback.torch.in_place import InPlace
from pullback.torch.noise import Noise
from pullback.torch.optimizer import Update, structure_of
from pullback.torch.saving import step_blueprint
from pullback.torch.stateful import own_updates, refuse_own_updates
from pullback.torch.tensors import Look, look_of, raise_if_out_of_memory

MOST_VARIANTS = 8


@dataclass(frozen=True)
class Recipe:
    """What a step is made of, whatever state the model is in."""

    objective: Objective
    optimizer: torch.optim.Optimizer
    target: str | None
    """By default, that of the device that the model is on."""
    clip_grad_norm: float | None
    privacy: Privacy | None = None
    options: Options = DEFAULTS


class TrainStep:
    """`loss = step(*inputs, target)` runs the forward pass, the backward pass and the update.

    It changes the model's and the optimizer's own tensors, and neither reads nor sets `.grad`.
    Keywords go to the model. Calls from several threads take turns. Once it has begun to change
    anything, Ctrl-C waits until it has finished.
    """

    @collector_paused()
    def __init__(self, recipe: Recipe, example_batch: Sequence[Any], group: Group) -> None:
        self._recipe = recipe
        self._turn = threading.RLock()
        self._accumulator = Accumulator(group)
        self._noise: Noise | None = None
        if recipe.privacy is not None:
            size = len(flatten_batch(example_batch, may_be_empty=True)[0][0])
            self._noise = Noise(recipe.privacy, size, group)
        self._variants: list[_Variant] = []
        """One for each state that the model was seen in, such as eval mode; the latest first."""
        self._latest_look: Look | None = None
        variant, tensors = self._prepare(example_batch, {})
        if group is None:
            variant.compile_whole(tensors)
        else:
            variant.compile_halves(tensors, self._accumulator)
            shared = [*recipe.objective.parameters(), *recipe.objective.buffers(), *variant.trained]
            copy_from_first_process(list(dict.fromkeys(shared)), group)

    def __call__(self, *batch: Any, **keywords: Any) -> torch.Tensor:
        """Returns the loss of the whole batch, micro-batches and other processes included."""
        with self._turn:
            try:
                if self._accumulator.is_empty and self._accumulator.group is None:
                    variant, tensors = self._prepare(batch, keywords)
                    return variant.run_whole(tensors)
                return self._join(batch, keywords)
            except BaseException as error:
                self._fail(error)

    def accumulate(self, *batch: Any, **keywords: Any) -> torch.Tensor:
        """Let a micro-batch join the next step's batch, and return its own loss."""
        with self._turn:
            try:
                variant, tensors = self._prepare(batch, keywords)
                variant.compile_halves(tensors, self._accumulator)
                with Uninterrupted():
                    return variant.accumulate(tensors, self._accumulator)
            except BaseException as error:
                self._fail(error)

    def _join(self, batch: Sequence[Any], keywords: dict[str, Any]) -> torch.Tensor:
        """A step on this batch, the micro-batches that wait, and those of the other processes."""
        sums = self._accumulator
        with sums.announcing_failure():
            variant, tensors = self._prepare(batch, keywords)
            variant.compile_halves(tensors, sums)
        with Uninterrupted(), sums.undone_on_failure(self._recipe.objective.buffers()):
            with sums.announcing_failure():
                own = variant.accumulate(tensors, sums)
            return own.fill_(variant.apply(sums, *sums.close()))

    def _fail(self, error: BaseException) -> NoReturn:
        """A private step drops its micro-batches. They would join the next draw, which may hold
        the same example, and that would move the sum by twice the bound.
        """
        if self._noise is not None and (count := self._accumulator.discard()):
            note = f"The private step has discarded its micro-batches, {count} in all."
            if isinstance(error, PullbackError) and len(error.args) == 1:
                error.args = (f"{error}\n{note}",)
            else:
                error.add_note(note)
        raise_if_out_of_memory(error)
        raise error

    def explain(self) -> str:
        """The graph of the latest step, then its kernels, their schedules and its memory."""
        return "\n\n".join(stage.program.explain() for stage in self._variants[0].latest)

    @property
    def target(self) -> str:
        """What the latest step was compiled for."""
        return self._variants[0].latest[0].target

    def rehearsal(self, *batch: Any) -> Callable[[], object]:
        """A step on copies of all state, in this process alone. By default on the latest batch."""
        variant, tensors = self._prepare(batch or self._latest_batch, {})
        return variant.rehearsal(tensors)

    def _blueprint(self) -> Blueprint:
        """Of the next step, for batches like the latest."""
        if not self._accumulator.is_empty:
            raise ArgumentError("expected to save between steps, got micro-batches that wait")
        variant, tensors = self._prepare(self._latest_batch, {})
        return variant.blueprint(self._latest_batch, tensors, self._noise)

    def _prepare(
        self, batch: Sequence[Any], keywords: dict[str, Any]
    ) -> tuple[_Variant, Sequence[torch.Tensor]]:
        batch = (*batch[:-1], keywords, *batch[-1:]) if keywords else batch
        look = look_of(batch)
        if look is not None and look == self._latest_look and self._variants[0].holds():
            self._latest_batch: Sequence[Any] = batch
            return self._variants[0], batch
        tensors, form = flatten_batch(batch, may_be_empty=self._noise is not None)
        for position, x in enumerate(tensors):
            if x.requires_grad:
                raise UnsupportedError(
                    f"batch[{position}] requires a gradient, which a step does not send back to "
                    "where the tensor came from; detach it"
                )
        variant = next((known for known in self._variants if known.suits(tensors, form)), None)
        if variant is None:
            variant = (
                _Variant(self._recipe, batch, form)
                if self._noise is None
                else _PrivateVariant(self._recipe, batch, form, self._noise)
            )
        if self._variants[:1] != [variant]:
            others = [known for known in self._variants if known is not variant]
            self._variants = [variant, *others][:MOST_VARIANTS]
        self._latest_batch, self._latest_look = batch, look
        return variant, tensors


class _Variant:
    """The step for one state of the model, one structure of the optimizer and one form of batch.

    It is compiled whole, or in two halves, when each is first needed.
    """

    def __init__(self, recipe: Recipe, example: Sequence[Any], form: Form) -> None:
        self._recipe, self._form = recipe, form
        self._devices = [x.device for x in flatten_batch(example, may_be_empty=True)[0]]
        structure_of(recipe.optimizer)  # refuses before the long work of tracing
        self._imported = imported = self._import(recipe.objective, example)
        held = {**imported.parameters, **imported.buffers}
        self._held = [imported.values[name] for name in held]
        self._snapshot = Snapshot(recipe.objective, self._held)
        self._keys = [] if imported.key is None else [_fresh_key()]

        own = own_updates(recipe.objective, imported)
        pairs = {n: (held[n], imported.values[n]) for n in imported.trained if n not in own}
        self._update = Update(recipe.optimizer, pairs, may_be_idle=bool(own))
        self.trained = [imported.values[name] for name in self._update.parameters]
        self._parameters = parameters = list(self._update.parameters.values())
        writes = {
            held[name].node: new.node for name, new in (imported.buffer_updates | own).items()
        }
        forward = Phase(imported.graph.inputs, [imported.loss.node], writes)
        self._gradients = self._with_gradients(forward)
        """Takes the batch, what is held and the keys. Returns the loss and the gradients."""
        self._descent = self._update.phase
        """Takes the gradients, the state of any noise, and then what the update takes."""
        if recipe.clip_grad_norm is not None:
            clipping = training.clipping(parameters, recipe.clip_grad_norm)
            self._descent = chain(clipping, self._descent, len(parameters))
        self._noise_state: list[torch.Tensor] = []

        self._whole: InPlace | None = None
        self._halves: tuple[InPlace, InPlace] | None = None
        self._is_sum = False
        self.latest: Sequence[InPlace] = ()

    def suits(self, batch: Sequence[torch.Tensor], form: Form) -> bool:
        if form != self._form or self._has_moved(batch):
            return False
        return self.holds() and self._imported.axes.suit(lengths_of(batch))

    def _has_moved(self, batch: Sequence[torch.Tensor]) -> bool:
        return any(x.device != device for x, device in zip(batch, self._devices, strict=False))

    def holds(self) -> bool:
        """Whether the optimizer and the model are as they were traced."""
        return self._update.holds() and self._snapshot.holds()

    def compile_whole(self, batch: Sequence[torch.Tensor]) -> InPlace:
        self._update.load()
        if self._whole is None:
            phase = chain(self._gradients, self._descent, len(self._parameters))
            self._whole = self._compile(phase, batch, self._whole_state())
        self.latest = [self._whole]
        return self._whole

    def run_whole(self, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        whole, update = self.compile_whole(batch), self._update
        self._draw_keys()
        with Uninterrupted():
            (loss,) = whole(batch, self._whole_state(), update.scalar_addresses)
            update.commit()
        return loss

    def rehearsal(self, batch: Sequence[torch.Tensor]) -> Callable[[], object]:
        whole = self.compile_whole(batch)
        state = [x.detach().clone() for x in self._whole_state()]
        return lambda: whole(batch, state, self._update.scalar_addresses)

    def blueprint(
        self, batch: Sequence[Any], tensors: Sequence[torch.Tensor], noise: Noise | None
    ) -> Blueprint:
        whole, model = self.compile_whole(tensors), self._recipe.objective.model
        whole.written_extents(self._whole_state())  # a copy would part tensors that share memory
        return step_blueprint(whole.program, batch, model, self._imported, self._update, noise)

    def compile_halves(self, batch: Sequence[torch.Tensor], sums: Accumulator) -> None:
        """Before each `accumulate`. It also loads the optimizer, for `apply`."""
        refuse_own_updates(self._recipe.objective, "a step over micro-batches or processes")
        self._update.load()
        sums.make_room(self.trained)
        if self._halves is None:
            count = len(self._parameters)
            share = self._share()
            loss, *grads = self._gradients.results
            weighed = Phase(
                self._gradients.inputs, [loss, share.weight.node, *grads], self._gradients.writes
            )
            first = chain(weighed, training.accumulation(self._parameters), 1 + count)
            second = chain(training.averaging(self._parameters), self._descent, count)
            self._is_sum = share.is_sum
            self._halves = (
                self._compile(first, batch, [*self._held, *self._keys, *sums.sums]),
                self._compile(second, (), self._second_state(sums, 0)),
            )
        self.latest = self._halves

    def accumulate(self, batch: Sequence[torch.Tensor], sums: Accumulator) -> torch.Tensor:
        assert self._halves is not None
        first, is_first = self._halves[0], np.array(sums.is_empty)
        self._draw_keys()
        loss, weight = first(batch, [*self._held, *self._keys, *sums.sums], [is_first.ctypes.data])
        sums.count(loss.item(), self._weight_of_loss(batch, weight.item()), self._is_sum)
        return loss

    def apply(self, sums: Accumulator, loss: float, weight: float) -> float:
        """Update from the sums, and return the loss."""
        assert self._halves is not None
        self._halves[1]((), self._second_state(sums, weight), self._update.scalar_addresses)
        self._update.commit()
        return loss

    def _compile(
        self, phase: Phase, batch: Sequence[torch.Tensor], state: Sequence[torch.Tensor]
    ) -> InPlace:
        return InPlace(phase, batch, state, self._recipe.target, self._recipe.options)

    def _import(self, objective: Objective, example: Sequence[Any]) -> ImportedLoss:
        return import_loss(objective.model, objective.loss_fn, example)

    def _with_gradients(self, forward: Phase) -> Phase:
        return training.with_gradients(forward, self._parameters)

    def _share(self) -> Share:
        imported = self._imported
        return share_of(imported.loss, imported.batch, imported.batch_size, self._parameters)

    def _weight_of_loss(self, batch: Sequence[torch.Tensor], of_gradients: float) -> float:
        return of_gradients

    def _whole_state(self) -> list[torch.Tensor]:
        return [*self._held, *self._keys, *self._noise_state, *self._update.state]

    def _second_state(self, sums: Accumulator, weight: float) -> list[torch.Tensor]:
        total = torch.tensor(weight, dtype=torch.float64, device="cpu")
        return [*sums.sums, total, *self._noise_state, *self.trained, *self._update.state]

    def _draw_keys(self) -> None:
        """From torch's generator, so that `torch.manual_seed` decides them."""
        for key in self._keys:
            key.random_()


class _PrivateVariant(_Variant):
    """Its gradients are sums of clipped ones. They just add up, and get their noise at the end."""

    _imported: ImportedExamples

    def __init__(self, recipe: Recipe, example: Sequence[Any], form: Form, noise: Noise) -> None:
        refuse_own_updates(recipe.objective, "a private step")
        self._noise = noise
        super().__init__(recipe, example, form)
        noising = training.noising(self._parameters, noise.privacy)
        self._descent = chain(noising, self._descent, len(self._parameters))
        self._noise_state = noise.state

    def run_whole(self, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        self._noise.draw()
        return super().run_whole(batch)

    def apply(self, sums: Accumulator, loss: float, weight: float) -> float:
        self._noise.draw()
        return super().apply(sums, loss if weight else 0, 1)

    def _import(self, objective: Objective, example: Sequence[Any]) -> ImportedLoss:
        return import_examples(objective, example)

    def _with_gradients(self, forward: Phase) -> Phase:
        sums = self._imported.clipped_sums(self._parameters, self._noise.privacy.max_grad_norm)
        return Phase(forward.inputs, [*forward.results, *(y.node for y in sums)], forward.writes)

    def _share(self) -> Share:
        return Share(as_tensor(1, "float64"), is_sum=False)

    def _weight_of_loss(self, batch: Sequence[torch.Tensor], of_gradients: float) -> float:
        return len(batch[0])


def _fresh_key() -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.zeros((), dtype=torch.int64, device="cpu")
