"""Cubins from NVRTC. It needs neither a GPU nor CUDA's toolkit."""

from __future__ import annotations

import functools
import hashlib
import re
from dataclasses import dataclass
from typing import Any

from pullback.backends import cache
from pullback.ir.errors import UnsupportedError, VerificationError

# The plan fuses multiply-adds itself, so that a value has the same bits wherever it is recomputed.
_OPTIONS = (
    "--std=c++17",
    "--minimal",
    "--fmad=false",
    "--ptxas-options=-v",
    "--diag-suppress=177,550",
)


@dataclass(frozen=True)
class Cubin:
    image: bytes
    registers: int
    """For each thread."""
    shared_bytes: int
    spilled_bytes: int


def architectures() -> list[str]:
    _, numbers = _library().nvrtcGetSupportedArchs()
    return [f"sm_{number}" for number in numbers]


def version() -> tuple[int, int]:
    _, major, minor = _library().nvrtcVersion()
    return major, minor


def compile_cubin(source: str, architecture: str) -> Cubin:
    options = [f"--gpu-architecture={architecture}", *_OPTIONS]
    key = hashlib.sha256(repr((source, options, version())).encode()).hexdigest()
    log, image = cache.cached(key, lambda: _compile(source, options)).split(b"\0", 1)

    def reported(what: str) -> int:
        return sum(map(int, re.findall(rf"(\d+) {what}", log.decode())))

    return Cubin(
        image, reported("registers"), reported("bytes smem"), reported("bytes spill stores")
    )


def _compile(source: str, options: list[str]) -> bytes:
    """The assembler's report, a zero byte, and the cubin."""
    nvrtc = _library()
    flags = [option.encode() for option in options]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        log = log.rstrip(b"\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise VerificationError(f"cuda: NVRTC refused a kernel:\n{log.decode()}")
        image = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, image)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(log + b"\0" + image)


@functools.cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise UnsupportedError(
            f"cuda: expected NVRTC, from the extra pullback[cuda], but could not load it: {error}"
        ) from error
    return nvrtc
