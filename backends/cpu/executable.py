"""A stage's objects, linked into this process and called."""

from __future__ import annotations

import array
import ctypes
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from pullback.backends.contract import Executable, StoredCode
from pullback.backends.cpu import profiling
from pullback.backends.cpu.launches import CLOCK, TIMES, Launches
from pullback.backends.cpu.library import Linkable, stored_code
from pullback.backends.cpu.report import describe
from pullback.backends.runtime import threads
from pullback.backends.runtime.workspace import workspace
from pullback.ir import sizes
from pullback.ir.errors import UnsupportedError
from pullback.ir.lazy import cached_property


class NativeStage(Executable):
    """Running needs no schedule, so one from the cache works it out only for a report."""

    def __init__(self, linkable: Linkable, schedule: Callable[[], Launches]) -> None:
        self.linkable, self._schedule = linkable, schedule
        self._mismatch = linkable.machine.mismatch
        if self._mismatch is None:
            self._module = _linker().load_module(linkable.objects)
            self.entry: int = self._module["stage_address"]()
        self._constant_addresses = [constant.ctypes.data for constant in linkable.constants]
        self._lengths = functools.lru_cache(64)(functools.partial(_lengths, linkable))

    @cached_property
    def launches(self) -> Launches:
        return self._schedule()

    def run(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        if self._mismatch is not None:
            raise UnsupportedError(
                f"code for cpu:{self.linkable.machine.name} can be saved here, but not run: "
                f"{self._mismatch}"
            )
        count = threads.thread_count() if self.linkable.is_parallel else 1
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
        return describe(self.launches)

    def stored(self) -> StoredCode:
        return stored_code(self.linkable)


def _lengths(stage: Linkable, *values: int) -> tuple[int, ...]:
    named = dict(zip(stage.size_names, values, strict=True))
    return tuple([sizes.evaluate(length, named) for length in stage.lengths])


@functools.cache
def _linker() -> Any:
    """LLVM's in-process linker. The objects are plain C, so no compiler's runtime is needed."""
    import tvm_ffi_orcjit

    return tvm_ffi_orcjit.ExecutionSession(orc_rt=None)
