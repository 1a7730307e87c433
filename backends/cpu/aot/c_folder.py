"""The files of a library for C."""

from __future__ import annotations

from pullback.backends.cpu.aot.c_interface import CFiles, require_c_name
from pullback.backends.cpu.aot.linking import library_names, require_linker
from pullback.backends.cpu.machine import Machine
from pullback.backends.runtime.files import AnyPath
from pullback.backends.runtime.folders import Folder


class CFolder(Folder):
    def __init__(self, folder: AnyPath, name: str, machine: Machine) -> None:
        require_c_name(name)
        require_linker(machine)
        names = [*library_names(machine, name), f"{name}.h", f"{name}.safetensors"]
        # A stamp would spoil an archive, and a dylib's signature.
        unstamped = [x for x in names if not x.endswith((".so", ".h"))]
        super().__init__(folder, names, unstamped, sharer=f"{name}.mjs")

    def write(self, files: CFiles) -> None:
        self.fill([*files.libraries, files.header, files.weights])
