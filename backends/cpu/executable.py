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
from pullback.backends.cpu.launches import COUNTER_BYTES, Launches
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
        self._is_parallel = any(routine.tasks not in (0, 1) for routine in launches.routines)
        self._counter_bytes, self._scratch_bytes = launches.counter_bytes, launches.scratch_bytes
        self._arena_bytes = functools.lru_cache(maxsize=64)(
            functools.partial(_arena_bytes, launches)
        )

    def run(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        count = threads.thread_count() if self._is_parallel else 1
        before_arena = self._counter_bytes + count * self._scratch_bytes
        start = _workspace.address(before_arena + self._arena_bytes(*sizes))
        ctypes.memset(start, 0, self._counter_bytes)
        header = [start, start + self._counter_bytes, start + before_arena]
        frame = array.array("Q", [*header, *sizes, *addresses, *self._constant_addresses])
        began = time.monotonic_ns()
        threads.run_on_threads(self._entry, frame.buffer_info()[0], count)
        if (profile := profiling.current.get()) is not None:
            words = np.frombuffer(ctypes.string_at(start, self._counter_bytes), np.int64)
            queues = words.reshape(-1, COUNTER_BYTES // words.itemsize)[1:]
            profile.record(self.launches, began, queues[:, 2] * 10**9 + queues[:, 3])

    def explain(self) -> str:
        return describe(self.launches, self.context)


def _arena_bytes(launches: Launches, *values: int) -> int:
    return sizes.evaluate(launches.arena.size, dict(zip(launches.size_names, values, strict=True)))


@functools.cache
def _linker() -> Any:
    """LLVM's in-process linker. The objects are plain C, so no compiler's runtime is needed."""
    import tvm_ffi_orcjit

    return tvm_ffi_orcjit.ExecutionSession(orc_rt=None)
