"""A training step, compiled for one state of a torch model, on the memory of its own tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from pullback.backends.runtime.interface import PRIVATE_STEPS, Role
from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.compiler.frontends.torch.batches import (
    flatten_batch,
    input_names,
    named_arguments,
    tiled,
)
from pullback.compiler.frontends.torch.capture import Objective
from pullback.compiler.frontends.torch.metadata import array_of
from pullback.compiler.frontends.torch.one_batch import OneBatch
from pullback.compiler.frontends.torch.trace import Trace
from pullback.compiler.jit.python.places import Place
from pullback.compiler.training.accumulating import accumulating, require_dynamic_batch
from pullback.compiler.training.carried import deferred, refuse_running_statistics
from pullback.compiler.training.joining import by_examples
from pullback.compiler.training.step import StepConfig, step_gradients, updated
from pullback.ir import Tensor
from pullback.ir.errors import UnsupportedError
from pullback.ir.sizes import Name
from pullback.saving import Module
from pullback.torch.accumulation import Accumulator
from pullback.torch.forward import Compiler, Forward, Request
from pullback.torch.in_place import InPlace
from pullback.torch.keys import RandomKey
from pullback.torch.loss_scale import LossScale
from pullback.torch.noise import Noise, new_scalar
from pullback.torch.optimizer import (
    optimizer_for,
    own_updates,
    refuse_own_updates,
    require_compilable,
)
from pullback.torch.private_state import Snapshot, require_same_updates
from pullback.torch.split import Split, Values


@dataclass(frozen=True)
class Setup:
    """What all variants of a step share."""

    objective: Objective
    optimizer: torch.optim.Optimizer
    config: StepConfig
    compile: Compiler
    noise: Noise | None
    loss_scale: LossScale
    first_shapes: dict[tuple[int, ...], list[torch.Size]] = field(default_factory=dict)
    """Of the first batch whose tensors had those ranks, without their first axes."""


class Variant(Forward):
    """The step for one state of the model, one structure of the optimizer and one form of batch.

    It is compiled whole, or split, when each is first needed.
    """

    def __init__(self, setup: Setup, request: Request) -> None:
        self._setup, self._noise, objective = setup, setup.noise, setup.objective
        if self._noise is not None:
            refuse_own_updates(objective, "a private step")
        require_compilable(setup.optimizer)
        if self._noise is not None:
            self._noise.account.follow(objective)
        super().__init__(objective, setup.compile, self._noise is not None, request)
        self.modes = {module: module.training for module in objective.model.modules()}
        model = self._trace.model
        if self._noise is not None and any(True for _ in objective.buffers()):
            self._refuse_counted_lengths(flatten_batch(request.batch, may_be_empty=True)[0])
        self._noise_state = [] if self._noise is None else self._noise.state

        self._own = own = own_updates(objective, model)
        # One way through a branch may train nothing, as for a batch without labels.
        written, may_be_idle = self.python.written, bool(self.outcomes)
        self._optimizer = optimizer_for(setup.optimizer, model, written, own, may_be_idle)
        self.trained = [model.state[name].value for name in self._optimizer.weights]
        self._scaling = setup.config.scaling(model, self._optimizer.weights)
        model = model.holding(self._scaling, own)
        self._gradients = step_gradients(model, self._optimizer.weights, setup.config.privacy)
        self._key = RandomKey(self._gradients)
        self._whole: InPlace | None = None
        self._one_batches: dict[bool, OneBatch] = {}
        self._splits: dict[bool, Split] = {}
        self.latest: Sequence[InPlace] = ()

    def is_valid(self, batch: Sequence[torch.Tensor]) -> bool:
        """Whether the optimizer, the model and Python are as they were traced."""
        return self._optimizer.is_valid() and super().is_valid(batch)

    @property
    def scale(self) -> list[torch.Tensor]:
        """The loss scale's tensors, if it has one."""
        return self._setup.loss_scale.tensors(self.trained[0].device) if self._scaling else []

    def compile_whole(self, batch: Sequence[torch.Tensor]) -> InPlace:
        self._optimizer.load()
        if self._whole is None:
            self._step = updated(self._gradients, self._optimizer, self._setup.config, self._own)
            step = self._step.replace(outputs={**self._step.outputs, **self._results})
            self._whole = self._compile(step, batch, self._whole_state())
        self.latest = [self._whole]
        return self._whole

    def run_whole(self, batch: Sequence[torch.Tensor]) -> Any:
        whole, optimizer = self.compile_whole(batch), self._optimizer
        if self._noise is not None:
            self._noise.account.add(batch)
            self._noise.draw()
        self._key.draw()
        has_writes = optimizer.has_writes or self.python.has_writes or self._trace.former
        if whole.is_atomic and not (has_writes or self._noise):
            # Swapping the signals' handlers would be a third of Python's part.
            loss, *results = whole(batch, self._whole_state(), optimizer.scalar_addresses)
            return self.finish(loss, results)
        with Uninterrupted():
            loss, *results = whole(batch, self._whole_state(), optimizer.scalar_addresses)
            self._commit()
            return self.finish(loss, results)

    def dry_run(self, batch: Sequence[torch.Tensor]) -> Callable[[], object]:
        """A step on copies of all state, in this process alone."""
        whole = self.compile_whole(batch)
        state = [x.detach().clone() for x in self._whole_state()]
        run = partial(whole, batch, state, self._optimizer.scalar_addresses)
        if self.outcomes:
            run()  # raises if the batch goes another way
        return run

    def for_a_file(self, batch: Sequence[Any]) -> Variant:
        """One that takes all of Python's numbers for constants."""
        if self.python.lifted:
            return Variant(self._setup, self._request(batch, None))
        self._trace.refuse_carried_state("a file")
        return self

    @property
    def live(self) -> dict[str, torch.Tensor]:
        """The model's tensors, under the names of its state."""
        return self._trace.model.values

    def module(self, batch: Sequence[Any], tensors: Sequence[torch.Tensor]) -> Module:
        """The next step, with all its state, to be saved."""
        self._trace.refuse_fixed_axes(batch)
        extras, results = self._trace.extras_for_file()
        whole = self.compile_whole(tensors)
        whole.written_extents(self._whole_state())  # a copy would part tensors that share memory
        live = self.live
        values = {**live, **self._optimizer.values, **self._key.for_a_file()}
        values |= zip(self._scaling, self.scale, strict=True)
        ledger = None if self._noise is None else self._noise.account.ledger
        if ledger is not None:
            values[PRIVATE_STEPS] = new_scalar().fill_(ledger.steps)
        name_of = {id(x): name for name, x in live.items()}
        entries = self._setup.objective.model.state_dict(keep_vars=True).items()
        state_dict = {key: name_of[id(x)] for key, x in entries if id(x) in name_of}
        step = self._step.with_values({name: array_of(x) for name, x in values.items()})
        outputs, stage = {**step.outputs, **extras}, whole.compiled.stage
        step = step.replace(outputs=outputs, state_dict=state_dict, domain=self.domain)
        positional, arguments = named_arguments(batch)
        sizes, layouts = stage.typical_sizes, stage.input_layouts
        if step.privacy is not None:
            # The file's schedules would show the sizes of one private batch.
            rows = [*step.inputs.values()][-1].shape[0]
            sizes = {str(rows): round(step.privacy.expected_batch_size or 1)}
        text = None if ledger is None else ledger.encoded()
        inputs, returned = input_names(batch), zip(extras, self._trace.returned, strict=True)
        pairs = {(inputs[i], Role.INPUT) for i in self._form.pairs}
        pairs |= {(name, Role.STATE) for name, x in values.items() if x.is_complex()}
        pairs |= {(name, Role.OUTPUT) for name, own in returned if own in self._trace.complex}
        fields = stage.options, sizes, positional, arguments, results, layouts, text, pairs
        return Module(step, *fields, live={whole.target: whole.compiled})

    def accumulation(self, step: Module, batch: Sequence[torch.Tensor]) -> dict[str, Module]:
        """The stages for the micro-batches of that saved step."""
        refuse_own_updates(self._setup.objective, "a step over micro-batches")
        model, config = self._gradients.replace(domain=self.domain), self._setup.config
        joined, examples = by_examples(model, are_sums=self._noise is not None), set[Name]()
        if self._noise is None and config.micro_batches == "exact":
            require_dynamic_batch(model)
            refuse_running_statistics(model, self._trace.successors)
            joined = self._one_batch(batch, joins_branches=bool(self.outcomes)).joined
            examples = self._trace.example_names([x.shape for x in model.inputs.values()])
        extras, _ = self._trace.extras_for_file()
        stages = accumulating(
            model, joined, self._optimizer, config, extras, examples, self._once()
        )
        return {name: step.stage(own) for name, own in stages.items()}

    def compile_split(
        self, batch: Sequence[torch.Tensor], sums: Accumulator, is_last: bool
    ) -> Split:
        """Before each micro-batch. It also loads the optimizer, for `apply`."""
        refuse_own_updates(self._setup.objective, "a step over micro-batches or processes")
        self._optimizer.load()
        sums.make_room(self.trained)
        if self._noise is not None:
            sums.require_same_model(Snapshot(self._trace, self._guards, self._form, batch))
        is_alone = is_last and sums.is_empty
        if is_alone not in self._splits:
            self._splits[is_alone] = self._new_split(batch, sums, is_alone)
        sums.require_alike(split := self._splits[is_alone])
        self.latest = split.programs
        return split

    def accumulate(self, split: Split, batch: Sequence[torch.Tensor], sums: Accumulator) -> Values:
        self._key.draw()
        if self._noise is not None:
            self._noise.account.add(batch)
        return sums.add(split, batch, self.arguments(split, batch))

    def apply(self, split: Split, batch: Sequence[torch.Tensor], sums: Accumulator) -> torch.Tensor:
        """Update from the micro-batches of all processes, and return the loss."""
        values, averaged = sums.close(split, self.arguments(split, batch))
        if self._noise is not None:
            self._noise.draw()
        # A further pass has read a copy of the scale.
        values = {**values, **dict(zip(self._scaling, self.scale, strict=True))}
        results = split.update(values, self._update_state(), self._optimizer.scalar_addresses)
        self._commit()
        return results[0] if averaged is None else sum(results, averaged)

    def arguments(self, split: Split, batch: Sequence[torch.Tensor]) -> Values:
        return split.named(batch, [*self._held, *self._key.tensors, *self.scale])

    def _new_split(self, batch: Sequence[torch.Tensor], sums: Accumulator, is_alone: bool) -> Split:
        """A batch that `is_alone` in its process needs joining only for a mean over them all."""
        model, config = self._gradients, self._setup.config
        one_batch, joined = None, by_examples(model, are_sums=self._noise is not None)
        if self._noise is None and config.micro_batches == "exact":
            if not is_alone:
                refuse_running_statistics(model, self._trace.successors)
            found = None
            try:
                found = self._one_batch(batch, joins_branches=bool(self.outcomes) and not is_alone)
            except UnsupportedError:
                if not is_alone:
                    raise
            if found and (found.joined.spans_processes or not is_alone):
                one_batch, joined = found, found.joined
            else:
                joined = dataclasses.replace(joined, spans_processes=False)
        for known in self._splits.values():
            if known.one_batch is one_batch:
                return known
        model = model.replace(outputs={**model.outputs, **self._results})
        is_shared = sums.group is not None
        split = Split(model, joined, one_batch, self._optimizer, is_shared, self._once())
        values = {**self.arguments(split, batch), **sums.sums_for(split)}
        update = updated(split.gradients, self._optimizer, config)
        split.compile(self._compile, values, update, self._update_state())
        return split

    def _once(self) -> Mapping[str, Tensor]:
        """The updates that wait for the last micro-batch."""
        model = self._gradients
        if self._noise is not None:
            return model.updates
        updates = {name: model.updates[name] for name in self._trace.model.updates}
        return deferred(model, updates) if self._setup.config.micro_batches == "exact" else {}

    def _one_batch(self, batch: Sequence[torch.Tensor], joins_branches: bool) -> OneBatch:
        if joins_branches not in self._one_batches:
            self._one_batches[joins_branches] = OneBatch(
                self._trace,
                self._optimizer.weights,
                batch,
                self._retrace,
                joins_branches,
                self._scaling,
            )
        return self._one_batches[joins_branches]

    def _refuse_counted_lengths(self, batch: Sequence[torch.Tensor]) -> None:
        shapes = [x.shape[1:] for x in batch]
        first = self._setup.first_shapes.setdefault(tuple(map(len, shapes)), shapes)
        if shapes != first:
            resized = [tiled(x, (len(x), *rest)) for x, rest in zip(batch, first, strict=True)]
            require_same_updates(self._trace.model, self._retrace(resized).model)

    def _retrace(self, batch: Sequence[torch.Tensor]) -> Trace:
        return self._import(self._request(self._form.build(batch), self.python.lifted))

    def _request(self, batch: Sequence[Any], lifted: Sequence[Place] | None) -> Request:
        return Request(batch, lifted, self.axes, self.outcomes)

    def _commit(self) -> None:
        if not (self._scaling and self._optimizer.is_first):  # Else the first step was skipped.
            self._optimizer.commit()
        if self._noise is not None:
            self._noise.account.commit()

    def _whole_state(self) -> list[torch.Tensor]:
        return [*self._held, *self._key.tensors, *self.scale, *self._update_state()]

    def _update_state(self) -> list[torch.Tensor]:
        return [*self._noise_state, *self._optimizer.tensors]
