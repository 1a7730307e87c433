"""`evaluate` and `predict` of a saved step: the model, traced in eval mode."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pullback.backends.runtime.interface import Role
from pullback.compiler.frontends.torch.axes import Axes
from pullback.compiler.frontends.torch.batches import (
    flatten_batch,
    input_names,
    named_arguments,
    tiled,
)
from pullback.compiler.frontends.torch.capture import LossFunction, Objective
from pullback.compiler.frontends.torch.metadata import array_of
from pullback.compiler.jit.arguments import is_tensor, split
from pullback.compiler.jit.python.places import Whole
from pullback.compiler.training.accumulating import after
from pullback.compiler.training.model import RANDOM_KEY, Model
from pullback.compiler.training.step import differentiated
from pullback.ir.errors import UnsupportedError
from pullback.saving import Module
from pullback.torch.forward import Compiler, Forward, Request
from pullback.torch.modes import in_modes
from pullback.torch.step import Setup, Variant


class Readers:
    """It keeps their traces, which a second checkpoint need not repeat."""

    def __init__(self, setup: Setup, witness: Sequence[torch.Tensor] | None) -> None:
        self._setup, self._witness = setup, witness
        self._known: dict[str, _Reader] = {}

    def evaluate(self, step: Module, variant: Variant, batch: Sequence[Any]) -> dict[str, Module]:
        loss_fn, is_private = self._setup.objective.loss_fn, self._witness is not None
        batch = self._public(batch)
        reader = self._traced("evaluate", loss_fn, is_private, batch, variant.axes)
        return {"evaluate": reader.evaluation(step, variant, batch)}

    def predict(self, step: Module, variant: Variant, batch: Sequence[Any]) -> dict[str, Module]:
        batch = [*self._public(batch)[:-1], None]
        count, axes = len(input_names(batch)), variant.axes
        names = {axis: name for axis, name in axes.names.items() if axis[0] < count}
        axes = Axes(tuple(axis for axis in axes.inner if axis[0] < count), names)
        reader = self._traced("predict", _outputs, False, batch, axes)
        return {"predict": reader.prediction(step, variant, batch)}

    def _traced(
        self, name: str, loss_fn: LossFunction, by_example: bool, batch: Sequence[Any], axes: Axes
    ) -> _Reader:
        model, known = self._setup.objective.model, self._known.get(name)
        with in_modes(model, {model: False}):
            tensors, form = flatten_batch(batch, may_be_empty=True)
            if known is None or known.axes != axes or not known.suits(tensors, form):
                objective = Objective(model, loss_fn, has_backward=False)
                request = Request(batch, None, axes, {})
                known = _Reader(objective, self._setup.compile, by_example, request)
                self._known[name] = known
        return known

    def _public(self, batch: Sequence[Any]) -> Sequence[Any]:
        """A private batch must choose neither the way through branches nor a fixed size."""
        if self._witness is None:
            return batch
        tensors, form = flatten_batch(batch, may_be_empty=True)
        stand_ins = []
        for i, x in enumerate(tensors):
            given = self._witness[i] if i < len(self._witness) else x.new_zeros(0)
            shape = (len(given) or 2, *x.shape[1:]) if x.ndim and given.ndim else x.shape
            stand_ins.append(tiled(given, shape).to(x))
        return form.build(stand_ins)


class _Reader(Forward):
    def __init__(
        self, objective: Objective, compile: Compiler, by_example: bool, request: Request
    ) -> None:
        super().__init__(objective, compile, by_example, request)
        # The traces for the domain must find the model in the same mode.
        self._model = self._trace.model.replace(domain=self.domain, updates={})

    def evaluation(self, step: Module, variant: Variant, batch: Sequence[Any]) -> Module:
        self._trace.refuse_fixed_axes(batch)
        extras, results = self._trace.extras_for_file()
        model = differentiated(self._model, {})
        model = model.replace(outputs={**model.outputs, **extras})
        pairs = self._pairs(step, list(extras))
        return step.reader(self._renamed(model, step, variant), results=results, complex=pairs)

    def prediction(self, step: Module, variant: Variant, batch: Sequence[Any]) -> Module:
        self._trace.refuse_fixed_axes(batch)
        extras, whole = self._trace.extras_for_file()
        if whole is None or not extras:
            raise UnsupportedError("expected a model that returns tensors in eval mode, got none")
        loss = self._model.outputs["loss"]
        (first, *rest), results = split(whole.fill([loss, *extras.values()])[1], is_tensor)
        names = results.paths("output")
        outputs = {str(i): y for i, y in enumerate([after(loss, first), *rest])}
        (*positional, _), arguments = named_arguments(batch)
        arguments.popitem()
        return step.reader(
            self._renamed(self._model.replace(outputs=outputs), step, variant),
            positional=positional,
            arguments=arguments,
            results=results,
            output_names=names,
            complex=self._pairs(step, names),
        )

    def _pairs(self, step: Module, names: Sequence[str]) -> set[tuple[str, Role]]:
        returned = zip(names, self._trace.returned, strict=True)
        pairs = {(name, Role.OUTPUT) for name, own in returned if own in self._trace.complex}
        return pairs | {port for port in step.complex if port[1] is not Role.OUTPUT}

    def _renamed(self, model: Model, step: Module, variant: Variant) -> Model:
        """With the step's names for the live tensors. Any other must be a constant."""
        live = variant.live
        name_of = {id(x): name for name, x in live.items()}
        trained = [live[name] for name in live.keys() & step.changing]
        memories = {x.untyped_storage().data_ptr() for x in trained if x.numel()}
        state, stale = {}, self._left_in_python(variant)
        stale += ["the value of a tensor" for x in trained if id(x) in self.python.frozen]
        for name, x in model.pruned().state.items():
            if name == RANDOM_KEY or id(x.value) in name_of:
                state[name_of.get(id(x.value), name)] = x
            elif x.value.untyped_storage().data_ptr() in memories:
                stale.append(name)
            else:
                state[f"constant/{name}"] = x._replace(value=array_of(x.value))
        if stale:
            raise UnsupportedError(
                f"in eval mode, the model reads {stale[0]}, which training changes and a file "
                "would not; keep that in a buffer"
            )
        return model.replace(state=state)

    def _left_in_python(self, variant: Variant) -> list[str]:
        """What it reads of that which a live step writes to Python."""
        written = {(id(x.owner), x.key) for x in variant.python.written}
        own = {(id(x.owner), x.key) for x in self.python.written}
        return [
            x.label
            for x in self.python.guards.places
            if written & ({(id(x.owner), x.key), (id(x.owner), Whole.ITSELF)} - own)
        ]


def _outputs(output: Any, target: None) -> tuple[torch.Tensor, Any]:
    """Stands in for the loss function."""
    return torch.zeros(()), _plain(output)


def _plain(x: Any) -> Any:
    """In tuples, lists and dicts. Any other object, such as a cache, becomes None."""
    if isinstance(x, Mapping):
        return {key: _plain(value) for key, value in x.items()}
    if dataclasses.is_dataclass(x):
        return {field.name: _plain(getattr(x, field.name)) for field in dataclasses.fields(x)}
    if isinstance(x, tuple | list):
        items = [_plain(item) for item in x]
        return items if isinstance(x, list) else tuple(items)
    return x if isinstance(x, torch.Tensor | str | int | float | torch.SymInt) else None
