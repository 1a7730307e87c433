"""Compile ahead of time: to a `.pbk` file, or to a library for C."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pullback.backends import Executable
from pullback.backends.runtime.bundle import Bundle, write_bundle
from pullback.backends.runtime.files import AnyPath, require_writable
from pullback.backends.runtime.interface import Interface, Port, Role, Span
from pullback.compiler import driver
from pullback.compiler.jit.arguments import Template, is_tensor, split
from pullback.compiler.training.model import Model
from pullback.ir import Array, Layout, trees
from pullback.ir.errors import UnsupportedError
from pullback.ir.stage import DEFAULTS, Options, row_major


@dataclass(frozen=True)
class Module:
    """A model to be saved, before it is compiled for any target.

    By default it takes the model's inputs and returns its outputs, under their own names.
    """

    model: Model
    options: Options = DEFAULTS
    typical_sizes: Mapping[str, int] = field(default_factory=dict)
    positional: Sequence[str] = ()
    arguments: Mapping[str, Any] | None = None
    """By name, with a tensor wherever the model has an input. Other leaves are compiled in."""
    results: Template | None = None
    layouts: Sequence[Layout] = ()
    """Of the inputs and the state. By default row-major."""
    ledger: str | None = None
    """Of a private step's updates so far."""
    complex: Collection[tuple[str, Role]] = ()
    """The ports that hold pairs."""

    @property
    def state(self) -> dict[str, Array]:
        return {name: x.value for name, x in self.model.state.items() if x.role.is_stored}

    @property
    def interface(self) -> Interface:
        """Without what only the compiler knows."""
        model, positional, results = self.model, self.positional, self.results
        inputs, outputs, constants = list(model.inputs), list(model.outputs), {}
        if self.arguments is None:
            positional = inputs
        else:
            leaves, structure = trees.flatten(dict(self.arguments))
            pairs = list(zip(structure.paths(""), leaves, strict=True))
            inputs = [path for path, leaf in pairs if is_tensor(leaf)]
            constants = {path: repr(leaf) for path, leaf in pairs if not is_tensor(leaf)}
        if results is None:
            tensors = tuple(model.outputs.values())
            _, results = split(tensors if len(tensors) > 1 else tensors[0], is_tensor)
        else:
            _require_plain_keys(results.structure)
            if not model.hyperparameters:  # A step has named its loss and its extra results.
                outputs = results.paths("output")
        roles = [(name, Role.INPUT) for name in inputs]
        roles += [(name, x.role) for name, x in model.state.items()]
        roles += [(name, Role.OUTPUT) for name in outputs]
        types = [x.type for x in model.graph.inputs] + [y.type for y in model.outputs.values()]
        layouts = [*self.layouts, *(row_major(type.rank) for type in types[len(self.layouts) :])]
        described = zip(roles, types, layouts, strict=True)
        return Interface(
            "step" if model.hyperparameters else "function",
            [Port(*key, type, layout, key in self.complex) for key, type, layout in described],
            model.domain.spans,
            (),
            positional,
            results.structure,
            {i: leaf for i, leaf in enumerate(results.leaves) if isinstance(leaf, str | None)},
            constants,
            model.state_dict,
            model.hyperparameters,
            {**dataclasses.asdict(model.privacy), "ledger": self.ledger} if model.privacy else None,
        )

    def compile(self, target: str) -> tuple[Interface, Executable]:
        interface, model = self.interface, self.model
        guarded = {name: model.domain.guard(model.outputs[name]) for name in [*model.outputs][:1]}
        changing = {*model.updates, *interface.settings}
        frozen = [
            i
            for i, (name, x) in enumerate(model.state.items(), len(model.inputs))
            if x.role is Role.STATE and name not in changing
        ]
        program = driver.compile_graph(
            model.replace(outputs={**model.outputs, **guarded}).graph,
            target,
            updates=model.aliases,
            input_layouts=self.layouts,
            typical_sizes=self.typical_sizes,
            options=self.options,
            frozen=frozen,
        )
        spans = {name: interface.sizes.get(name, Span()) for name in program.stage.typical_sizes}
        interface = dataclasses.replace(
            interface, sizes=spans, assertions=program.assertions, counts=program.counts
        )
        return interface, program.executable


def _require_plain_keys(structure: trees.Structure) -> None:
    for key, child in zip(structure.keys, structure.children, strict=True):
        if type(key) not in (int, str):
            raise UnsupportedError(
                f"expected results whose keys are strings or integers, got {key!r}"
            )
        _require_plain_keys(child)


def save(module: Module, path: AnyPath, target: str) -> None:
    require_writable(path)
    interface, executable = module.compile(target)
    write_bundle(path, Bundle(interface, module.state, executable.stored(), executable.explain()))


def emit_c(module: Module, folder: AnyPath, name: str, target: str) -> None:
    from pullback.backends.cpu.aot.c_folder import CFolder
    from pullback.backends.cpu.aot.c_interface import c_files, require_c_ports
    from pullback.backends.cpu.executable import NativeStage

    destination = CFolder(folder, name)
    destination.require_writable()
    require_c_ports(module.interface)
    interface, executable = dataclasses.replace(module, layouts=()).compile(target)
    if not isinstance(executable, NativeStage):
        raise UnsupportedError(f"a library for C: expected a cpu target, got {target}")
    destination.write(c_files(name, executable.linkable, interface, module.state))
