"""Link objects and a little C into a WebAssembly module, with zig and its C library."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from pullback.ir import limits
from pullback.ir.errors import FileError, UnsupportedError

# Only the library's mathematics, strings and allocator are used, so nothing of WASI is imported.
_FLAGS = [
    *("--target=wasm32-wasi", "-mexec-model=reactor", "-msimd128", "-mbulk-memory"),
    *("-std=gnu11", "-O2", "-s"),
    *("-Wl,-z,stack-size=1048576", f"-Wl,--max-memory={limits.WASM_BYTES.most}"),
]


def require_linker() -> None:
    if importlib.util.find_spec("ziglang") is None:
        raise UnsupportedError("WebAssembly needs ziglang, to link: install pullback[link]")


def link(files: Mapping[str, bytes], exports: Sequence[str] = ()) -> bytes:
    """`files` holds objects, C sources, and what those include."""
    require_linker()
    inputs = [name for name in files if name.endswith((".c", ".o"))]
    options = [*_FLAGS, *(f"-Wl,--export={name}" for name in exports), "-o", "linked.wasm"]
    command = [sys.executable, "-m", "ziglang", "cc", *options, *inputs]
    try:
        with tempfile.TemporaryDirectory(prefix="pullback-") as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace")
            if done.returncode:
                raise UnsupportedError(f"zig could not link:\n{done.stderr[-2000:]}")
            return Path(folder, "linked.wasm").read_bytes()
    except OSError as error:
        raise FileError(error.errno, f"cannot link: {error.strerror}", error.filename) from error
