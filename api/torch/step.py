"""A training step, compiled for one state of a torch model, on the memory of its own tensors."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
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
from pullback.compiler.jit.python.places import Place
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.training.domain import Domain
from pullback.compiler.training.joining import by_examples
from pullback.compiler.training.model import RANDOM_KEY, Model
from pullback.compiler.training.step import StepConfig, differentiated, updated
from pullback.ir import Graph
from pullback.ir.errors import UnsupportedError
from pullback.ir.lazy import cached_property
from pullback.ir.stage import Options
from pullback.saving import Module
from pullback.torch.accumulation import Accumulator
from pullback.torch.guards import StepGuards
from pullback.torch.in_place import InPlace
from pullback.torch.noise import Noise, new_scalar
from pullback.torch.optimizer import TorchOptimizer, own_updates, refuse_own_updates, rules_of
from pullback.torch.split import Split, Values
from pullback.torch.tensors import metadata_of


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
    programs: weakref.WeakKeyDictionary[InPlace, object] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    """Those of all variants, each with what it is for besides its graph."""


class Variant:
    """The step for one state of the model, one structure of the optimizer and one form of batch.

    It is compiled whole, or split, when each is first needed.
    """

    def __init__(
        self, setup: Setup, example: Sequence[Any], lifted: Sequence[Place] | None
    ) -> None:
        """`lifted` is as in `import_loss`."""
        self._setup, self._noise, objective = setup, setup.noise, setup.objective
        tensors, self._form = flatten_batch(example, may_be_empty=True)
        self._devices = [x.device for x in tensors]
        if self._noise is not None:
            refuse_own_updates(objective, "a private step")
        rules_of(setup.optimizer)  # refuses before the long work of tracing
        self._trace = import_loss(objective, example, self._noise is not None, lifted)
        model = self._trace.model
        self._held = list(model.values.values())
        self._guards = StepGuards(self._trace, self._held)
        self.python = self._trace.python
        self._kept = {f"kept/{i}": x for i, x in enumerate(self._trace.kept)}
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
        return self.is_valid(batch) and self._trace.suits(lengths_of(batch))

    def is_valid(self, batch: Sequence[torch.Tensor]) -> bool:
        """Whether the optimizer, the model and Python are as they were traced."""
        return self._optimizer.is_valid() and self._guards.hold(batch)

    def compile_whole(self, batch: Sequence[torch.Tensor]) -> InPlace:
        self._optimizer.load()
        if self._whole is None:
            self._step = updated(self._gradients, self._optimizer, self._setup.config)
            step = self._step.replace(outputs={**self._step.outputs, **self._kept})
            self._whole = self._compile(step, batch, self._whole_state())
        self.latest = [self._whole]
        return self._whole

    def run_whole(self, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        whole, optimizer = self.compile_whole(batch), self._optimizer
        if self._noise is not None:
            self._noise.draw()
        self._draw_keys()
        with Uninterrupted():
            loss, *kept = whole(batch, self._whole_state(), optimizer.scalar_addresses)
            optimizer.commit()
            if self.python.writes.places:
                self.python.write(kept)
        return loss

    def dry_run(self, batch: Sequence[torch.Tensor]) -> Callable[[], object]:
        """A step on copies of all state, in this process alone."""
        whole = self.compile_whole(batch)
        state = [x.detach().clone() for x in self._whole_state()]
        return lambda: whole(batch, state, self._optimizer.scalar_addresses)

    def module(self, batch: Sequence[Any], tensors: Sequence[torch.Tensor]) -> Module:
        """The next step, with all its state, to be saved."""
        if self.python.lifted:
            return Variant(self._setup, batch, None)._module(batch, tensors)
        self._trace.refuse_carried_state("a file")
        return self._module(batch, tensors)

    def _module(self, batch: Sequence[Any], tensors: Sequence[torch.Tensor]) -> Module:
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

    def accumulate(self, split: Split, batch: Sequence[torch.Tensor], sums: Accumulator) -> Values:
        self._draw_keys()
        return sums.add(split, batch, self.arguments(split, batch))

    def write(self, outputs: Values) -> None:
        """Leave in Python what the forward pass of that micro-batch would have."""
        if self.python.writes.places:
            self.python.write([outputs[name] for name in self._kept])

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
        model = model.replace(outputs={**model.outputs, **self._kept})
        split = Split(model, joined, one_batch, weights, sums.group is not None)
        values = {**self.arguments(split, batch), **sums.sums_for(split)}
        update = updated(split.gradients, self._optimizer, config)
        split.compile(self._compile, values, update, self._update_state())
        return split

    def _retrace(self, batch: Sequence[torch.Tensor]) -> Trace:
        return import_loss(
            self._setup.objective, self._form.build(batch), lifted=self.python.lifted
        )

    @cached_property
    def _domain(self) -> Domain:
        """Finding it takes further traces, which a second checkpoint need not repeat."""
        return domain_of(self._trace, least_batch=1)

    def _compile(
        self, step: Model, batch: Sequence[torch.Tensor], state: Sequence[torch.Tensor]
    ) -> InPlace:
        """A change in Python often leaves the graph as it was. Its program then serves again."""
        setup, graph = self._setup, step.graph
        tensors = list(map(id, self.trained)), metadata_of(state), [x.device for x in batch]
        purpose = tensors, step.aliases, list(step.state), [x.type for x in graph.inputs]
        for program, own in setup.programs.items():
            if own == purpose and _is_same(program.compiled.graph, graph):
                return program
        program = InPlace(graph, step.aliases, batch, state, setup.target, setup.options)
        setup.programs[program] = purpose
        return program

    def _whole_state(self) -> list[torch.Tensor]:
        return [*self._held, *self._keys, *self._noise_state, *self._optimizer.tensors]

    def _update_state(self) -> list[torch.Tensor]:
        return [*self._noise_state, *self._optimizer.tensors]

    def _draw_keys(self) -> None:
        """From torch's generator, so that `torch.manual_seed` decides them."""
        for key in self._keys:
            key.random_()


def _is_same(one: Graph, other: Graph) -> bool:
    one, other = inline_calls(one), inline_calls(other)
    return one.outputs == other.apply(one.inputs)
