"""A training step, compiled for one state of a torch model, on the memory of its own tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pullback.backends.runtime.interface import PRIVATE_STEPS
from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.compiler.frontends.torch.batches import Form, flatten_batch, named_arguments
from pullback.compiler.frontends.torch.capture import Objective
from pullback.compiler.frontends.torch.domain import domain_of
from pullback.compiler.frontends.torch.importer import import_loss
from pullback.compiler.frontends.torch.size_guards import lengths_of
from pullback.compiler.training.domain import Domain
from pullback.compiler.training.model import RANDOM_KEY, Model
from pullback.compiler.training.step import StepConfig, differentiated, split_step, updated
from pullback.ir.lazy import cached_property
from pullback.ir.stage import Options
from pullback.saving import Module
from pullback.torch.accumulation import Accumulator
from pullback.torch.guards import ModuleGuards
from pullback.torch.in_place import InPlace
from pullback.torch.noise import Noise, new_scalar
from pullback.torch.optimizer import TorchOptimizer, own_updates, refuse_own_updates, rules_of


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

    It is compiled whole, or split in two, when each is first needed.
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
        self._split: tuple[InPlace, InPlace] | None = None
        self._is_sum = False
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

    def compile_split(self, batch: Sequence[torch.Tensor], sums: Accumulator) -> None:
        """Before each `accumulate`. It also loads the optimizer, for `apply`."""
        refuse_own_updates(self._setup.objective, "a step over micro-batches or processes")
        self._optimizer.load()
        sums.make_room(self.trained)
        if self._split is None:
            first, second, self._is_sum = split_step(
                self._gradients, self._optimizer, self._setup.config
            )
            self._split = (
                self._compile(first, batch, [*self._held, *self._keys, *sums.sums]),
                self._compile(second, (), self._update_state(sums, 0)),
            )
        self.latest = self._split

    def accumulate(self, batch: Sequence[torch.Tensor], sums: Accumulator) -> torch.Tensor:
        assert self._split is not None
        first, is_first = self._split[0], np.array(sums.is_empty)
        self._draw_keys()
        loss, weight = first(batch, [*self._held, *self._keys, *sums.sums], [is_first.ctypes.data])
        sums.count(loss.item(), weight.item(), self._is_sum)
        return loss

    def apply(self, sums: Accumulator) -> float:
        """Update from the sums of all processes, and return the loss."""
        assert self._split is not None
        loss, weight = sums.close()
        if self._noise is not None:
            self._noise.draw()
            loss = loss if weight else 0
        self._split[1]((), self._update_state(sums, weight), self._optimizer.scalar_addresses)
        self._optimizer.commit()
        return loss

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

    def _update_state(self, sums: Accumulator, weight: float) -> list[torch.Tensor]:
        total = torch.tensor(weight, dtype=torch.float64, device="cpu")
        return [*sums.sums, total, *self.trained, *self._noise_state, *self._optimizer.tensors]

    def _draw_keys(self) -> None:
        """From torch's generator, so that `torch.manual_seed` decides them."""
        for key in self._keys:
            key.random_()
