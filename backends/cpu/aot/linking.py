"""Link objects and a little C into a shared library, with whichever compiler there is."""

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

_FLAGS = ["-std=gnu11", "-O2", "-fPIC", "-shared", "-s", "-Wl,-z,defs", "-Wl,-z,noexecstack"]


def link(
    machine: Machine, files: Mapping[str, bytes], exports: Sequence[str], soname: str
) -> bytes:
    """`files` holds objects, C sources, and what those include."""
    script = f"{{ global: {'; '.join(exports)}; local: *; }};"
    inputs = [name for name in files if name.endswith((".c", ".o"))]
    options = [*_FLAGS, "-Wl,--version-script=exports", f"-Wl,-soname,{soname}", "-o", "linked"]
    command = [*_compiler(machine), *options, *inputs, "-lm", "-lpthread"]
    try:
        with tempfile.TemporaryDirectory(prefix="pullback-") as folder:
            for name, content in {**files, "exports": script.encode()}.items():
                Path(folder, name).write_bytes(content)
            done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace")
            if done.returncode:
                raise UnsupportedError(f"{command[0]} could not link:\n{done.stderr[-2000:]}")
            return Path(folder, "linked").read_bytes()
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
        return [sys.executable, "-m", "ziglang", "cc", f"--target={machine.triple}.2.28"]
    raise UnsupportedError(
        f"saving for cpu:{machine.name} needs a C compiler, to link: expected "
        f"{' or '.join(names)} on the PATH, or ziglang from the extra pullback[link]; found none"
    )
