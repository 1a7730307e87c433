"""Compile ahead of time: to a `.pbk` file, or to a library for C."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from pullback.backends.runtime.bundle import Bundle, write_bundle
from pullback.backends.runtime.files import AnyPath, require_writable
from pullback.backends.runtime.interface import Interface, Role
from pullback.compiler.jit.module import Blueprint, named_leaves, port
from pullback.compiler.training.model import Model
from pullback.ir import Stage, trees
from pullback.ir.errors import UnsupportedError


def module_of(
    model: Model,
    call: tuple[Sequence[str], Mapping[str, Any]] | None = None,
    like: Stage | None = None,
) -> Blueprint:
    """`call` names the positional arguments, and holds all. By default they are just the inputs.

    The layouts, the typical sizes and the options are those of `like`.
    """
    first = next(iter(model.outputs))
    guarded = {**model.outputs, first: model.domain.guard(model.outputs[first])}
    graph = model.replace(outputs=guarded).graph
    names, constants = (list(model.inputs), {}) if call is None else named_leaves(call[1])
    roles = [(name, Role.INPUT) for name in names] + [(n, x.role) for n, x in model.state.items()]
    layouts = [None] * len(roles) if like is None else like.input_layouts
    described = zip(roles, graph.inputs, layouts, strict=True)
    ports = [port(name, role, x, layout) for (name, role), x, layout in described]
    interface = Interface(
        "step" if model.hyperparameters else "function",
        ports + [port(name, Role.OUTPUT, y.node) for name, y in model.outputs.items()],
        model.domain.spans,
        (),
        names if call is None else call[0],
        trees.flatten(tuple(model.outputs) if len(model.outputs) > 1 else first)[1],
        constant_arguments=constants,
        state_dict=model.state_dict,
        hyperparameters=model.hyperparameters,
        privacy=None if model.privacy is None else dataclasses.asdict(model.privacy),
    )
    values = {name: x.value for name, x in model.state.items() if x.role.is_stored}
    if like is None:
        return Blueprint(graph, interface, values, model.aliases)
    return Blueprint(graph, interface, values, model.aliases, like.typical_sizes, like.options)


def save(module: Blueprint, path: AnyPath, target: str) -> None:
    require_writable(path)
    interface, executable = module.compile(target)
    write_bundle(path, Bundle(interface, module.state, executable.stored(), executable.explain()))


def emit_c(module: Blueprint, folder: AnyPath, name: str, target: str) -> None:
    from pullback.backends.cpu.aot.c_folder import CFolder
    from pullback.backends.cpu.aot.c_interface import c_files, require_c_ports
    from pullback.backends.cpu.executable import NativeStage

    destination = CFolder(folder, name)
    destination.require_writable()
    require_c_ports(module.interface)
    interface, executable = module.in_row_major.compile(target)
    if not isinstance(executable, NativeStage):
        raise UnsupportedError(f"a library for C: expected a cpu target, got {target}")
    destination.write(c_files(name, executable.linkable, interface, module.state))
