"""A torch model's gradients, or its whole training step, as an ONNX file."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pullback.backends.runtime.calls import read_sizes
from pullback.backends.runtime.interface import Role
from pullback.compiler.driver import collector_paused, compile_graph
from pullback.compiler.frontends.torch.axes import AxisHistory, first_lengths
from pullback.compiler.frontends.torch.batches import flatten_batch, input_names
from pullback.compiler.frontends.torch.capture import Objective
from pullback.compiler.frontends.torch.captured_model import is_parameter
from pullback.compiler.frontends.torch.domain import domain_of
from pullback.compiler.frontends.torch.importer import import_loss
from pullback.compiler.frontends.torch.metadata import array_of
from pullback.compiler.jit.dynamic_axes import DynamicAxes, parse
from pullback.compiler.training.model import Model
from pullback.compiler.training.privacy import Privacy
from pullback.compiler.training.scaling import GROWTH_TRACKER, SCALE
from pullback.compiler.training.step import (
    StepConfig,
    differentiated,
    noised,
    step_gradients,
    updated,
)
from pullback.ir import Array, Graph, Tensor, as_tensor
from pullback.ir.errors import ArgumentError, DTypeError
from pullback.ir.types import widened
from pullback.onnx.eager import EagerOracle
from pullback.onnx.export import export_graph
from pullback.onnx.keys import with_given_key
from pullback.onnx.rng_stub import StubbedDraws, stubbed
from pullback.onnx.self_check import check_results, precision_of
from pullback.torch.optimizer import optimizer_for, refuse_own_updates

_EXAMPLE_KEY = np.array(1, np.int64)


@collector_paused()
def export_torch(
    objective: Objective,
    original: torch.optim.Optimizer | None,
    batch: Sequence[Any],
    path: str | os.PathLike[str],
    config: StepConfig,
    dynamic_axes: DynamicAxes | None,
    fixed_sizes: bool,
    opset: int,
    check: bool,
    wrt: Sequence[str] | None = None,
    per_example: bool = False,
) -> None:
    """A step if there is an optimizer, and otherwise the gradients by `wrt`."""
    if fixed_sizes and dynamic_axes:
        raise ArgumentError("export: expected dynamic_axes or fixed_sizes, got both")
    tensors, form = flatten_batch(batch)
    if (privacy := config.privacy) is not None:
        privacy = dataclasses.replace(privacy, seed=None).for_batches_of(len(tensors[-1]))
    config = dataclasses.replace(config, privacy=privacy)
    _, axes = AxisHistory(parse(dynamic_axes)).after(batch)
    # A custom backward gives gradients only to the tensors that require one.
    pairs = zip(input_names(batch), tensors, strict=True)
    wanted = [wrt] if isinstance(wrt, str) else wrt or ()
    traced = [_as_variable(x) if {name, f"batch.{name}"} & {*wanted} else x for name, x in pairs]
    by_example = per_example or privacy is not None
    trace = import_loss(objective, form.build(traced), by_example, axes=axes)
    if fixed_sizes and not trace.fits(tensors):
        trace = trace.at(first_lengths(tensors))  # The model treats a batch of one otherwise.
    trace.refuse_fixed_axes(batch)
    extras, _ = trace.extras_for_file()
    model, live = trace.model, trace.model.values
    names = [f"batch.{name}" if name in live else name for name in input_names(batch)]
    model = model.replace(inputs=dict(zip(names, model.inputs.values(), strict=True)))
    example = {name: array_of(x) for name, x in zip(names, tensors, strict=True)}
    if original is None:
        optimizer, variables, model = None, _variables(model, wrt), model.replace(updates={})
    else:
        refuse_own_updates(objective, "export_step")
        optimizer = optimizer_for(original, model, trace.python.written)
        optimizer.load()
        variables = dict(optimizer.weights)
    scaling = {} if optimizer is None else config.scaling(model, variables)
    derive = differentiated if optimizer is None else step_gradients
    gradients = derive(model.holding(scaling), variables, privacy)
    idle = _idle_buffers(gradients.replace(outputs={**gradients.outputs, **extras}))
    gradients = gradients.replace(state={n: x for n, x in gradients.state.items() if n not in idle})
    eager = EagerOracle(objective, form, live, names, [*variables], per_example, config, optimizer)
    eager.bags = trace.bags
    # The first scale is meant to overflow, and a step that is skipped would prove nothing.
    overrides = {scaling[SCALE].label: np.ones((), "float32")} if scaling else {}
    eager.counter = scaling[GROWTH_TRACKER].label if scaling else None

    def finished(privacy: Privacy | None) -> _File:
        if optimizer is None:
            return _File(noised(gradients, privacy), example, extras)
        step = updated(gradients, optimizer, dataclasses.replace(config, privacy=privacy))
        return _File(step.with_values(optimizer.values), example, extras)

    file = finished(privacy)
    if check and file.draws:
        # Without noise, which would hide any error. The file is then compared with the IR.
        quiet = finished(dataclasses.replace(privacy, noise_multiplier=0)) if privacy else file
        quiet.check_without_chance(eager, overrides)
    fed = [name for name in (*names, "random_key") if name in file.values]
    types = [x.type for x in model.inputs.values()]
    export_graph(
        file.graph,
        path,
        input_names=list(file.values),
        output_names=file.outputs,
        initializers={name: value for name, value in file.values.items() if name not in fed},
        example=[file.values[name] for name in fed] if check else None,
        oracle=None if file.draws else file.oracle(eager),
        successors=file.successors,
        overrides=overrides,
        opset=opset,
        condition=None if fixed_sizes else domain_of(trace).condition,
        sizes=read_sizes(types, [x.shape for x in tensors]) if fixed_sizes else None,
    )


class _File:
    """A model as ONNX has it: with no runner to keep its state, and with one key for all draws."""

    def __init__(self, model: Model, example: dict[str, Array], extras: dict[str, Tensor]) -> None:
        model = model.replace(outputs={**model.outputs, **extras})
        values = {name: x.value for name, x in model.state.items() if torch.is_tensor(x.value)}
        model = model.with_values({name: array_of(x) for name, x in values.items()})
        model = with_given_key(model)
        flags = {name: as_tensor(False) for name, x in model.state.items() if x.role is Role.FIRST}
        state, written = model.state, {**model.updates, **flags}
        updates = {name: written[name] for name in state if name in written}
        model = model.replace(updates=updates)
        self.draws = model.key is not None
        given = example | model.values | {"random_key": _EXAMPLE_KEY}
        self.values = {name: given[name] for name in model.leaves}
        """For each input, the example's value or the default."""
        self.successors = {f"{state[name].label}_next": state[name].label for name in updates}
        results = dict(zip([*model.outputs, *self.successors], model.graph.outputs, strict=True))
        self.outputs = [*(name for name in results if name not in extras), *extras]
        self.graph = Graph(model.graph.inputs, tuple(results[name] for name in self.outputs))

    def oracle(self, eager: EagerOracle) -> EagerOracle:
        updated = list(self.successors.values())
        return dataclasses.replace(eager, inputs=list(self.values), updated=updated)

    def check_without_chance(self, eager: EagerOracle, overrides: dict[str, Array]) -> None:
        program, values = compile_graph(stubbed(self.graph), "reference"), self.values | overrides

        def run() -> dict[str, Array]:
            return dict(zip(self.outputs, program(*values.values()), strict=True))

        with StubbedDraws(widened(precision := precision_of(self.graph))):
            check_results(run, values, self.oracle(eager), precision, self.successors)


def _idle_buffers(model: Model) -> set[str]:
    """In training mode, batch norm's running statistics take no part in the loss."""
    read = set(model.graph.nodes)
    idle = {n for n, x in model.state.items() if x.tensor.node not in read} - set(model.updates)
    live = {name: model.state[name].value for name in idle}
    return {name for name, x in live.items() if torch.is_tensor(x) and not is_parameter(x)}


def _as_variable(x: torch.Tensor) -> torch.Tensor:
    """No leaf, since the model may write into it."""
    with torch.inference_mode(False):
        return x.clone().requires_grad_(x.is_floating_point()).clone()


def _variables(model: Model, wrt: Sequence[str] | None) -> dict[str, Tensor]:
    known = dict(model.inputs) if model.examples is None else {}
    known |= {n: model.state[n].tensor for n, x in model.values.items() if is_parameter(x)}
    names = model.weights if wrt is None else [wrt] if isinstance(wrt, str) else wrt
    if not names:
        raise ArgumentError("export: expected a parameter that requires grad, got none")
    for name in names:
        if name not in known:
            raise ArgumentError(f"wrt: expected names among {', '.join(known)}; got {name!r}")
        if not known[name].type.is_float:
            raise DTypeError(f"wrt: expected floats, got {name}, a {known[name].type}")
    return {name: known[name] for name in names}
