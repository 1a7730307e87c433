"""Compiling one kernel's CUDA source with the host's g++, and launching it."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from pullback.backends import cache
from pullback.backends.cuda.language import INCLUDE
from pullback.backends.gpu import Code
from pullback.ir.errors import UnsupportedError, VerificationError

_HERE = Path(__file__).parent
_COMMON = ("-std=c++17", "-fPIC", "-fno-exceptions", "-pipe", "-w")
_KERNEL = ("-O1", "-march=native", "-ffp-contract=off", "-fno-math-errno", f"-I{INCLUDE}")
_WATCHING = ("-fsanitize=thread,bounds", "--param=tsan-instrument-func-entry-exit=0")
# A fortified longjmp refuses to switch stacks.
_RUNTIME = ("-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-fno-semantic-interposition")
_RUNTIME_NAME = "libpullback_sim.so"

# The runtime has one set of fibers.
_running = threading.RLock()


class Region(ctypes.Structure):
    """Memory that a launch may touch."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("start", ctypes.c_uint64),
        ("length", ctypes.c_int64),
        ("itemsize", ctypes.c_int64),
    )


class SimulatedKernel:
    def __init__(self, code: Code, argument_count: int, is_checked: bool) -> None:
        self.code, self._is_checked = code, is_checked
        words = ", ".join(f"words[{i}]" for i in range(argument_count))
        entry = f'extern "C" UNWATCHED void enter(const Word* words) {{ {code.symbol}({words}); }}'
        source = "\n".join([(_HERE / "device.h").read_text(), code.source, entry])
        with _running:
            self._runtime, image = _runtime()
        library = _load(_build(source, (*_KERNEL, *_WATCHING * is_checked), beside=image))
        start, stop = (ctypes.c_uint64 * 2).in_dll(library, "shared_memory")
        self._entry, self._shared = library.enter, Region(b"shared_bytes", start, stop - start, 1)

    def launch(self, blocks: int, words: Sequence[int], regions: Sequence[Region] = ()) -> None:
        """`words` are the arguments. A checked kernel may touch nothing outside `regions`."""
        memory = (Region * (len(regions) + 1))(self._shared, *regions)
        arguments = (ctypes.c_uint64 * len(words))(*words)
        grid = blocks, self.code.threads
        with _running:
            report = self._runtime.sim_launch(
                self._entry, arguments, *grid, memory, len(memory), self._is_checked
            )
        if report:
            raise VerificationError(f"cuda-sim: in {self.code.symbol}, {report.decode()}")


@functools.cache
def toolchain() -> str:
    """The compiler's own macros, which tell its version and this processor's features."""
    if shutil.which("g++") is None:
        raise UnsupportedError("cuda-sim: expected g++ on the PATH, got none")
    return _run("-march=native", "-dM", "-E", "-xc++", "-")


@functools.cache
def _runtime() -> tuple[ctypes.CDLL, bytes]:
    image = _build((_HERE / "runtime.cc").read_text(), _RUNTIME)
    library = _load(image)
    library.sim_launch.restype = ctypes.c_char_p
    return library, image


def _build(source: str, options: Sequence[str], beside: bytes | None = None) -> bytes:
    """The runtime, or else a kernel that is linked to the runtime `beside` it."""

    def build() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            code, library, runtime = (Path(folder, x) for x in ("code.o", "code.so", "runtime.so"))
            # In two steps, or the options would bring in the sanitizers' libraries.
            _run(*_COMMON, *options, "-c", "-o", code, "-xc++", "-", source=source)
            if beside is None:
                _run("-shared", "-o", library, code, f"-Wl,-soname,{_RUNTIME_NAME}")
            else:
                runtime.write_bytes(beside)
                _run("-shared", "-nostdlib", "-Wl,-Bsymbolic", "-o", library, code, runtime, "-lm")
            return library.read_bytes()

    key = hashlib.sha256(repr((source, _COMMON, options, toolchain())).encode()).hexdigest()
    return cache.cached(key, build)


@functools.cache
def _load(image: bytes) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "code.so")
        path.write_bytes(image)
        return ctypes.CDLL(str(path))


def _run(*arguments: str | Path, source: str = "") -> str:
    done = subprocess.run(["g++", *arguments], input=source, capture_output=True, text=True)
    if done.returncode:
        raise VerificationError(f"cuda-sim: g++ refused a kernel:\n{done.stderr}")
    return done.stdout
