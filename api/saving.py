"""Compile ahead of time: to a `.pbk` file, a library for C, or a module for JavaScript."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from pullback.backends import Executable, backend_for
from pullback.backends.runtime.bundle import Bundle, Stage, write_bundle
from pullback.backends.runtime.files import AnyPath, require_writable
from pullback.backends.runtime.interface import (
    ENTRY_POINTS,
    READ_ONLY,
    Interface,
    Port,
    Role,
    Span,
)
from pullback.compiler import driver
from pullback.compiler.compiled_graph import CompiledGraph
from pullback.compiler.jit.arguments import Template, is_tensor, split
from pullback.compiler.training.accumulating import weight_of
from pullback.compiler.training.model import RANDOM_KEY, Model
from pullback.ir import Array, Graph, Layout, as_tensor, trees
from pullback.ir.errors import ArgumentError, PullbackError, UnsupportedError
from pullback.ir.stage import DEFAULTS, Options, row_major

if TYPE_CHECKING:
    from pullback.backends.cpu.aot.c_folder import CFolder
    from pullback.backends.cpu.aot.c_tables import CProgram

EntryPoints: TypeAlias = Collection[str] | None
Stages: TypeAlias = dict[str, tuple[Interface, Executable]]
Makers: TypeAlias = Mapping[str, Callable[[], Mapping[str, "Module"]]]
"""For each entry point but `run`, what makes its stages."""
Programs: TypeAlias = dict[str, tuple[object, CompiledGraph]]
"""Each stage as it was last compiled, and what for. The next checkpoint need only link them."""

WASM_TARGET = "cpu:wasm32"
_READERS_KEY = "random/eval_key"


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
    output_names: Sequence[str] | None = None
    others: Mapping[str, Module] = field(default_factory=dict)
    """A step's further stages. Their stored state is a part of this one's."""
    absent: Mapping[str, str] = field(default_factory=dict)
    """Why a step lacks each entry point that it does."""
    required: Collection[str] = ()
    """The entry points without which saving fails."""
    programs: Programs = field(default_factory=dict)
    live: Mapping[str, CompiledGraph] = field(default_factory=dict)
    """By its target, a program for the same inputs and options, which may serve for this stage."""

    @property
    def state(self) -> dict[str, Array]:
        return {name: x.value for name, x in self.model.state.items() if x.role.is_stored}

    @property
    def changing(self) -> frozenset[str]:
        """The state that is not frozen."""
        settings = (name for group in self.model.hyperparameters for name in group.values())
        return frozenset([*self.model.updates, *settings])

    @property
    def interface(self) -> Interface:
        """Without what only the compiler knows."""
        model, positional, results = self.model, self.positional, self.results
        inputs, outputs, constants = list(model.inputs), self.output_names or model.outputs, {}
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

    def stage(self, model: Model, **changes: Any) -> Module:
        """Another, for the same state and for the first so many of the same inputs."""
        own = self.interface.ports
        layouts = [port.layout for port in own[: len(model.inputs)]]
        known = {port.name: port for port in self.interface.held}
        for name, x in model.state.items():
            like = known.get(weight_of(name) if x.role is Role.SUM else name)
            layouts.append(row_major(x.tensor.ndim) if like is None else like.layout)
        model = model.replace(state_dict={}, hyperparameters=(), privacy=None)
        return dataclasses.replace(self, model=model, layouts=layouts, live={}, **changes)

    def reader(self, model: Model, **changes: Any) -> Module:
        """A stage that changes nothing. It takes for constants what the step does not hold.

        Any key is drawn afresh for each call, since counting the calls would be a change.
        """
        state = dict(model.state)
        if (key := state.pop(RANDOM_KEY, None)) is not None:
            state[_READERS_KEY] = key._replace(role=Role.SECRET)
        model = model.replace(state=state, updates={})
        loose = state.keys() - {*self.model.state, _READERS_KEY}
        model = model.substituting({name: as_tensor(state[name].value) for name in loose})
        # As for inference: one example must keep all threads busy, and then more will too.
        firsts = [str(x.shape[0]) for x in model.inputs.values() if x.ndim > 1]
        typical = {**self.typical_sizes, **dict.fromkeys(firsts, 1)}
        return self.stage(model.pruned(), typical_sizes=typical, **changes)

    def with_entry_points(self, makers: Makers, wanted: EntryPoints) -> Module:
        """By default with all that can be made. Those that are `wanted` must be."""
        if isinstance(wanted, str) or set(wanted or ()) - set(ENTRY_POINTS):
            known = ", ".join(ENTRY_POINTS)
            raise ArgumentError(f"entry_points: expected a list among {known}; got {wanted!r}")
        others: dict[str, Module] = {}
        absent: dict[str, str] = {}
        for name, make in makers.items():
            if wanted is not None and name not in wanted:
                absent[name] = "it was left out; save the step again with that entry point"
                continue
            with _noting_absence(name, absent, wanted or ()):
                others |= make()
        return dataclasses.replace(self, others=others, absent=absent, required=wanted or ())

    def without_layouts(self) -> Module:
        others = {name: own.without_layouts() for name, own in self.others.items()}
        return dataclasses.replace(self, layouts=(), others=others)

    def compile(self, target: str) -> tuple[Stages, dict[str, str]]:
        """The stages, and why any entry point is absent."""

        def compiled(name: str, own: Module) -> tuple[Interface, Executable]:
            changing = () if name in READ_ONLY else self.changing
            return own._compile(name, target, changing, self.programs)

        stages, absent = {"run": compiled("run", self)}, dict(self.absent)
        for entry, group in itertools.groupby(self.others, _entry_point_of):
            with _noting_absence(entry, absent, self.required):
                stages |= {name: compiled(name, self.others[name]) for name in group}
        return stages, absent

    def _compile(
        self, stage: str, target: str, changing: Collection[str], programs: Programs
    ) -> tuple[Interface, Executable]:
        interface, model = self.interface, self.model
        guarded = {name: model.domain.guard(model.outputs[name]) for name in [*model.outputs][:1]}
        frozen = [
            i
            for i, (name, x) in enumerate(model.state.items(), len(model.inputs))
            if x.role is Role.STATE and name not in changing
        ]
        graph = model.replace(outputs={**model.outputs, **guarded}).graph
        settings: dict[str, Any] = {
            "target": target,
            "updates": model.aliases,
            "input_layouts": self.layouts,
            "typical_sizes": self.typical_sizes,
            "options": self.options,
            "frozen": frozen,
        }
        purpose = settings, [(x.name, x.type) for x in interface.ports]
        known, program = programs.get(stage, (None, None))
        if program is None or known != purpose or not driver.is_same(program.graph, graph):
            program = self.live.get(target)
            if program is None or frozen or not self._is_served_by(program, graph):
                program = driver.compile_graph(graph, **settings)
            programs[stage] = purpose, program
        spans = {name: interface.sizes.get(name, Span()) for name in program.stage.typical_sizes}
        interface = dataclasses.replace(
            interface, sizes=spans, assertions=program.assertions, counts=program.counts
        )
        return interface, program.executable

    def _is_served_by(self, program: CompiledGraph, graph: Graph) -> bool:
        stage = program.stage
        settings = stage.updates, stage.input_layouts, stage.typical_sizes
        is_alike = settings == (self.model.aliases, self.layouts, self.typical_sizes)
        return is_alike and driver.is_same(program.graph, graph)


def _entry_point_of(stage: str) -> str:
    return "accumulate" if stage == "finish" else stage


@contextlib.contextmanager
def _noting_absence(name: str, absent: dict[str, str], required: Collection[str]) -> Iterator[None]:
    """A model that cannot give one entry point still has the others. A checkpoint must not be lost
    to one that nobody has asked for, whatever the cause.
    """
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        absent[name] = str(error) if isinstance(error, PullbackError) else repr(error)
        if name in required:
            raise UnsupportedError(f"cannot save {name}: {absent[name]}") from error


def _require_plain_keys(structure: trees.Structure) -> None:
    for key, child in zip(structure.keys, structure.children, strict=True):
        if type(key) not in (int, str):
            raise UnsupportedError(
                f"expected results whose keys are strings or integers, got {key!r}"
            )
        _require_plain_keys(child)


def save(module: Module, path: AnyPath, target: str) -> Mapping[str, str]:
    """Returns why any entry point is absent."""
    require_writable(path)
    compiled, absent = module.compile(target)
    interfaces = [interface for interface, _ in compiled.values()]
    executables = [executable for _, executable in compiled.values()]
    kinds = {type(executable) for executable in executables}
    codes = (kinds.pop() if len(kinds) == 1 else Executable).stored_together(
        executables, [[port.name for port in interface.ports] for interface in interfaces]
    )
    stages = dict(zip(compiled, map(Stage, interfaces, codes), strict=True))
    write_bundle(path, Bundle(stages, module.state, executables[0].explain(), absent))
    return absent


def c_folder(folder: AnyPath, name: str, target: str) -> CFolder:
    from pullback.backends.cpu import CpuBackend
    from pullback.backends.cpu.aot.c_folder import CFolder

    backend = backend_for(target)
    if not isinstance(backend, CpuBackend):
        raise UnsupportedError(f"a library for C: expected a cpu target, got {target}")
    if backend.machine.is_wasm:
        raise UnsupportedError(f"{target}: expected emit_js, or --emit js; got a library for C")
    return CFolder(folder, name, backend.machine)


def emit_c(module: Module, folder: AnyPath, name: str, target: str) -> Mapping[str, str]:
    """Returns why any entry point is absent."""
    from pullback.backends.cpu.aot.c_interface import c_files

    destination = c_folder(folder, name, target)
    destination.require_writable()
    program = compiled_for_c(module, target)
    destination.write(c_files(name, program))
    return program.absent


def emit_js(module: Module, folder: AnyPath, name: str) -> Mapping[str, str]:
    """Returns why any entry point is absent."""
    from pullback.backends.cpu.wasm.javascript import JsFolder

    destination = JsFolder(folder, name)
    destination.require_writable()
    destination.write(program := compiled_for_c(module, WASM_TARGET))
    return program.absent


def compiled_for_c(module: Module, target: str) -> CProgram:
    from pullback.backends.cpu.aot.c_interface import require_c_ports
    from pullback.backends.cpu.aot.c_tables import CProgram
    from pullback.backends.cpu.executable import NativeStage

    require_c_ports(module.interface)
    compiled, absent = module.without_layouts().compile(target)
    stages = {}
    for name, (interface, executable) in compiled.items():
        if not isinstance(executable, NativeStage):
            raise UnsupportedError(f"a library for C: expected a cpu target, got {target}")
        with _noting_absence(name, absent, module.required):
            require_c_ports(interface)
            stages[name] = interface, executable.linkable
    return CProgram(stages, module.state, absent, module.changing)
