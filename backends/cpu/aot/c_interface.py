"""A program for C: a library, its header and its weights. See c/library.h."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pullback.backends.cpu.aot import c_text
from pullback.backends.cpu.aot.c_text import literal
from pullback.backends.cpu.aot.library import Linkable, source
from pullback.backends.cpu.aot.linking import link
from pullback.backends.runtime.bundle import packed
from pullback.backends.runtime.interface import Interface, Port, Role
from pullback.ir import Array, Size, TensorType, limits, sizes
from pullback.ir.errors import ArgumentError, UnsupportedError
from pullback.ir.types import INT64

_FUNCTIONS = ("open", "run", "find", "save", "close")


@dataclass(frozen=True)
class CFiles:
    library: bytes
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


def c_files(name: str, stage: Linkable, interface: Interface, state: Mapping[str, Array]) -> CFiles:
    """Every port must be row-major."""
    require_c_name(name)
    require_c_ports(interface)

    def named(file: str) -> str:
        return source(file).replace("NAME_", f"{name}_")

    weights = packed(state)
    header = "".join(f"// {line}".rstrip() + "\n" for line in _summary(stage, interface))
    header += named("library.h")
    texts = {
        "library.h": header,
        "library.c": named("library.c"),
        "cores.h": source("cores.h"),
        "pool.h": source("pool.h"),
        "library.inc": "\n".join([*_tables(stage, interface), *_file_format(interface, weights)]),
    }
    files = stage.files | {file: text.encode() for file, text in texts.items()}
    library = link(stage.machine, files, [f"{name}_{x}" for x in _FUNCTIONS], f"lib{name}.so")
    return CFiles(library, header.encode(), weights)


def _summary(stage: Linkable, interface: Interface) -> Iterator[str]:
    kind = "training step" if interface.kind == "step" else "function"
    yield f"A {kind}, compiled by pullback for cpu:{stage.machine.name}."
    yield ""
    for port in _callers(interface):
        yield f"  {port.role:6}  {literal(port.name)}  {port.type}"
    for name, span in interface.sizes.items():
        yield f"  size    {name}: {span}"
    yield ""


def _tables(stage: Linkable, interface: Interface) -> Iterator[str]:
    ports, values = interface.ports, stage.size_values
    rows = [_row(port.role.name, str(port.type), port.name, port.type) for port in ports]
    for assertion in interface.assertions:
        reports = (TensorType((), dtype) for dtype in (INT64, assertion.checked.dtype))
        rows += [_row("REPORT", assertion.check.message, "", type) for type in reports]
    yield "#include <math.h>"
    yield f"#define PORTS {len(rows)}"
    yield f"#define SIZES {len(interface.sizes)}"
    yield f"#define IS_PARALLEL {int(stage.is_parallel)}"
    yield f"#define NAMES {literal(', '.join(port.name for port in _callers(interface)))}"
    yield f"#define PREPARED_BYTES {stage.prepared_bytes}"
    yield _array("struct port ports", rows)
    yield _array("char is_prepared", [str(int(i in stage.prepared_from)) for i in range(len(rows))])

    rows = []
    for name, span in interface.sizes.items():
        port, axis = _source_of(sizes.named(name), ports)
        most = "INT64_MAX" if span.most is None else span.most
        rows.append(f"{{{literal(name)}, {port}, {axis}, {span.least}, {most}}}")
    yield _array("struct size sizes", rows)

    yield "static void set_shapes(pullback_tensor *tensors, const int64_t *sizes) {"
    for i, shape in enumerate(port.type.shape for port in ports):
        for axis in (axis for axis, size in enumerate(shape) if not isinstance(size, int)):
            yield f"    tensors[{i}].shape[{axis}] = {c_text.exactly(shape[axis], values)};"
    yield "}"
    most = c_text.at_most(stage.frame.length, values)
    yield f"static double most_bytes(const int64_t *sizes) {{ return {most}; }}"


def _file_format(interface: Interface, weights: bytes) -> Iterator[str]:
    """A safetensors file is a length, that much JSON, and the data. C need not parse the JSON."""
    header = weights[: 8 + int.from_bytes(weights[:8], "little")]
    places = json.loads(header[8:])
    stored = {port.name: i for i, port in enumerate(interface.ports) if port.role.is_stored}
    order = sorted(stored, key=lambda name: places[name]["data_offsets"])
    yield f"#define STORED {len(order)}"
    yield f"static const char file_header[] = {literal(header)};"
    yield _array("int file_order", [str(stored[name]) for name in order])


def _row(role: str, text: str, name: str, type: TensorType) -> str:
    shape = ", ".join(str(size if isinstance(size, int) else 0) for size in type.shape or (0,))
    tensor = f"{literal(name)}, PULLBACK_{type.dtype.name.upper()}, {type.rank}, {{{shape}}}, NULL"
    return f"{{{role}, {literal(text)}, {{{tensor}}}}}"


def _array(declaration: str, rows: Sequence[str]) -> str:
    """With a spare row, since C has no empty arrays."""
    return f"static const {declaration}[{len(rows) + 1}] = {{\n" + ",\n".join(rows or "0") + "\n};"


def _source_of(size: Size, ports: Sequence[Port]) -> tuple[int, int]:
    for i, port in enumerate(ports):
        if port.role is Role.INPUT and size in port.type.shape:
            return i, port.type.shape.index(size)
    raise UnsupportedError(f"expected the size {size} to be a whole axis of some input")


def _callers(interface: Interface) -> list[Port]:
    return [*interface.having(Role.INPUT), *interface.having(Role.OUTPUT)]
