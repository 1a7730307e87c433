"""Compiling CUDA source with the host's g++, and launching it.

Starting g++ takes longer than compiling most kernels, so several new ones share a library. The
cache has an entry for each library, and one for each kernel that names its library.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Collection, Sequence
from pathlib import Path

from pullback.backends import cache
from pullback.backends.gpu.launches import Code, build_all
from pullback.ir.errors import UnsupportedError, VerificationError

_HERE = Path(__file__).parent
_COMMON = ("-std=c++17", "-shared", "-fPIC", "-fno-exceptions", "-pipe", "-w")
# -Og runs as fast as -O1 here, and compiles sooner. The standard libraries would bring in the
# sanitizers' own.
_KERNEL = ("-Og", "-ffp-contract=off", "-fno-math-errno", "-nostdlib", "-Wl,-Bsymbolic")
_WATCHING = ("-fsanitize=thread,bounds", "--param=tsan-instrument-func-entry-exit=0")
# A fortified longjmp refuses to switch stacks.
_RUNTIME = ("-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-fno-semantic-interposition")
# Kernels find the runtime by this name, and the maths library through it.
_RUNTIME_LINKING = ("-Wl,-soname,libpullback_sim.so,--no-as-needed", "-lm")
_RUNTIME_FILES = ("traffic.cc", "runtime.cc", "ptx.cc")
_KERNELS_PER_LIBRARY = 16
_ASM = re.compile(r'asm(?: volatile)?\("([\w.]+)(.*?);"(.*?)\);', re.DOTALL)
_ASM_OPERAND = re.compile(r'"([=+]?)\w"\((.*?)\)(?=\s*(?:, "|:|$))')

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


class Counts(ctypes.Structure):
    """What a kernel's warps have asked for. A bank conflict is an extra pass of shared memory."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "mmas",
            "shared_accesses",
            "bank_conflicts",
            "loads",
            "uncoalesced_loads",
            "stores",
            "uncoalesced_stores",
        )
    )

    def __str__(self) -> str:
        return ", ".join(f"{getattr(self, x):,} {x.replace('_', ' ')}" for x, *_ in self._fields_)


class SimulatedKernel:
    def __init__(self, code: Code, library: ctypes.CDLL, name: str, is_checked: bool) -> None:
        self.code, self._is_checked = code, is_checked
        self._entry = ctypes.c_void_p.in_dll(library, f"entry_{name}")
        self._shared = Region(b"shared_bytes", 0, code.shared_bytes, 1)
        self.counts = Counts()
        """Of all its launches so far. Only a checked kernel counts its accesses."""

    def launch(self, blocks: int, words: Sequence[int], regions: Sequence[Region] = ()) -> None:
        """`words` are the arguments. A checked kernel may touch nothing outside `regions`."""
        memory = (Region * (len(regions) + 1))(self._shared, *regions)
        arguments = (ctypes.c_uint64 * len(words))(*words)
        launch = self._entry, arguments, blocks, self.code.threads, memory, len(memory)
        with _running:
            report = _runtime()[0](*launch, self._is_checked, ctypes.byref(self.counts))
        if report:
            raise VerificationError(f"cuda-sim: in {self.code.symbol}, {report.decode()}")


def compile_kernels(codes: Collection[Code], is_checked: bool) -> dict[Code, SimulatedKernel]:
    with _running:
        _, runtime = _runtime()
    # Only this of the processor's features matters, and asking for them all is slow.
    fma = ["-mfma"] if "__FMA__" in toolchain() else []
    options = [*_KERNEL, *fma, *(_WATCHING if is_checked else ())]
    header = (_HERE / "device.h").read_text()
    setting = _digest(header, options, Path(__file__).read_text())
    keys = {code: _digest(setting, code.source) for code in codes}

    def build(batch: Sequence[Code]) -> bytes:
        kernels = {
            keys[x]: _NAMESPACED.format(key=keys[x], symbol=x.symbol, source=as_cpp(x.source))
            for x in batch
        }
        image = _build("\n".join([header, *kernels.values()]), options, runtime)
        cache.write(library := _digest(*kernels), image)
        for key in kernels:
            cache.write(key, library.encode())
        return image

    images = {}
    for code, key in keys.items():
        if (library := cache.read(key)) and (image := cache.read(library.decode())):
            images[code] = image
    new = [code for code in keys if code not in images]
    batches = [new[i : i + _KERNELS_PER_LIBRARY] for i in range(0, len(new), _KERNELS_PER_LIBRARY)]
    for batch, image in zip(batches, build_all(build, batches), strict=True):
        images |= dict.fromkeys(batch, image)
    return {x: SimulatedKernel(x, _load(images[x]), keys[x], is_checked) for x in keys}


_NAMESPACED = """\
#define {symbol} kernel_{key}
namespace space_{key} {{
{source}
EXPORT({symbol}, {key})
}}
"""


def as_cpp(source: str) -> str:
    """Each `asm` statement as a call, so that the very text that a GPU gets says what happens.

    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));   ->   cvt_f32_f16(&y, x);
    """

    def call(statement: re.Match[str]) -> str:
        opcode, text, constraints = statement.groups()
        operands, written = _ASM_OPERAND.findall(constraints), set()

        def operand(number: re.Match[str]) -> str:
            modifier, value = operands[int(number[1])]
            is_destination = modifier and value not in written
            written.add(value)
            return f"&{value}" if is_destination else value

        arguments = re.sub(r"%(\d+)", operand, re.sub(r"[\[\]]", "", text))
        return f"{opcode.replace('.', '_')}({arguments});"

    return _ASM.sub(call, source)


@functools.cache
def toolchain() -> str:
    """The compiler's own macros, which tell its version and this processor's features."""
    if shutil.which("g++") is None:
        raise UnsupportedError("cuda-sim: expected g++ on the PATH, got none")
    return _run("-march=native", "-dM", "-E", "-xc++", "-")


@functools.cache
def _runtime() -> tuple[ctypes._NamedFuncPointer, bytes]:
    """Its function that launches a kernel, and its image."""
    source = "\n".join((_HERE / name).read_text() for name in _RUNTIME_FILES)
    options = (*_RUNTIME, *_RUNTIME_LINKING)
    image = cache.cached(_digest(source, options), lambda: _build(source, options))
    launch = _load(image).sim_launch
    launch.restype = ctypes.c_char_p
    return launch, image


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr((parts, _COMMON, toolchain())).encode()).hexdigest()


def _build(source: str, options: Sequence[str], runtime: bytes | None = None) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        library, beside = Path(folder, "code.so"), Path(folder, "runtime.so")
        if runtime is not None:
            beside.write_bytes(runtime)
            options = [*options, "-xnone", str(beside)]
        _run("-xc++", "-", *_COMMON, *options, "-o", str(library), source=source)
        return library.read_bytes()


@functools.cache
def _load(image: bytes) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "code.so")
        path.write_bytes(image)
        return ctypes.CDLL(str(path))


def _run(*arguments: str, source: str = "") -> str:
    done = subprocess.run(["g++", *arguments], input=source, capture_output=True, text=True)
    if done.returncode:
        raise VerificationError(f"cuda-sim: g++ refused a kernel:\n{done.stderr}")
    return done.stdout
