"""`cpu:check`: the same kernels, with every buffer between two pages that may not be touched.

A buffer rarely fills whole pages, so a stage runs twice: with each buffer against its lower page,
and then against its upper one. Both runs must agree. Inputs are read-only, and whatever has not
been written is NaN. It runs in a child process, so that a fault is an error here and no crash.
"""

from __future__ import annotations

import array
import ctypes
import dataclasses
import faulthandler
import mmap
import os
import resource
import signal
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pullback.backends.common.arena import Arena
from pullback.backends.contract import Executable
from pullback.backends.cpu.backend import CpuBackend
from pullback.backends.cpu.executable import NativeStage
from pullback.backends.cpu.frame import JOINED, SCRATCH, WORD
from pullback.backends.cpu.launches import Launches
from pullback.backends.runtime import threads
from pullback.backends.runtime.workspace import round_up
from pullback.ir import sizes
from pullback.ir.errors import VerificationError
from pullback.ir.kernels import Buffer, Plan

_mprotect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("mprotect", ctypes.CDLL(None))
)


class GuardPageBackend(CpuBackend):
    def compile(self, plan: Plan) -> Executable:
        return _GuardedStage(self.build(plan), plan)

    def placed(self, launches: Launches) -> Launches:
        """Temporaries leave the arena, so that each has guard pages of its own."""
        external, empty = (*launches.external, *launches.arena.offsets), Arena({}, 0)
        if preparation := launches.preparation:
            # Its memory starts out as -1 each time, so it runs each time.
            external += tuple(preparation.arena.offsets)
            preparation = dataclasses.replace(preparation, arena=empty)
        return dataclasses.replace(
            launches, external=external, arena=empty, preparation=preparation
        )


class _Guarded:
    """Memory that a child process shares."""

    def __init__(self, length: int, is_high: bool) -> None:
        page, self.length = mmap.PAGESIZE, length
        self._room = round_up(length, page)
        try:
            self._memory = mmap.mmap(-1, self._room + 2 * page)
        except OSError as error:
            raise MemoryError(f"cannot map {length:,} bytes") from error
        self._start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory)) + page
        self.address = self._start + (self._room - length) * is_high
        ctypes.memset(self._start, 0xFF, self._room)
        for guard in (self._start - page, self._start + self._room):
            _mprotect(guard, page, 0)

    def freeze(self) -> None:
        _mprotect(self._start, self._room, mmap.PROT_READ)

    def read(self) -> bytes:
        return ctypes.string_at(self.address, self.length)


class _Run(NamedTuple):
    frame: _Guarded
    scratch: _Guarded
    copies: dict[Buffer, _Guarded]


class _GuardedStage(Executable):
    def __init__(self, stage: NativeStage, plan: Plan) -> None:
        self._stage, self._arguments = stage, plan.arguments
        self._constants = {buffer: value.copy() for buffer, value in plan.constants.items()}
        self._written = {buffer for step in plan.steps for buffer in step.writes}

    def run(self, addresses: Sequence[int], values: Sequence[int]) -> None:
        given = dict(zip(self._arguments, addresses, strict=True))
        sources = given | {buffer: x.ctypes.data for buffer, x in self._constants.items()}
        low, high = (self._set_up(sources, values, is_high) for is_high in (False, True))
        if status := _in_a_child(self._stage.entry, [low.frame.address, high.frame.address]):
            has_begun = ctypes.c_int64.from_address(high.frame.address + JOINED * WORD).value
            raise VerificationError(
                "cpu:check: expected kernels that keep to their buffers, got "
                f"{signal.Signals(-status).name} with each buffer against its "
                f"{'upper' if has_begun else 'lower'} guard page"
            )
        for buffer in (buffer for buffer in given if buffer in self._written):
            first, second = (
                np.frombuffer(x.copies[buffer].read(), buffer.dtype) for x in (low, high)
            )
            if not np.array_equal(first, second, equal_nan=True):
                raise VerificationError(
                    f"cpu:check: expected two runs to agree, got different values in {buffer}"
                )
            ctypes.memmove(given[buffer], second.ctypes.data, second.nbytes)

    def explain(self) -> str:
        return self._stage.explain()

    def _set_up(self, sources: dict[Buffer, int], values: Sequence[int], is_high: bool) -> _Run:
        # One thread does the work of all, but cuts it up as they would.
        launches, layout = self._stage.launches, self._stage.linkable.frame
        bound = dict(zip(layout.size_names, [*values, threads.thread_count()], strict=True))
        frame, scratch, *buffers = (
            _Guarded(sizes.evaluate(length, bound), is_high)
            for length in (
                layout.scratch_start,
                layout.thread_bytes,
                *(buffer.nbytes for buffer in launches.external),
            )
        )
        copies = dict(zip(launches.external, buffers, strict=True))
        for buffer, address in sources.items():
            ctypes.memmove(copies[buffer].address, address, copies[buffer].length)
            if buffer not in self._written:
                copies[buffer].freeze()
        words = [sizes.evaluate(x, bound) for x in layout.header] + [x.address for x in buffers]
        words[SCRATCH] = scratch.address - frame.address
        content = array.array("q", words).tobytes().ljust(frame.length, b"\0")
        ctypes.memmove(frame.address, content, frame.length)
        return _Run(frame, scratch, copies)


def _in_a_child(entry: int, frames: Sequence[int]) -> int:
    """Returns 0, or minus the signal that ended it."""
    with warnings.catch_warnings():
        # Python warns of forking beside threads, whose locks this child never takes.
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child == 0:
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            for frame in frames:
                threads.run_on_threads(entry, frame, 1)
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
