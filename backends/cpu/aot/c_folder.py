"""The files of a library for C."""

from __future__ import annotations

from pullback.backends.cpu.aot.c_interface import CFiles, require_c_name
from pullback.backends.cpu.aot.linking import library_names, require_linker
from pullback.backends.cpu.backend import CpuBackend
from pullback.backends.registry import backend_for
from pullback.backends.runtime.files import AnyPath
from pullback.backends.runtime.folders import Folder
from pullback.ir.errors import UnsupportedError


class CFolder(Folder):
    def __init__(self, folder: AnyPath, name: str, target: str) -> None:
        require_c_name(name)
        backend = backend_for(target)
        if not isinstance(backend, CpuBackend):
            raise UnsupportedError(f"a library for C: expected a cpu target, got {target}")
        if backend.machine.is_wasm:
            raise UnsupportedError(f"{target}: expected emit_js, or --emit js; got a library for C")
        require_linker(backend.machine)
        names = [*library_names(backend.machine, name), f"{name}.h", f"{name}.safetensors"]
        # A stamp would spoil an archive, and a dylib's signature.
        super().__init__(folder, names, [x for x in names if not x.endswith((".so", ".h"))])

    def write(self, files: CFiles) -> None:
        self.fill([*files.libraries, files.header, files.weights])
