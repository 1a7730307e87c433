"""Compile a blueprint ahead of time: to a `.pbk` file, or to a library for C."""

from __future__ import annotations

from pullback.backends.runtime.bundle import Bundle, write_bundle
from pullback.backends.runtime.files import AnyPath, require_writable
from pullback.compiler.jit.module import Blueprint
from pullback.ir.errors import UnsupportedError


def save(blueprint: Blueprint, path: AnyPath, target: str) -> None:
    require_writable(path)
    interface, executable = blueprint.compile(target)
    write_bundle(
        path, Bundle(interface, blueprint.state, executable.stored(), executable.explain())
    )


def emit_c(blueprint: Blueprint, folder: AnyPath, name: str, target: str) -> None:
    from pullback.backends.cpu.aot.c_folder import CFolder
    from pullback.backends.cpu.aot.c_interface import c_files, require_c_ports
    from pullback.backends.cpu.executable import NativeStage

    destination = CFolder(folder, name)
    destination.require_writable()
    require_c_ports(blueprint.interface)
    interface, executable = blueprint.in_row_major.compile(target)
    if not isinstance(executable, NativeStage):
        raise UnsupportedError(f"a library for C: expected a cpu target, got {target}")
    destination.write(c_files(name, executable.linkable, interface, blueprint.state))
