"""A program for C: a library, its header and its weights. See c/library.h."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pullback.backends.cpu.aot.c_tables import CProgram, callers_of, tables
from pullback.backends.cpu.aot.c_text import literal
from pullback.backends.cpu.aot.library import source, stage_files, stage_symbols
from pullback.backends.cpu.aot.linking import link
from pullback.backends.runtime.interface import ENTRY_POINTS, Interface
from pullback.backends.runtime.tensor_files import header_length, sealed
from pullback.ir import limits
from pullback.ir.errors import ArgumentError

_SOURCES = ("library.c", "model.h", "running.h", "safetensors.h", "weights.h")
_SYSTEM = ("system.h", "posix_system.h", "windows_system.h", "cores.h", "pool.h")


@dataclass(frozen=True)
class CSources:
    files: Mapping[str, bytes]
    """Objects and C, to be linked with a `system.h`."""
    exports: Sequence[str]
    header: bytes
    weights: bytes


@dataclass(frozen=True)
class CFiles:
    libraries: Sequence[bytes]
    header: bytes
    weights: bytes


def require_c_name(name: str) -> None:
    # libc.so and libm.so would hide the system's from the linker.
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name) or name in ("c", "m", "pthread"):
        raise ArgumentError(
            f"name: expected a C identifier that no system library has, got {name!r}"
        )


def require_c_ports(interface: Interface) -> None:
    for port in interface.ports:
        limits.C_RANK.require(port.type.rank, port.name)


def c_sources(name: str, program: CProgram) -> CSources:
    require_c_name(name)

    def named(text: str) -> str:
        return text.replace("NAME_", f"{name}_")

    own = source("step.h") if program.interface.kind == "step" else ""
    declarations = source("library.h").replace('#include "step.h"\n', own)
    exports = re.findall(r"^\w+ (NAME_\w+)\(", declarations, re.MULTILINE)
    header = "".join(f"// {line}".rstrip() + "\n" for line in _summary(program))
    header += named(declarations)
    weights = sealed(program.state)
    texts = {file: named(source(file)) for file in _SOURCES}
    texts["library.h"] = header
    texts["library.inc"] = "\n".join(tables(program, weights[: header_length(weights)]))
    files = stage_files([stage for _, stage in program.stages.values()])
    files |= {file: text.encode() for file, text in texts.items()}
    return CSources(files, list(map(named, exports)), header.encode(), weights)


def c_files(name: str, program: CProgram) -> CFiles:
    sources = c_sources(name, program)
    files = {**sources.files, **{file: source(file).encode() for file in _SYSTEM}}
    # One program may link several archives. Their kernels are named by their content.
    own = "".join(f"#define {x} {name}_{x}\n" for x in stage_symbols(len(program.stages)))
    files["stage.h"] = own.encode() + files["stage.h"]
    libraries = link(program.machine, files, sources.exports, name)
    return CFiles(libraries, sources.header, sources.weights)


def _summary(program: CProgram) -> Iterator[str]:
    kind = "training step" if program.interface.kind == "step" else "function"
    yield f"A {kind}, compiled by pullback for cpu:{program.machine.name}."
    yield ""
    for name, span in program.interface.sizes.items():
        yield f"  size    {name}: {span}"
    for entry in ENTRY_POINTS:
        if entry in program.absent:
            yield f"No {entry}: {literal(program.absent[entry])}"
        elif entry in program.stages:
            yield f"{entry}:"
            for port in callers_of(program.stages[entry][0]):
                yield f"  {port.role:6}  {literal(port.name)}  {port.type}"
    yield ""
