"""Link objects and a little C into a WebAssembly module, with zig and its C library."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pullback.backends.cpu.aot import linking
from pullback.backends.cpu.machine import WASM
from pullback.ir import limits

# Only the library's mathematics, strings and allocator are used, so nothing of WASI is imported.
_FLAGS = [
    *("--target=wasm32-wasi", "-mexec-model=reactor", "-msimd128", "-mbulk-memory"),
    *("-std=gnu11", "-O2", "-s"),
    *("-Wl,-z,stack-size=1048576", f"-Wl,--max-memory={limits.WASM_BYTES.most}"),
]


def link(files: Mapping[str, bytes], exports: Sequence[str] = ()) -> bytes:
    """`files` holds objects, C sources, and what those include."""
    linking.require_linker(WASM)
    options = [*_FLAGS, *(f"-Wl,--export={name}" for name in exports), "-o", "linked.wasm"]
    command = [*linking.ZIG, "cc", *options, *linking.inputs_of(files)]
    return linking.build(files, [command], ["linked.wasm"])[0]
