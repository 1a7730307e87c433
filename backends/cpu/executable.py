"""A stage's objects, linked into this process and called."""

from __future__ import annotations

import ctypes
import functools
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any

from pullback.backends.contract import Executable, StoredCode
from pullback.backends.cpu import profiling
from pullback.backends.cpu.aot.library import Linkable, preparations_of, stored_codes
from pullback.backends.cpu.frame import CLOCK, SCRATCH, WORD, Frame
from pullback.backends.cpu.launches import Launches
from pullback.backends.cpu.report import describe
from pullback.backends.runtime import threads
from pullback.backends.runtime.prepared import Prepared
from pullback.backends.runtime.workspace import workspace
from pullback.ir import sizes
from pullback.ir.errors import UnsupportedError
from pullback.ir.lazy import cached_property


class NativeStage(Executable):
    """Running needs no schedule, so one from the cache works it out only for a report."""

    is_atomic = True

    def __init__(self, linkable: Linkable, schedule: Callable[[], Launches]) -> None:
        self.linkable, self._schedule = linkable, schedule
        self._mismatch = linkable.machine.mismatch
        if self._mismatch is None:
            self._module = _linker().load_module(linkable.objects)
            self.entry: int = self._module[linkable.symbol]()
        self._prepared = Prepared(linkable.prepared_bytes)
        self._own = [*self._prepared.addresses, *(x.ctypes.data for x in linkable.constants)]
        self._layout = functools.lru_cache(64)(functools.partial(frame_layout, linkable.frame))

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
        packing, header, length = self._layout(*sizes, count)
        block = workspace.take(length, self)
        packing.pack_into(block.view, 0, *header, *addresses, *self._own)
        if (profile := profiling.current.get()) is None:
            self._prepared.run(self.entry, block.address, count)
        else:
            launches, first = self.launches.timed, self.linkable.frame.first_timer
            words = (ctypes.c_int64 * (first + len(launches))).from_address(block.address)
            words[CLOCK] = time.monotonic_ns()
            self._prepared.run(self.entry, block.address, count)
            profile.record(launches, [spent / 1e9 for spent in words[first:]])
        workspace.give_back(block, length, self)

    def refresh(self) -> None:
        self._prepared.forget()

    def explain(self) -> str:
        return describe(self.launches)

    def stored(self) -> StoredCode:
        return stored_codes([self.linkable], [0])[0]

    @classmethod
    def stored_together(
        cls, stages: Sequence[NativeStage], arguments: Sequence[Sequence[str]]
    ) -> list[StoredCode]:
        linkables = [stage.linkable for stage in stages]
        return stored_codes(linkables, preparations_of(linkables, arguments))


def frame_layout(frame: Frame, *values: int) -> tuple[struct.Struct, list[int], int]:
    """What writes the header and the addresses and clears the counters; the header; the length."""
    named = dict(zip(frame.size_names, values, strict=True))
    *header, length = [sizes.evaluate(size, named) for size in (*frame.header, frame.length)]
    words = frame.first_timer
    return struct.Struct(f"{words}Q{header[SCRATCH] - words * WORD}x"), header, length


@functools.cache
def _linker() -> Any:
    """LLVM's in-process linker. The objects are plain C, so no compiler's runtime is needed."""
    import tvm_ffi_orcjit

    return tvm_ffi_orcjit.ExecutionSession(orc_rt=None)
