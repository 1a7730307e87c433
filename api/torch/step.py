"""A training step, compiled for one state of a torch model, on the memory of its own tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pullback.backends.runtime.interface import PRIVATE_STEPS
from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.compiler.frontends.torch.batches import Form, flatten_batch, named_arguments
from pullback.compiler.frontends.torch.capture import Objective
from pullback.compiler.frontends.torch.domain import domain_of
from pullback.compiler.frontends.torch.importer import Trace, import_loss
from pullback.compiler.frontends.torch.one_batch import OneBatch
from pullback.compiler.frontends.torch.size_guards import lengths_of
from pullback.compiler.training.domain import Domain
from pullback.compiler.training.joining import by_examples
from pullback.compiler.training.model import RANDOM_KEY, Model
from pullback.compiler.training.step import StepConfig, differentiated, updated
from pullback.ir.errors import UnsupportedError
from pullback.ir.lazy import cached_property
from pullback.ir.stage import Options
from pullback.saving import Module
from pullback.torch.accumulation import Accumulator
from pullback.torch.guards import ModuleGuards
from pullback.torch.in_place import InPlace
from pullback.torch.noise import Noise, new_scalar
from pullback.torch.optimizer import TorchOptimizer, own_updates, refuse_own_updates, rules_of
from pullback.torch.split import Split, Values


@dataclass(frozen=True)
class Setup:
    """What all variants of a step share."""

    objective: Objective
    optimizer: torch.optim.Optimizer
    config: StepConfig
    target: str | None
    """By default, that of the device that the model is on."""
    options: Options
    noise: Noise | None


class Variant:
    """The step for one state of the model, one structure of the optimizer and one form of batch.

    It is compiled whole, or split, when each is first needed.
    """

    def __init__(self, setup: Setup, example: Sequence[Any]) -> None:
        self._setup, self._noise, objective = setup, setup.noise, setup.objective
        tensors, self._form = flatten_batch(example, may_be_empty=True)
        self._devices = [x.device for x in tensors]
        if self._noise is not None:
            refuse_own_updates(objective, "a private step")
        rules_of(setup.optimizer)  # refuses before the long work of tracing
        self._trace = import_loss(objective, example, by_example=self._noise is not None)
        model = self._trace.model
        self._held = list(model.values.values())
        self._guards = ModuleGuards(objective, self._held)
        self._keys = [] if model.key is None else [new_scalar()]
        self._noise_state = [] if self._noise is None else self._noise.state

        own = own_updates(objective, model)
        self._optimizer = TorchOptimizer(setup.optimizer, model, own)
        self.trained = [model.state[name].value for name in self._optimizer.weights]
        self._gradients = differentiated(
            model.holding({}, own), self._optimizer.weights, setup.config.privacy
        )
        self._whole: InPlace | None = None
        self._one_batch: OneBatch | None = None
        self._splits: dict[bool, Split] = {}
        self.latest: Sequence[InPlace] = ()

    def suits(self, batch: Sequence[torch.Tensor], form: Form) -> bool:
        has_moved = any(x.device != at for x, at in zip(batch, self._devices, strict=False))
        if form != self._form or has_moved:
            return False
        return self.is_valid() and self._trace.suits(lengths_of(batch))

    def is_valid(self) -> bool:
        """Whether the optimizer and the model are as they were traced."""
        return self._optimizer.is_valid() and self._guards.hold()

    def compile_whole(self, batch: Sequence[torch.Tensor]) -> InPlace:
        self._optimizer.load()
        if self._whole is None:
            self._step = updated(self._gradients, self._optimizer, self._setup.config)
            self._whole = self._compile(self._step, batch, self._whole_state())
        self.latest = [self._whole]
        return self._whole

    def run_whole(self, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        whole, optimizer = self.compile_whole(batch), self._optimizer
        if self._noise is not None:
            self._noise.draw()
        self._draw_keys()
        with Uninterrupted():
            (loss,) = whole(batch, self._whole_state(), optimizer.scalar_addresses)
            optimizer.commit()
        return loss

    def dry_run(self, batch: Sequence[torch.Tensor]) -> Callable[[], object]:
        """A step on copies of all state, in this process alone."""
        whole = self.compile_whole(batch)
        state = [x.detach().clone() for x in self._whole_state()]
        return lambda: whole(batch, state, self._optimizer.scalar_addresses)

    def module(self, batch: Sequence[Any], tensors: Sequence[torch.Tensor]) -> Module:
        """The next step, with all its state, to be saved."""
        whole = self.compile_whole(tensors)
        whole.written_extents(self._whole_state())  # a copy would part tensors that share memory
        live = self._trace.model.values
        values = {**live, **self._optimizer.values}
        if self._keys:
            # The key that the next step would draw, without drawing it.
            twin = torch.Generator().set_state(torch.get_rng_state())
            values[RANDOM_KEY] = new_scalar().random_(generator=twin)
        if self._noise is not None:
            values[PRIVATE_STEPS] = self._noise.steps
        name_of = {id(x): name for name, x in live.items()}
        entries = self._setup.objective.model.state_dict(keep_vars=True).items()
        state_dict = {key: name_of[id(x)] for key, x in entries if id(x) in name_of}
        step = self._step.with_values({name: x.numpy(force=True) for name, x in values.items()})
        step, stage = step.replace(state_dict=state_dict, domain=self._domain), whole.compiled.stage
        positional, arguments = named_arguments(batch)
        sizes, layouts = stage.typical_sizes, stage.input_layouts
        return Module(step, stage.options, sizes, positional, arguments, layouts=layouts)

    def compile_split(
        self, batch: Sequence[torch.Tensor], sums: Accumulator, is_last: bool
    ) -> Split:
        """Before each micro-batch. It also loads the optimizer, for `apply`."""
        refuse_own_updates(self._setup.objective, "a step over micro-batches or processes")
        self._optimizer.load()
        sums.make_room(self.trained)
        is_alone = is_last and sums.is_empty
        if is_alone not in self._splits:
            self._splits[is_alone] = self._new_split(batch, sums, is_alone)
        sums.require_alike(split := self._splits[is_alone])
        self.latest = split.programs
        return split

    def accumulate(
        self, split: Split, batch: Sequence[torch.Tensor], sums: Accumulator
    ) -> torch.Tensor:
        self._draw_keys()
        return sums.add(split, batch, self.arguments(split, batch))["loss"]

    def apply(self, split: Split, batch: Sequence[torch.Tensor], sums: Accumulator) -> torch.Tensor:
        """Update from the micro-batches of all processes, and return the loss."""
        values, averaged = sums.close(split, self.arguments(split, batch))
        if self._noise is not None:
            self._noise.draw()
        results = split.update(values, self._update_state(), self._optimizer.scalar_addresses)
        self._optimizer.commit()
        return results[0] if averaged is None else averaged

    def arguments(self, split: Split, batch: Sequence[torch.Tensor]) -> Values:
        return split.named(batch, [*self._held, *self._keys])

    def _new_split(self, batch: Sequence[torch.Tensor], sums: Accumulator, is_alone: bool) -> Split:
        """A batch that `is_alone` in its process needs joining only for a mean over them all."""
        model, weights, config = self._gradients, self._optimizer.weights, self._setup.config
        one_batch, joined = None, by_examples(model, are_sums=self._noise is not None)
        if self._noise is None and config.micro_batches == "exact":
            try:
                self._one_batch = self._one_batch or OneBatch(
                    self._trace, weights, batch, self._retrace
                )
            except UnsupportedError:
                if not is_alone:
                    raise
            if self._one_batch and (self._one_batch.joined.spans_processes or not is_alone):
                one_batch, joined = self._one_batch, self._one_batch.joined
            else:
                joined = dataclasses.replace(joined, spans_processes=False)
        for known in self._splits.values():
            if known.one_batch is one_batch:
                return known
        split = Split(model, joined, one_batch, weights, sums.group is not None)
        values = {**self.arguments(split, batch), **sums.sums_for(split)}
        update = updated(split.gradients, self._optimizer, config)
        split.compile(self._compile, values, update, self._update_state())
        return split

    def _retrace(self, batch: Sequence[torch.Tensor]) -> Trace:
        return import_loss(self._setup.objective, self._form.build(batch))

    @cached_property
    def _domain(self) -> Domain:
        """Finding it takes further traces, which a second checkpoint need not repeat."""
        return domain_of(self._trace, least_batch=1)

    def _compile(
        self, step: Model, batch: Sequence[torch.Tensor], state: Sequence[torch.Tensor]
    ) -> InPlace:
        setup = self._setup
        return InPlace(step.graph, step.aliases, batch, state, setup.target, setup.options)

    def _whole_state(self) -> list[torch.Tensor]:
        return [*self._held, *self._keys, *self._noise_state, *self._optimizer.tensors]

    def _update_state(self) -> list[torch.Tensor]:
        return [*self._noise_state, *self._optimizer.tensors]

    def _draw_keys(self) -> None:
        """From torch's generator, so that `torch.manual_seed` decides them."""
        for key in self._keys:
            key.random_()
