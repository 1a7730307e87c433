"""Link objects and a little C into a library.

A shared library for Linux takes whichever compiler there is. All others take zig, which brings the
headers and the stubs of each system.
"""

from __future__ import annotations

import importlib.util
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from pullback.backends.cpu.machine import Machine
from pullback.ir.errors import FileError, UnsupportedError

ZIG = [sys.executable, "-m", "ziglang"]

_FLAGS = ["-std=gnu11", "-O2", "-fPIC"]
# Stand-ins that each object has (see tir/llvm.py). In a program they would hide the compiler's.
_UNUSED = {b"__truncsfhf2": b"pullback_no1", b"__extendhfsf2": b"pullback_no_2"}


def library_names(machine: Machine, name: str) -> list[str]:
    """The library, and for Windows the import library that a linker wants."""
    match machine.system:
        case "linux":
            return [f"lib{name}.so"]
        case "macos":
            return [f"lib{name}.dylib"]
        case "windows":
            return [f"{name}.dll", f"{name}.lib"]
    return [f"lib{name}.a"]


def require_linker(machine: Machine) -> None:
    if machine.system == "linux":
        _compiler(machine)
    elif importlib.util.find_spec("ziglang") is None:
        raise UnsupportedError(f"cpu:{machine.name} needs ziglang, to link: install pullback[link]")


def link(
    machine: Machine, files: Mapping[str, bytes], exports: Sequence[str], name: str
) -> list[bytes]:
    """The files of `library_names`. `files` holds objects, C sources, and what those include."""
    require_linker(machine)
    outputs = library_names(machine, name)
    if machine.system in ("static", "android"):
        return _archive(machine, files, outputs)
    zig = [*ZIG, "cc", f"--target={machine.architecture}-{machine.system}"]
    if machine.system == "linux":
        script = f"{{ global: {'; '.join(exports)}; local: *; }};"
        command = [*_compiler(machine), "-Wl,--version-script=exports.def"]
        command += ["-Wl,-z,defs", "-Wl,-z,noexecstack", f"-Wl,-soname,{outputs[0]}"]
        libraries = ["-lm", "-lpthread"]
    elif machine.system == "windows":
        script = "\n".join(["EXPORTS", *exports])
        command, libraries = [*zig, "exports.def", f"-Wl,--out-implib,{outputs[1]}"], ["-lbcrypt"]
    else:
        # Each library's names are its own on macOS, so the others may stay visible.
        script = ""
        command, libraries = [*zig, f"-Wl,-install_name,@rpath/{outputs[0]}"], []
    command += [*_FLAGS, "-shared", "-s", "-o", outputs[0], *inputs_of(files), *libraries]
    return build({**files, "exports.def": script.encode()}, [command], outputs)


def _archive(machine: Machine, files: Mapping[str, bytes], outputs: Sequence[str]) -> list[bytes]:
    """musl's headers name only POSIX's functions, which glibc and bionic have too."""
    compiler = [*ZIG, "cc", f"--target={machine.architecture}-linux-musl", "-c", "-g0", *_FLAGS]
    if machine.system == "android":
        # bionic has its own name for the address of errno, and keeps x18 for a shadow stack.
        compiler += ["-D__ANDROID__", "-D__errno_location=__errno"]
        compiler += ["-ffixed-x18"] if machine.architecture == "aarch64" else []
    renamed = dict(files)
    for file in (file for file in files if file.endswith(".o")):
        for old, new in _UNUSED.items():
            renamed[file] = renamed[file].replace(old, new)
    sources = [file for file in files if file.endswith(".c")]
    commands = [[*compiler, file, "-o", f"{file}.o"] for file in sources]
    members = [*(f"{file}.o" for file in sources), *(x for x in files if x.endswith(".o"))]
    return build(renamed, [*commands, [*ZIG, "ar", "rcsD", *outputs, *members]], outputs)


def inputs_of(files: Mapping[str, bytes]) -> list[str]:
    return [name for name in files if name.endswith((".c", ".o"))]


def build(
    files: Mapping[str, bytes], commands: Sequence[Sequence[str]], outputs: Sequence[str]
) -> list[bytes]:
    """Run the commands in a folder of those files, and read what they wrote."""
    try:
        with tempfile.TemporaryDirectory(prefix="pullback-") as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            for command in commands:
                done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace")
                if done.returncode:
                    tool = "zig" if command[: len(ZIG)] == ZIG else command[0]
                    raise UnsupportedError(f"{tool} could not link:\n{done.stderr[-2000:]}")
            return [Path(folder, name).read_bytes() for name in outputs]
    except OSError as error:
        raise FileError(error.errno, f"cannot link: {error.strerror}", error.filename) from error


def _compiler(machine: Machine) -> list[str]:
    names = [f"{machine.triple}-gcc"]
    if (platform.system(), platform.machine()) == ("Linux", machine.architecture):
        names = ["cc", "gcc", "clang", *names]
    for path in filter(None, map(shutil.which, names)):
        # The code that checks the processor must run on any, whatever this compiler assumes.
        baseline = {"x86_64": "x86-64", "aarch64": "armv8-a"}[machine.architecture]
        return [path, f"-march={baseline}"]
    if importlib.util.find_spec("ziglang") is not None:
        return [*ZIG, "cc", f"--target={machine.triple}.2.28"]
    raise UnsupportedError(
        f"saving for cpu:{machine.name} needs a C compiler, to link: expected "
        f"{' or '.join(names)} on the PATH, or ziglang from the extra pullback[link]; found none"
    )
