"""A torch model and its loss, traced for one state of theirs and one form of batch."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.compiler import driver
from pullback.compiler.frontends.torch import autocast
from pullback.compiler.frontends.torch.axes import Axes
from pullback.compiler.frontends.torch.batches import Form, flatten_batch
from pullback.compiler.frontends.torch.branches import Outcomes
from pullback.compiler.frontends.torch.capture import Objective
from pullback.compiler.frontends.torch.domain import domain_of
from pullback.compiler.frontends.torch.importer import import_loss
from pullback.compiler.frontends.torch.trace import Trace
from pullback.compiler.jit.python.places import Place
from pullback.compiler.training.domain import Domain
from pullback.compiler.training.model import Model
from pullback.compiler.training.step import differentiated
from pullback.ir.errors import UnsupportedError
from pullback.ir.lazy import cached_property
from pullback.ir.stage import Options
from pullback.torch import tf32
from pullback.torch.guards import StepGuards
from pullback.torch.in_place import InPlace
from pullback.torch.keys import RandomKey
from pullback.torch.tensors import footprint, metadata_of


@dataclass(frozen=True)
class Compiler:
    """One for all programs of a step."""

    target: str | None
    """By default, that of the device that the model is on."""
    options: Options
    _programs: weakref.WeakKeyDictionary[InPlace, object] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    """Each with what it is for, besides its graph."""

    def __call__(
        self, model: Model, batch: Sequence[torch.Tensor], state: Sequence[torch.Tensor]
    ) -> InPlace:
        """A change in Python often leaves the graph as it was. Its program then serves again."""
        graph = model.graph
        written = [id(model.state[name].value) for name in model.weights if name in model.updates]
        tensors = written, metadata_of(state), [x.device for x in batch], self.options
        purpose = tensors, model.aliases, list(model.state), [x.type for x in graph.inputs]
        for program, own in self._programs.items():
            if own == purpose and driver.is_same(program.compiled.graph, graph):
                return program
        program = InPlace(graph, model.aliases, batch, state, self.target, self.options)
        self._programs[program] = purpose
        return program


class Request(NamedTuple):
    """What to trace, as `import_loss` takes it."""

    batch: Sequence[Any]
    lifted: Sequence[Place] | None
    axes: Axes
    outcomes: Outcomes


class Forward:
    def __init__(
        self, objective: Objective, compile: Compiler, by_example: bool, request: Request
    ) -> None:
        self._objective, self._by_example = objective, by_example
        tensors, self._form = flatten_batch(request.batch, may_be_empty=True)
        self._devices = [x.device for x in tensors]
        self.autocast = autocast.present()
        self._trace = self._import(request)
        self.python, self.extras = self._trace.python, self._trace.extras
        self.axes, self.outcomes = self._trace.axes, self._trace.outcomes
        self.assumptions = self._trace.assumptions(request.batch)
        self._held = list(self._trace.model.values.values())
        self._guards = StepGuards(self._trace, self._held)
        device = next((x.device.type for x in (*tensors, *self._held) if not x.is_cpu), "cpu")
        self._tf32 = tf32.for_target(compile.target or device, compile.options)
        self._compile = dataclasses.replace(
            compile, options=tf32.applied(self._tf32, compile.options)
        )
        self._evaluation_key = RandomKey(self._trace.model)
        # One example's results say nothing of the batch's.
        returned, written = ({}, {}) if by_example else (self._trace.returned, self._trace.written)
        self.written = [int(name.removeprefix("written/")) for name in written]
        """The positions of the batch's tensors that the code changes in place."""
        self.replaced = self._trace.replaced
        live = self._trace.model.values
        self._overwritten = {
            live[x].untyped_storage().data_ptr(): x for x in self._trace.overwritten
        }
        """By their memory, the names of the state that the code itself writes to."""
        self._batch: Sequence[torch.Tensor] = ()
        self._first_kept = len(returned) + len(written)
        self._results = {**returned, **written, **self._trace.kept, **self._trace.former}
        """The outputs that follow the loss."""
        self._evaluation: InPlace | None = None

    @cached_property
    def domain(self) -> Domain:
        """For a file. It takes further traces, which a second checkpoint need not repeat."""
        return domain_of(self._trace, least_batch=1)

    def suits(self, batch: Sequence[torch.Tensor], form: Form) -> bool:
        has_moved = any(x.device != at for x, at in zip(batch, self._devices, strict=False))
        if form != self._form or has_moved:
            return False
        return self.is_valid(batch) and self._trace.fits(batch)

    def is_valid(self, batch: Sequence[torch.Tensor]) -> bool:
        """Whether torch's modes, the model and Python are as they were traced."""
        if self.autocast != autocast.present() or not tf32.holds(self._tf32):
            return False
        return self._guards.hold(batch)

    def require_types(self, batch: Sequence[torch.Tensor], form: Form) -> None:
        """Raises what its program would, for a batch of the same form and other shapes."""
        if form == self._form:
            self._trace.require_types(batch)

    def require_apart(self, batch: Sequence[torch.Tensor]) -> None:
        """The program reads the batch as it was before the call, and would miss such a write."""
        for i, x in enumerate(batch if self._overwritten else ()):
            name = self._overwritten.get(x.untyped_storage().data_ptr())
            if name and np.shares_memory(footprint(x), footprint(self._trace.model.values[name])):
                raise UnsupportedError(
                    f"{name} is changed in place: expected batch[{i}] to share no memory "
                    "with it; pass a clone"
                )

    def receive(self, batch: Sequence[torch.Tensor]) -> None:
        """Before each call that may have `written` some, or `replaced` some state."""
        for name in self.replaced:
            _part_from_views(self._trace.model.state[name].value)
        for i in self.written:
            x, others = batch[i], [*batch[:i], *batch[i + 1 :], *self._held]
            repeats = any(n > 1 and not step for n, step in zip(x.shape, x.stride(), strict=True))
            is_shared = repeats or self._form.pairs.get(i, False)  # as `conj()` is with its base
            if is_shared or any(np.shares_memory(footprint(x), footprint(y)) for y in others):
                raise UnsupportedError(
                    f"batch[{i}] is changed in place: expected it to share no memory with itself "
                    "or another tensor; pass a clone"
                )
        self._batch = batch if self.written else ()

    def evaluate(self, batch: Sequence[torch.Tensor], writes: bool = True) -> Any:
        """The forward pass alone. If it `writes`, then to all but weights and modules' buffers."""
        state = [*self._held, *self._evaluation_key.tensors]
        if self._evaluation is None:
            model, buffers = self._trace.model, set(map(id, self.python.buffers))
            updates = {
                name: new
                for name, new in model.updates.items()
                if writes and id(model.state[name].value) not in buffers
            }
            model = differentiated(model.replace(updates=updates), {})
            model = model.replace(outputs={**model.outputs, **self._results})
            self._evaluation = self._compile(model, batch, state)
        self._evaluation_key.draw()
        with Uninterrupted():
            loss, *results = self._evaluation(batch, state, [])
            return self.finish(loss, results, writes, rebinds=False)

    def finish(
        self,
        loss: torch.Tensor,
        results: list[torch.Tensor],
        writes: bool = True,
        rebinds: bool = True,
    ) -> Any:
        """Repeat the writes to Python, and return what the loss function would."""
        if self._trace.complex:
            results = [
                torch.view_as_complex(y.contiguous()) if name in self._trace.complex else y
                for name, y in zip(self._results, results, strict=True)
            ]
        if writes and self.written:
            values = results[self._first_kept - len(self.written) :]
            with torch.inference_mode(any(map(torch.is_inference, self._batch))):
                for position, new in zip(self.written, values, strict=False):
                    self._batch[position].detach().copy_(new)
        if rebinds and (count := len(self._trace.former)):
            self._trace.rebind(results[-count:])
        if writes and self.python.has_writes:
            self.python.write(self._trace.kept_views.restored(results[self._first_kept :]))
        if self.extras is None or self._by_example:
            return loss
        return self.extras.build([loss, *results])

    def results_in(self, outputs: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        return [outputs[name] for name in self._results]

    def _import(self, request: Request) -> Trace:
        batch, lifted, axes, outcomes = request
        with autocast.restored(self.autocast):
            return import_loss(self._objective, batch, self._by_example, lifted, axes, outcomes)


def _part_from_views(x: torch.Tensor) -> None:
    """As in eager torch they keep the old value, such as those in an earlier `state_dict()`."""
    storage = x.untyped_storage()
    if torch._C._storage_Use_Count(storage._cdata) > 2:  # One is x, and one is `storage`.
        with torch.inference_mode(x.is_inference()):
            x.data = x.detach().clone()
