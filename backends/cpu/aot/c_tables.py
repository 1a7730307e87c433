"""library.inc: the tables that tell c/library.c about one program. c/model.h has their types."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from pullback.backends.cpu.aot import c_text
from pullback.backends.cpu.aot.c_text import literal
from pullback.backends.cpu.aot.library import Linkable, preparations_of
from pullback.backends.cpu.machine import Machine
from pullback.backends.runtime.interface import STAGES, WAITING, Interface, Port, Role
from pullback.backends.runtime.settings import range_of
from pullback.ir import Array, TensorType, sizes
from pullback.ir.errors import UnsupportedError
from pullback.ir.types import INT64


@dataclass(frozen=True)
class CProgram:
    """Every port is row-major. The fields are as in a `Bundle`."""

    stages: Mapping[str, tuple[Interface, Linkable]]
    state: Mapping[str, Array]
    absent: Mapping[str, str]
    changing: frozenset[str]
    """The state that training writes."""

    @property
    def interface(self) -> Interface:
        return self.stages["run"][0]

    @property
    def machine(self) -> Machine:
        return self.stages["run"][1].machine


def tables(program: CProgram, file_header: bytes) -> Iterator[str]:
    main, stages = program.interface, list(program.stages.values())
    places = json.loads(file_header[8:])
    stored = sorted(main.stored, key=lambda port: places[port.name]["data_offsets"])
    held = {port.name: port for port in [*stored, *(x for own, _ in stages for x in own.held)]}
    numbers = {name: i for i, name in enumerate(held)}

    arguments = [[port.name for port in own.ports] for own, _ in stages]
    preparations = preparations_of([stage for _, stage in stages], arguments)
    readers, prepared_bytes, trained = dict.fromkeys(held, 0), {}, 0
    for (_, stage), names, number in zip(stages, arguments, preparations, strict=True):
        if number is not None:
            prepared_bytes[number] = stage.prepared_bytes
            for name in (names[i] for i in stage.prepared_from):
                readers[name] |= 1 << number
                trained |= (name in program.changing) << number

    in_state_dict = set(main.state_dict.values())
    rows = [_port_row(x, name in in_state_dict, readers[name]) for name, x in held.items()]
    described = {}
    for i, (name, (interface, stage)) in enumerate(program.stages.items()):
        own = _Stage(i, interface, stage, numbers, len(rows))
        rows += own.rows
        yield from own.definitions(main)
        described[name] = own.row(preparations[i])
    for name in (name for name in STAGES if name not in described):
        absence = f"the step has no {name}: {program.absent.get(name)}"
        described[name] = f"{{{literal(absence)}}}"

    keys = {port.name: port.name for port in stored}
    keys |= {key: name for key, name in main.state_dict.items() if key not in keys}
    settings = list(_settings(program, numbers))
    constants = {
        "PORTS": len(rows),
        "HELD": len(held),
        "STORED": len(stored),
        "KEYS": len(keys),
        "SETTINGS": len(settings),
        "PREPARATIONS": len(prepared_bytes),
        "TRAINED_PREPARATIONS": trained,
        "MOST_SIZES": max(len(own.sizes) for own, _ in stages),
        "WAITING": numbers.get(WAITING, -1),
        "IS_PARALLEL": any(stage.is_parallel for _, stage in stages),
        "IS_STEP": main.kind == "step",
        "IS_PRIVATE": main.privacy is not None,
    }
    yield from (f"#define {name} ({value:d})" for name, value in constants.items())
    yield _array("struct port ports", rows)
    yield _array("struct key keys", (f"{{{literal(k)}, {numbers[x]}}}" for k, x in keys.items()))
    yield _array("struct setting settings", settings)
    yield _array("struct stage stages", map(described.get, STAGES))
    yield _array("int64_t prepared_bytes", prepared_bytes.values())
    yield f"static const char file_header[] = {literal(file_header)};"


def callers_of(interface: Interface) -> list[Port]:
    return [*interface.having(Role.INPUT), *interface.having(Role.OUTPUT)]


class _Stage:
    """Its own ports are numbered from `first`: the inputs, the outputs and the reports."""

    def __init__(
        self, number: int, own: Interface, stage: Linkable, held: Mapping[str, int], first: int
    ) -> None:
        self._number, self._interface, self._stage, self._first = number, own, stage, first
        self._callers = {port: i for i, port in enumerate(callers_of(own), first)}
        self.rows = [_port_row(port) for port in self._callers]
        for x in own.assertions:
            reports = (TensorType((), dtype) for dtype in (INT64, x.checked.dtype))
            self.rows += [_row("REPORT", x.check.message, "", type) for type in reports]
        self._arguments = [
            self._callers[x] if x in self._callers else held[x.name] for x in own.ports
        ]
        self._arguments += range(first + len(self._callers), first + len(self.rows))

    def row(self, preparation: int | None) -> str:
        i, names = self._number, ", ".join(port.name for port in self._callers)
        functions = "set_limits", "set_shapes", "most_bytes", "pullback_prepare", "pullback_stage"
        fields = [
            *("NULL", literal(names), self._first, self._first + len(self.rows)),
            *(f"arguments_{i}", len(self._arguments), f"sizes_{i}", len(self._interface.sizes)),
            *(int(self._stage.is_parallel), -1 if preparation is None else preparation),
            *(f"{name}_{i}" for name in functions),
        ]
        return f"{{{', '.join(map(str, fields))}}}"

    def definitions(self, main: Interface) -> Iterator[str]:
        i, values = self._number, self._stage.size_values
        yield f"PULLBACK_STAGE({i})"
        yield _array(f"int arguments_{i}", self._arguments)

        # The caller bounds the sizes of `run`. That bounds its inputs, which the others take too.
        inputs = {port.name: port.type for port in main.having(Role.INPUT)}
        largest = {name: f"largest[{j}]" for j, name in enumerate(main.sizes)}
        rows = []
        yield f"static void set_limits_{i}(int64_t *limits, const int64_t *largest) {{"
        for j, (name, span) in enumerate(self._interface.sizes.items()):
            port, axis = self._source_of(name)
            most = "INT64_MAX" if span.most is None else span.most
            rows.append(f"{{{literal(name)}, {self._callers[port]}, {axis}, {span.least}, {most}}}")
            limit = c_text.at_most(inputs[port.name].shape[axis], largest)
            yield f"    limits[{j}] = min(fmin({limit}, 0x1p62), {most});"
        yield "}"
        yield _array(f"struct size sizes_{i}", rows)

        yield f"static void set_shapes_{i}(pullback_tensor *tensors, const int64_t *sizes) {{"
        for port, j in self._callers.items():
            for axis, size in enumerate(port.type.shape):
                if not isinstance(size, int):
                    yield f"    tensors[{j}].shape[{axis}] = {c_text.exactly(size, values)};"
        yield "}"
        most_bytes = c_text.at_most(self._stage.frame.length, values)
        yield f"static double most_bytes_{i}(const int64_t *sizes) {{ return {most_bytes}; }}"

    def _source_of(self, name: str) -> tuple[Port, int]:
        for port in self._interface.having(Role.INPUT):
            if sizes.named(name) in port.type.shape:
                return port, port.type.shape.index(sizes.named(name))
        raise UnsupportedError(f"expected the size {name} to be a whole axis of some input")


def _settings(program: CProgram, numbers: Mapping[str, int]) -> Iterator[str]:
    for group in program.interface.hyperparameters:
        for key, name in group.items():
            least, most, text = range_of(key, value := float(program.state[name]))
            if not math.isnan(value):
                yield f"{{{numbers[name]}, {_double(least)}, {_double(most)}, {literal(text)}}}"


def _double(x: float) -> str:
    return float(x).hex().replace("inf", "INFINITY")


def _port_row(port: Port, is_in_state_dict: bool = False, readers: int = 0) -> str:
    return _row(port.role.name, str(port.type), port.name, port.type, is_in_state_dict, readers)


def _row(
    role: str, text: str, name: str, type: TensorType, is_in_state_dict: int = 0, readers: int = 0
) -> str:
    shape = ", ".join(str(size if isinstance(size, int) else 0) for size in type.shape or (0,))
    tensor = f"{literal(name)}, PULLBACK_{type.dtype.name.upper()}, {type.rank}, {{{shape}}}, NULL"
    return f"{{{role}, {literal(text)}, {is_in_state_dict:d}, {readers}, {{{tensor}}}}}"


def _array(declaration: str, items: Iterable[object]) -> str:
    """With a spare row, since C has no empty arrays."""
    rows = list(map(str, items))
    return f"static const {declaration}[{len(rows) + 1}] = {{\n" + ",\n".join(rows or "0") + "\n};"
