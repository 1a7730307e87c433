"""A stage's objects, linked into this process and called."""

from __future__ import annotations

import array
import ctypes
import functools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.backends.contract import Executable, StoredCode
from pullback.backends.cpu import profiling
from pullback.backends.cpu.launches import CLOCK, TIMES, Launch, Launches
from pullback.backends.cpu.library import Linkable, stored_code
from pullback.backends.cpu.loops import THREADS
from pullback.backends.cpu.report import describe
from pullback.backends.cpu.schedule import Context
from pullback.backends.runtime import threads
from pullback.backends.runtime.workspace import workspace
from pullback.ir import Array, Size, sizes
from pullback.ir.errors import UnsupportedError


class NativeStage(Executable):
    def __init__(
        self,
        objects: Sequence[bytes],
        launches: Launches,
        constants: Sequence[Array],
        context: Context,
    ) -> None:
        self.launches, self.context = launches, context
        self._mismatch = context.machine.mismatch
        if self._mismatch is None:
            self._module = _linker().load_module(objects)
            self.entry: int = self._module["stage_address"]()
        arrays = [np.array(constant) for constant in constants]
        self._constant_addresses = [constant.ctypes.data for constant in arrays]
        is_cut = len(launches.flat) > sum(isinstance(step, Launch) for step in launches.steps)
        self._is_parallel = is_cut or any(r.tasks not in (0, 1) for r in launches.routines)
        parts = launches.counter_bytes, launches.scratch_bytes * THREADS, launches.arena.size
        self._lengths = functools.lru_cache(64)(functools.partial(_lengths, launches, parts))
        self.linkable = Linkable(
            context.machine, objects, arrays, launches, parts, self._is_parallel
        )

    def run(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        if self._mismatch is not None:
            raise UnsupportedError(
                f"code for cpu:{self.context.machine.name} can be saved here, but not run: "
                f"{self._mismatch}"
            )
        count = threads.thread_count() if self._is_parallel else 1
        counters, scratch, arena = self._lengths(*sizes, count)
        start = workspace.address(counters + scratch + arena)
        ctypes.memset(start, 0, counters)
        header = [start, start + counters, start + counters + scratch]
        frame = array.array("Q", [*header, *sizes, count, *addresses, *self._constant_addresses])
        if (profile := profiling.current.get()) is None:
            threads.run_on_threads(self.entry, frame.buffer_info()[0], count)
            return
        words = (ctypes.c_int64 * (TIMES + len(self.launches.flat))).from_address(start)
        words[CLOCK] = time.monotonic_ns()
        threads.run_on_threads(self.entry, frame.buffer_info()[0], count)
        profile.record(self.launches.flat, [spent / count / 1e9 for spent in words[TIMES:]])

    def explain(self) -> str:
        return describe(self.launches, self.context)

    def stored(self) -> StoredCode:
        return stored_code(self.linkable)


def _lengths(launches: Launches, parts: Sequence[Size], *values: int) -> tuple[int, ...]:
    named = dict(zip(launches.size_names, values, strict=True))
    return tuple(sizes.evaluate(part, named) for part in parts)


@functools.cache
def _linker() -> Any:
    """LLVM's in-process linker. The objects are plain C, so no compiler's runtime is needed."""
    import tvm_ffi_orcjit

    return tvm_ffi_orcjit.ExecutionSession(orc_rt=None)
