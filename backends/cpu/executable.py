"""A stage's objects, linked into this process and called."""

from __future__ import annotations

import array
import ctypes
import functools
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.backends.arena import CACHE_LINE
from pullback.backends.contract import Executable
from pullback.backends.cpu import profiling, threads
from pullback.backends.cpu.launches import CLOCK, TIMES, Launch, Launches
from pullback.backends.cpu.loops import THREADS
from pullback.backends.cpu.report import describe
from pullback.backends.cpu.schedule import Context
from pullback.ir import Array, sizes


class _Workspace(threading.local):
    """Working memory, kept between calls. All stages that one thread calls share it."""

    def __init__(self) -> None:
        self.memory = np.empty(0, np.uint8)
        self.start = self.capacity = 0

    def address(self, length: int) -> int:
        if length > self.capacity:
            self.__init__()  # type: ignore[misc]  # frees the old memory first
            # One line to align the start, and one so that even the very end can be read.
            self.memory = np.empty(length + 2 * CACHE_LINE, np.uint8)
            self.start = self.memory.ctypes.data + -self.memory.ctypes.data % CACHE_LINE
            self.capacity = length
        return self.start


_workspace = _Workspace()


class NativeStage(Executable):
    def __init__(
        self,
        objects: Sequence[bytes],
        launches: Launches,
        constants: Sequence[Array],
        context: Context,
    ) -> None:
        self.launches, self.context = launches, context
        self._module = _linker().load_module(objects)
        self._entry: int = self._module["stage_address"]()
        self._constants = [np.array(constant) for constant in constants]
        self._constant_addresses = [constant.ctypes.data for constant in self._constants]
        is_cut = len(launches.flat) > sum(isinstance(step, Launch) for step in launches.steps)
        self._is_parallel = is_cut or any(r.tasks not in (0, 1) for r in launches.routines)
        self._lengths = functools.lru_cache(maxsize=64)(functools.partial(_lengths, launches))

    def run(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        count = threads.thread_count() if self._is_parallel else 1
        counters, scratch, arena = self._lengths(*sizes, count)
        start = _workspace.address(counters + scratch + arena)
        ctypes.memset(start, 0, counters)
        header = [start, start + counters, start + counters + scratch]
        frame = array.array("Q", [*header, *sizes, count, *addresses, *self._constant_addresses])
        if (profile := profiling.current.get()) is None:
            threads.run_on_threads(self._entry, frame.buffer_info()[0], count)
            return
        words = (ctypes.c_int64 * (TIMES + len(self.launches.flat))).from_address(start)
        words[CLOCK] = time.monotonic_ns()
        threads.run_on_threads(self._entry, frame.buffer_info()[0], count)
        profile.record(self.launches.flat, [spent / count / 1e9 for spent in words[TIMES:]])

    def explain(self) -> str:
        return describe(self.launches, self.context)


def _lengths(launches: Launches, *values: int) -> tuple[int, ...]:
    """The bytes of the counters, of the threads' scratch memory, and of the arena."""
    named = dict(zip(launches.size_names, values, strict=True))
    parts = launches.counter_bytes, launches.scratch_bytes * THREADS, launches.arena.size
    return tuple(sizes.evaluate(part, named) for part in parts)


@functools.cache
def _linker() -> Any:
    """LLVM's in-process linker. The objects are plain C, so no compiler's runtime is needed."""
    import tvm_ffi_orcjit

    return tvm_ffi_orcjit.ExecutionSession(orc_rt=None)
