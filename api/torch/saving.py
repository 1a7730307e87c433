"""A torch model's compiled step as a blueprint that holds all its state."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pullback.backends.runtime.interface import PRIVATE_STEPS, Interface, Role
from pullback.compiler.frontends.torch.domain import domain_of
from pullback.compiler.frontends.torch.importer import ImportedLoss
from pullback.compiler.jit.module import Blueprint, Held, named_leaves, port
from pullback.compiler.program import Program
from pullback.ir import Graph, Tensor, trees
from pullback.ir import primitives as p
from pullback.torch.noise import Noise
from pullback.torch.optimizer import Update


def step_blueprint(
    program: Program,
    batch: Sequence[Any],
    model: torch.nn.Module,
    imported: ImportedLoss,
    update: Update,
    noise: Noise | None,
) -> Blueprint:
    """`program` takes the batch, and then all that `_state` lists."""
    graph, stage = program.graph, program.stage
    domain = domain_of(imported.axes, least_batch=1)
    if domain is not None and not domain.fills_its_spans and (condition := domain.condition):
        loss, *updates = graph.outputs
        graph = Graph(graph.inputs, (condition.guard(Tensor(loss)).node, *updates))
    positional, arguments = _arguments(batch)
    inputs, constants = named_leaves(arguments)
    state = list(_state(imported, update, noise))
    roles = [*((name, Role.INPUT) for name in inputs), *((name, role) for name, role, _ in state)]
    described = zip(roles, graph.inputs, stage.input_layouts, strict=True)
    ports = [port(name, role, x, layout) for (name, role), x, layout in described]
    name_of = {id(live): name for name, live in imported.values.items()}
    entries = model.state_dict(keep_vars=True).items()
    interface = Interface(
        "step",
        [*ports, port("loss", Role.OUTPUT, graph.outputs[0])],
        {} if domain is None else domain.spans,
        (),
        positional,
        trees.LEAF,
        constant_arguments=constants,
        state_dict={key: name_of[id(x)] for key, x in entries if id(x) in name_of},
        hyperparameters=[
            {key: f"optimizer/group_{i}.{key}" for key in method.hyperparameters}
            for i, method in enumerate(update.methods)
        ],
        privacy=None if noise is None else dataclasses.asdict(noise.privacy),
    )
    values = {name: value for name, role, value in state if role.is_stored}
    return Blueprint(graph, interface, values, stage.updates, stage.typical_sizes, stage.options)


def _arguments(batch: Sequence[Any]) -> tuple[list[str], dict[str, Any]]:
    """The names of those that come by position, and all by name. A last dict holds keywords."""
    *inputs, target = [dict(x) if isinstance(x, Mapping) else x for x in batch]
    named = {"input" if len(inputs) == 1 else f"input_{i}": x for i, x in enumerate(inputs)}
    keywords = inputs[-1] if isinstance(inputs[-1], dict) else {}
    if keywords and not keywords.keys() & {*named, "target"}:
        named.popitem()
        return [*named, "target"], {**named, **keywords, "target": target}
    return [*named, "target"], {**named, "target": target}


def _state(imported: ImportedLoss, update: Update, noise: Noise | None) -> Iterator[Held]:
    for name in (*imported.parameters, *imported.buffers):
        yield name, Role.STATE, imported.values[name].numpy(force=True)
    if imported.key is not None:
        # The key that the next step would draw, without drawing it.
        twin = torch.Generator().set_state(torch.get_rng_state())
        yield "random/key", Role.KEY, np.array(int(torch.tensor(0).random_(generator=twin)))
    if noise is not None:
        seed = None if noise.privacy.seed is None else noise.privacy.key()
        yield "privacy/key", Role.SECRET if seed is None else Role.STATE, np.array(seed or 0)
        yield PRIVATE_STEPS, Role.STATE, noise.steps.numpy()
    for slot, x in zip(update.slots, update.state, strict=True):
        yield f"optimizer/{slot.label}", Role.STATE, x.numpy(force=True)
    inputs, scalars = update.phase.inputs, update.scalars
    for node, value in zip(inputs[len(inputs) - len(scalars) :], scalars, strict=True):
        assert isinstance(node.op, p.Input)
        role = Role.FIRST if node.dtype == bool else Role.STATE
        yield f"optimizer/{node.op.label}", role, np.array(value)
