"""A stage as a shared library that needs only libc and libm. See c/stage.h."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources

from pullback.backends.contract import StoredCode
from pullback.backends.cpu.aot import c_text
from pullback.backends.cpu.aot.linking import link
from pullback.backends.cpu.frame import Frame
from pullback.backends.cpu.machine import Machine
from pullback.ir import Array

_EXPORTS = [f"pullback_{x}" for x in ("missing_feature", "workspace_bytes", "prepare", "stage")]


@dataclass(frozen=True)
class Linkable:
    """All that it takes to run a stage, or to save it."""

    machine: Machine
    objects: Sequence[bytes]
    symbol: str
    """Of the function that runs it."""
    constants: Sequence[Array]
    frame: Frame
    is_parallel: bool
    prepared_bytes: int
    """Of the memory for prepared weights. If there is any, its address follows the arguments."""
    prepared_from: Sequence[int]
    """The arguments that are read to fill it."""
    preparation: str
    """Equal for stages that fill it alike, given the same `prepared_from`."""

    @property
    def size_values(self) -> dict[str, str]:
        """The C for each named size, in a function that takes `sizes`."""
        return {name: f"sizes[{i}]" for i, name in enumerate(self.frame.size_names)}

    @property
    def files(self) -> dict[str, bytes]:
        return {
            **{f"{i}.o": code for i, code in enumerate(self.objects)},
            **{name: source(name).encode() for name in ("sizes.h", "stage.h", "stage.c")},
            "stage.inc": "\n".join(self._definitions()).encode(),
        }

    def _definitions(self) -> Iterator[str]:
        frame, count = self.frame, len(self.constants)
        header = ", ".join(c_text.exactly(word, self.size_values) for word in frame.header)
        yield f"int64_t {self.symbol}(char *);"
        yield f"int64_t pullback_stage(char *workspace) {{ return {self.symbol}(workspace); }}"
        yield f"#define LEVEL {self.machine.level}"
        yield f"#define HEADER {{{header}}}"
        yield f"#define SCRATCH_START {c_text.exactly(frame.scratch_start, self.size_values)}"
        yield f"#define LENGTH {c_text.exactly(frame.length, self.size_values)}"
        yield f"#define ARGUMENTS {frame.address_count - count}"
        yield f"#define CONSTANTS {count}"
        for i, x in enumerate(self.constants):
            content = c_text.literal(x.tobytes())
            yield f"static _Alignas(LINE) const char constant_{i}[{x.nbytes} + LINE] = {content};"
        listed = "".join(f"constant_{i}, " for i in range(count))
        yield f"static const char *const constants[] = {{{listed}NULL}};"


def stored_code(stage: Linkable) -> StoredCode:
    machine = stage.machine
    details = {
        "architecture": machine.architecture,
        "features": machine.features,
        "is_parallel": stage.is_parallel,
        "prepared_bytes": stage.prepared_bytes,
    }
    library = link(machine, stage.files, _EXPORTS, "libpullback-stage.so")
    return StoredCode(f"cpu:{machine.name}", details, library)


def source(name: str) -> str:
    return resources.files("pullback.backends.cpu.aot").joinpath("c", name).read_text("utf-8")
