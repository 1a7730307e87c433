"""A stage's objects, linked into this process and called."""

from __future__ import annotations

import ctypes
import functools
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any

from pullback.backends.common.arena import CACHE_LINE, round_up
from pullback.backends.contract import Executable, StoredCode
from pullback.backends.cpu.aot.library import Linkable, stored_code
from pullback.backends.cpu.launches import CLOCK, FRAME_HEADER, TIMES, WORD, Launches
from pullback.backends.cpu.report import describe
from pullback.backends.cpu.tools import profiling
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
        self._frame_bytes = round_up(_frame_words(linkable) * WORD, CACHE_LINE)
        places = functools.partial(_places, linkable, self._frame_bytes)
        self._places = functools.lru_cache(64)(places)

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
        packing, scratch, arena, end = self._places(*sizes, count)
        frame = workspace.address(end)
        counters = frame + self._frame_bytes
        packing.pack_into(
            workspace.view, 0, counters, frame + scratch, frame + arena,
            *sizes, count, *addresses, *self._constant_addresses,
        )  # fmt: skip
        if (profile := profiling.current.get()) is None:
            threads.run_on_threads(self.entry, frame, count)
            return
        words = (ctypes.c_int64 * (TIMES + len(self.launches.flat))).from_address(counters)
        words[CLOCK] = time.monotonic_ns()
        threads.run_on_threads(self.entry, frame, count)
        profile.record(self.launches.flat, [spent / count / 1e9 for spent in words[TIMES:]])

    def explain(self) -> str:
        return describe(self.launches)

    def stored(self) -> StoredCode:
        return stored_code(self.linkable)


def _frame_words(stage: Linkable) -> int:
    return FRAME_HEADER + len(stage.size_names) + stage.argument_count + len(stage.constants)


def _places(stage: Linkable, start: int, *values: int) -> tuple[struct.Struct, int, int, int]:
    """The workspace holds the frame, and from `start` the counters, the scratch and the arena.

    Returns what writes the frame and clears the counters, and then the offsets of the scratch,
    of the arena and of the end.
    """
    named, words = dict(zip(stage.size_names, values, strict=True)), _frame_words(stage)
    counters, scratch, arena = [sizes.evaluate(length, named) for length in stage.lengths]
    cleared = start + counters
    packing = struct.Struct(f"{words}Q{cleared - words * WORD}x")
    return packing, cleared, cleared + scratch, cleared + scratch + arena


@functools.cache
def _linker() -> Any:
    """LLVM's in-process linker. The objects are plain C, so no compiler's runtime is needed."""
    import tvm_ffi_orcjit

    return tvm_ffi_orcjit.ExecutionSession(orc_rt=None)
