"""The three files of a library for C."""

from __future__ import annotations

from pullback.backends.cpu.aot.c_interface import CFiles, require_c_name
from pullback.backends.runtime.files import AnyPath
from pullback.backends.runtime.folders import Folder


class CFolder(Folder):
    def __init__(self, folder: AnyPath, name: str) -> None:
        require_c_name(name)
        names = f"lib{name}.so", f"{name}.h", f"{name}.safetensors"
        super().__init__(folder, names, unstamped=names[-1:])

    def write(self, files: CFiles) -> None:
        self.fill([files.library, files.header, files.weights])
