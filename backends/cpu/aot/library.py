"""A stage as a shared library that needs only libc and libm. See c/stage.h."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources

import numpy as np

from pullback.backends.contract import StoredCode
from pullback.backends.cpu.aot import c_text
from pullback.backends.cpu.aot.linking import link
from pullback.backends.cpu.launches import Launch, Launches
from pullback.backends.cpu.loops import THREADS
from pullback.backends.cpu.machine import Machine
from pullback.ir import Array, Size

_EXPORTS = [f"pullback_{x}" for x in ("missing_feature", "workspace_bytes", "prepare", "stage")]


@dataclass(frozen=True)
class Linkable:
    """All that it takes to run a stage, or to save it."""

    machine: Machine
    objects: Sequence[bytes]
    constants: Sequence[Array]
    size_names: Sequence[str]
    """The stage's, then the thread count."""
    argument_count: int
    lengths: Sequence[Size]
    """The bytes of the counters, of the threads' scratch memory, and of the arena."""
    is_parallel: bool

    @classmethod
    def of(
        cls,
        launches: Launches,
        machine: Machine,
        objects: Sequence[bytes],
        constants: Sequence[Array],
    ) -> Linkable:
        is_cut = len(launches.flat) > sum(isinstance(step, Launch) for step in launches.steps)
        return cls(
            machine,
            objects,
            [np.array(constant) for constant in constants],
            launches.size_names,
            len(launches.external) - len(constants),
            (launches.counter_bytes, launches.scratch_bytes * THREADS, launches.arena.size),
            is_cut or any(routine.tasks not in (0, 1) for routine in launches.routines),
        )

    @property
    def size_values(self) -> dict[str, str]:
        """The C for each named size, in a function that takes `sizes`."""
        return {name: f"sizes[{i}]" for i, name in enumerate(self.size_names)}

    @property
    def files(self) -> dict[str, bytes]:
        return {
            **{f"{i}.o": code for i, code in enumerate(self.objects)},
            **{name: source(name).encode() for name in ("sizes.h", "stage.h", "stage.c")},
            "stage.inc": "\n".join(self._definitions()).encode(),
        }

    def _definitions(self) -> Iterator[str]:
        count = len(self.constants)
        yield f"#define LEVEL {self.machine.level}"
        yield f"#define SIZES {len(self.size_names)}"
        yield f"#define ARGUMENTS {self.argument_count}"
        yield f"#define CONSTANTS {count}"
        for i, x in enumerate(self.constants):
            content = c_text.literal(x.tobytes())
            yield f"static _Alignas(LINE) const char constant_{i}[{x.nbytes} + LINE] = {content};"
        listed = "".join(f"constant_{i}, " for i in range(count))
        yield f"static const char *const constants[] = {{{listed}NULL}};"
        for part, length in zip(("counter", "scratch", "arena"), self.lengths, strict=True):
            value = c_text.exactly(length, self.size_values)
            yield f"static int64_t {part}_bytes(const int64_t *sizes) {{ return {value}; }}"


def stored_code(stage: Linkable) -> StoredCode:
    machine = stage.machine
    details = {
        "architecture": machine.architecture,
        "features": machine.features,
        "is_parallel": stage.is_parallel,
    }
    library = link(machine, stage.files, _EXPORTS, "libpullback-stage.so")
    return StoredCode(f"cpu:{machine.name}", details, library)


def source(name: str) -> str:
    return resources.files("pullback.backends.cpu.aot").joinpath("c", name).read_text("utf-8")
