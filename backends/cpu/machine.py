"""The few numbers about a processor that parametrise every schedule."""

from __future__ import annotations

import dataclasses
import functools
import platform
import re
from dataclasses import dataclass

from pullback.backends.runtime import processor
from pullback.ir import DType
from pullback.ir.errors import UnsupportedError

KIB = 1024

# What each of x86-64's levels may use, by Linux's names. c/stage.c asks the processor for the same.
_V2 = ("cx16", "lahf_lm", "pni", "popcnt", "sse4_1", "sse4_2", "ssse3")
_V3 = (*_V2, "abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")

# The rest of LLVM's triple, which settles the format of objects and the calling convention.
_SYSTEMS = {
    "linux": "linux-gnu",
    "static": "linux-musl",
    "android": "linux-android24",
    "macos": "apple-macosx11.0",
    "windows": "w64-windows-gnu",
    "web": "unknown-unknown",
}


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
    system: str = "linux"

    @property
    def triple(self) -> str:
        return f"{self.architecture}-{_SYSTEMS[self.system]}"

    @property
    def is_wasm(self) -> bool:
        return self.architecture == "wasm32"

    @property
    def for_llvm(self) -> tuple[str, str, tuple[str, ...]]:
        return self.triple, self.model, ("+simd128",) if self.is_wasm else ()

    @property
    def name(self) -> str:
        """What follows `cpu:` in its target."""
        name = self.architecture if self.model == "generic" else self.model
        return name if self.system in ("linux", "web") else f"{name}-{self.system}"

    @property
    def level(self) -> int:
        """Among x86-64's, of which the first is the baseline."""
        return {"x86-64-v3": 3, "x86-64-v4": 4}.get(self.model, 1)

    @property
    def features(self) -> tuple[str, ...]:
        return {1: (), 3: _V3, 4: _V4}[self.level]

    @property
    def mismatch(self) -> str | None:
        """Why this process cannot run its code, if it cannot."""
        if self.system != "linux":
            return "it is for another system, or for a static library"
        return processor.mismatch(self.architecture, self.features)

    @property
    def has_gathers(self) -> bool:
        """For the others, LLVM would make a branch for each lane of a masked gather."""
        return self.level == 4

    @property
    def converts_float16(self) -> bool:
        """By F16C, or by Arm's fcvt."""
        return self.level >= 3 or self.architecture == "aarch64"

    @property
    def widest_tile(self) -> int:
        """In vectors, for a matrix product."""
        return self.registers // 8

    @property
    def has_threads(self) -> bool:
        return not self.is_wasm

    @property
    def hoists_loads(self) -> bool:
        """V8 does all the loads of a loop's pass before its arithmetic, each into a register."""
        return self.is_wasm

    def tallest_tile(self, vectors: int) -> int:
        """The rows of a matrix product's tile that fit the registers, with so many vectors each."""
        if self.hoists_loads:
            # Without a fused multiply-add a product needs a register, and V8 keeps one for itself.
            return (self.registers - vectors - 2) // (vectors + 1)
        return (self.registers - vectors - 1) // vectors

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
# An engine maps its values to the registers of its host, of which x86-64 has the fewest.
WASM = Machine("wasm32", "generic", 16, 16, 256 * KIB, "web")
_ELSEWHERE = (
    *(dataclasses.replace(x, system="static") for x in (AVX512, AVX2, SSE, NEON)),
    *(dataclasses.replace(x, system="windows") for x in (AVX512, AVX2, SSE)),
    dataclasses.replace(NEON, system="macos"),
    # A phone's small cores have less cache. Android's emulator runs code for x86-64.
    *(dataclasses.replace(x, system="android", cache_bytes=256 * KIB) for x in (NEON, SSE)),
)
MACHINES = {machine.name: machine for machine in (AVX512, AVX2, SSE, NEON, *_ELSEWHERE, WASM)}
"""The fastest of each architecture first."""


@functools.cache
def this_machine() -> Machine:
    machine = next((known for known in MACHINES.values() if known.mismatch is None), None)
    if machine is None:
        raise UnsupportedError(
            "the cpu target needs Linux on x86_64 or aarch64, "
            f"got {platform.system()} on {platform.machine()}"
        )
    cache = processor.system_file("/sys/devices/system/cpu/cpu0/cache/index2/size")
    size = re.fullmatch(r"(\d+)K\n", cache)
    if size is None:
        return machine
    # A larger level-2 cache is shared by several cores.
    return dataclasses.replace(machine, cache_bytes=min(max(int(size[1]), 256), 2048) * KIB)
