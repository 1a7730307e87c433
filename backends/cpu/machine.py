"""The few numbers about a processor that parametrise every schedule."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from pullback.ir import DType
from pullback.ir.errors import UnsupportedError

KIB = 1024


@dataclass(frozen=True)
class Machine:
    architecture: str
    model: str
    """LLVM's name for the instruction set."""
    vector_bytes: int
    registers: int
    """Vector registers."""
    cache_bytes: int
    """The level-2 cache of one core."""

    @property
    def triple(self) -> str:
        return f"{self.architecture}-linux-gnu"

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def __str__(self) -> str:
        return (
            f"{self.architecture} ({self.model}), {self.registers} vector registers of "
            f"{8 * self.vector_bytes} bits, {self.cache_bytes // KIB} KiB of level-2 cache"
        )


SSE = Machine("x86_64", "x86-64", 16, 16, 256 * KIB)
AVX2 = Machine("x86_64", "x86-64-v3", 32, 16, 512 * KIB)
AVX512 = Machine("x86_64", "x86-64-v4", 64, 32, 1024 * KIB)
NEON = Machine("aarch64", "generic", 16, 32, 1024 * KIB)

_AVX2_FLAGS = {"avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe"}
_AVX512_FLAGS = _AVX2_FLAGS | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}


@functools.cache
def this_machine() -> Machine:
    system = (platform.system(), platform.machine())
    if system == ("Linux", "aarch64"):
        machine = NEON
    elif system == ("Linux", "x86_64"):
        # The kernel's flags, not the model's name: a hypervisor may have switched features off.
        flags = set(_read("/proc/cpuinfo").split())
        machine = AVX512 if flags >= _AVX512_FLAGS else AVX2 if flags >= _AVX2_FLAGS else SSE
    else:
        raise UnsupportedError(
            f"the cpu target needs Linux on x86_64 or aarch64, got {' on '.join(system)}"
        )
    size = re.fullmatch(r"(\d+)K\n", _read("/sys/devices/system/cpu/cpu0/cache/index2/size"))
    if size is None:
        return machine
    # A larger level-2 cache is shared by several cores.
    return dataclasses.replace(machine, cache_bytes=min(max(int(size[1]), 256), 2048) * KIB)


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text()
    return ""
