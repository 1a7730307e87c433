"""Compile a blueprint ahead of time: to a `.pbk` file, or to a library for C."""

from __future__ import annotations

from pathlib import Path

from pullback.backends.runtime.bundle import Bundle, write_bundle
from pullback.backends.runtime.files import AnyPath, drafting
from pullback.compiler.blueprint import Blueprint
from pullback.ir.errors import FileError, UnsupportedError


def save(blueprint: Blueprint, path: AnyPath, target: str) -> None:
    interface, executable = blueprint.compile(target)
    write_bundle(
        path, Bundle(interface, blueprint.state, executable.stored(), executable.explain())
    )


def emit_c(blueprint: Blueprint, folder: AnyPath, name: str, target: str) -> list[Path]:
    """Returns the paths of the library, the header and the weights."""
    from pullback.backends.cpu.c_interface import c_files, require_c_name
    from pullback.backends.cpu.executable import NativeStage

    require_c_name(name)
    interface, executable = blueprint.in_row_major.compile(target)
    if not isinstance(executable, NativeStage):
        raise UnsupportedError(f"a library for C: expected a cpu target, got {target}")
    files = c_files(name, executable.linkable, interface, blueprint.state)
    paths = [Path(folder, file) for file in files]
    try:
        Path(folder).mkdir(exist_ok=True)
    except OSError as error:
        raise FileError(
            error.errno, f"cannot make a folder: {error.strerror}", str(folder)
        ) from None
    with drafting(paths[0]) as draft:
        for file, content in files.items():
            draft.with_name(file).write_bytes(content)
    return paths
