"""Runs a launch list in the caller's own memory."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from pullback.backends.contract import Executable
from pullback.backends.cuda.language import NVIDIA
from pullback.backends.cuda.sim.kernels import Counts, Region, compile_kernels, toolchain
from pullback.backends.gpu import Call, Code, Gpu, GpuBackend, Launch, LaunchList
from pullback.backends.gpu.threads import CHUNK
from pullback.ir.errors import UnsupportedError, VerificationError
from pullback.ir.kernels import Buffer

# Unused bytes around each buffer of a checked launch, so that an overrun hits no other.
_RED_ZONE = 1 << 12


class SimulatedBackend(GpuBackend):
    """`cuda-sim`, or `cuda-sim:check`, which raises at the first race or overrun."""

    runs_loops = True

    def __init__(self, is_checked: bool = False, gpu: Gpu = NVIDIA) -> None:
        toolchain()
        super().__init__(gpu)
        self._is_checked = is_checked

    @classmethod
    def variant(cls, name: str) -> Self:
        if name != "check":
            raise UnsupportedError(f"expected cuda-sim or cuda-sim:check, got cuda-sim:{name}")
        return cls(is_checked=True)

    def load(self, launches: LaunchList) -> Executable:
        return _SimulatedStage(launches, self._is_checked)


class _SimulatedStage(Executable):
    def __init__(self, launches: LaunchList, is_checked: bool) -> None:
        self._launches, self._is_checked = launches, is_checked
        self._kernels = compile_kernels(launches.codes, is_checked)
        self._constants = [np.array(x, order="C") for x in launches.constants.values()]

    def run(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        call = self._launches.call(sizes)
        # All ones is a NaN, which shows in the results if a temporary is read before it is written.
        arena = np.full(call.arena_length, 0xFF, np.uint8)
        constants = (array.ctypes.data for array in self._constants)
        temporaries = (arena.ctypes.data + offset for offset in call.offsets.values())
        places = dict(
            zip(self._launches.buffers, [*addresses, *constants, *temporaries], strict=True)
        )
        strays = {x: places[x] for x in self._launches.misaligned(places)}
        copies = {x: np.empty(call.lengths[x], np.uint8) for x in strays}
        for x, copy in copies.items():
            places[x] = ctypes.memmove(copy.ctypes.data, strays[x], copy.nbytes)
        for launch, blocks in call.launches:
            if self._is_checked:
                self._check(launch, blocks, call, places)
            else:
                words = [*sizes, *(places[buffer] for buffer in launch.buffers)]
                self._kernels[launch.code].launch(blocks, words)
        for x in self._launches.written.intersection(strays):
            ctypes.memmove(strays[x], places[x], call.lengths[x])

    def _check(self, launch: Launch, blocks: int, call: Call, places: Mapping[Buffer, int]) -> None:
        """Launch on copies of the buffers, which lie well apart and are no better aligned."""
        lengths = call.lengths
        for a, b in itertools.product(launch.writes, launch.buffers):
            stop = min(places[x] + lengths[x] for x in (a, b))
            if a is not b and max(places[a], places[b]) < stop:
                raise VerificationError(f"cuda-sim: {a} is written, but overlaps {b}")
        copies = {x: np.empty(lengths[x] + 2 * _RED_ZONE, np.uint8) for x in launch.buffers}
        starts = {x: copy.ctypes.data + _RED_ZONE + places[x] % CHUNK for x, copy in copies.items()}
        for buffer, start in starts.items():
            ctypes.memmove(start, places[buffer], lengths[buffer])
        regions = [Region(x.name.encode(), starts[x], lengths[x], x.dtype.itemsize) for x in starts]
        words = [*call.sizes, *(starts[buffer] for buffer in launch.buffers)]
        self._kernels[launch.code].launch(blocks, words, regions)
        for buffer in launch.writes:
            ctypes.memmove(places[buffer], starts[buffer], lengths[buffer])

    @property
    def counts(self) -> dict[Code, Counts]:
        return {code: kernel.counts for code, kernel in self._kernels.items()}

    def explain(self) -> str:
        checking = ", checking for races and overruns" if self._is_checked else ""
        lines = [f"target: CUDA, simulated on the CPU{checking}", self._launches.description]
        about = {x.code: x.description for x in reversed(self._launches.launches)}
        counted = [f"  {about[code]}\n    {x}" for code, x in self.counts.items() if x.stores]
        return "\n".join([*lines, "counts so far:", *counted] if counted else lines)
