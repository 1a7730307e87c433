"""Stages as one shared library that needs only libc and libm. See c/stage.h."""

from __future__ import annotations

import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources

from pullback.backends.contract import StoredCode
from pullback.backends.cpu.aot import c_text
from pullback.backends.cpu.aot.linking import link
from pullback.backends.cpu.frame import Frame
from pullback.backends.cpu.machine import Machine
from pullback.ir import Array
from pullback.ir.errors import UnsupportedError

_EXPORTS = ("workspace_bytes", "prepare", "stage")
_FUNCTIONS = string.Template("""
int64_t $SYMBOL(char *);
int64_t pullback_stage_$N(char *workspace) { return $SYMBOL(workspace); }
int64_t pullback_workspace_bytes_$N(const int64_t *sizes) { return $LENGTH; }
void pullback_prepare_$N(char *workspace, const int64_t *sizes, void *const *addresses) {
    static const void *const constants[] = {${CONSTANTS}NULL};
    const int64_t header[] = {$HEADER};
    uint64_t *words = start(workspace, $CLEARED, header, sizeof header);
    put(put(words, (const void *const *)addresses, $ARGUMENT_COUNT), constants, $CONSTANT_COUNT);
}""")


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


def stage_files(stages: Sequence[Linkable]) -> dict[str, bytes]:
    """What defines the functions of stage.h. Equal kernels and equal constants appear once."""
    objects = dict.fromkeys(code for stage in stages for code in stage.objects)
    return {
        **{f"{i}.o": code for i, code in enumerate(objects)},
        **{name: source(name).encode() for name in ("sizes.h", "stage.h", "stage.c")},
        "stage.inc": "\n".join(_definitions(stages)).encode(),
    }


def stage_symbols(count: int) -> list[str]:
    each = (f"pullback_{name}_{i}" for i in range(count) for name in _EXPORTS)
    return [*each, "pullback_missing_feature"]


def _definitions(stages: Sequence[Linkable]) -> Iterator[str]:
    yield f"#define LEVEL {stages[0].machine.level}"
    contents = dict.fromkeys(x.tobytes() for stage in stages for x in stage.constants)
    names = {content: f"constant_{i}" for i, content in enumerate(contents)}
    for content, name in names.items():
        text = c_text.literal(content)
        yield f"static _Alignas(LINE) const char {name}[{len(content)} + LINE] = {text};"
    for i, stage in enumerate(stages):
        frame, count = stage.frame, len(stage.constants)
        length, cleared, *header = (
            c_text.exactly(size, stage.size_values)
            for size in (frame.length, frame.scratch_start, *frame.header)
        )
        yield _FUNCTIONS.substitute(
            N=i,
            SYMBOL=stage.symbol,
            LENGTH=length,
            CLEARED=cleared,
            HEADER=", ".join(header),
            CONSTANTS="".join(f"{names[x.tobytes()]}, " for x in stage.constants),
            CONSTANT_COUNT=count,
            ARGUMENT_COUNT=frame.address_count - count,
        )


def preparations_of(
    stages: Sequence[Linkable], arguments: Sequence[Sequence[str]]
) -> list[int | None]:
    """A number for each stage that prepares weights. Those with the same one can share them."""
    numbers: dict[object, int] = {}
    return [
        numbers.setdefault((x.preparation, *(names[i] for i in x.prepared_from)), len(numbers))
        if x.prepared_bytes
        else None
        for x, names in zip(stages, arguments, strict=True)
    ]


def stored_codes(
    stages: Sequence[Linkable], preparations: Sequence[int | None]
) -> list[StoredCode]:
    machine = stages[0].machine
    if machine.system != "linux":
        kind = "js" if machine.is_wasm else "c"
        raise UnsupportedError(
            f"a .pbk file: expected a target for Linux, got cpu:{machine.name}; "
            f"use emit_{kind}, or --emit {kind}"
        )
    exports = stage_symbols(len(stages))
    (library,) = link(machine, stage_files(stages), exports, "pullback-stage")
    codes = []
    for i, (stage, preparation) in enumerate(zip(stages, preparations, strict=True)):
        details = {
            "architecture": machine.architecture,
            "features": list(machine.features),
            "stage": i,
            "is_parallel": stage.is_parallel,
            "prepared_bytes": stage.prepared_bytes,
            "preparation": preparation,
        }
        codes.append(StoredCode(f"cpu:{machine.name}", details, library))
    return codes


def source(name: str) -> str:
    return resources.files("pullback.backends.cpu.aot").joinpath("c", name).read_text("utf-8")
