"""The layout of a call's working memory, which the caller sets up and every thread is handed.

    header | addresses | timers | queues | each thread's registers and scratch | arena

All is in words of int64, and the timers and queues start as zeros.
"""

from __future__ import annotations

from dataclasses import dataclass

from pullback.backends.cpu.loops import THREADS
from pullback.backends.runtime.workspace import CACHE_LINE, round_up
from pullback.ir import Size
from pullback.ir.sizes import Name

WORD = 8
# The header: the threads that have joined; the time, if the call is profiled; the time spent in
# waiting; the distances in bytes to the scratch memory and to the arena; and from there the sizes.
JOINED, CLOCK, IDLE, SCRATCH, ARENA, SIZES = range(6)


@dataclass(frozen=True)
class Frame:
    size_names: tuple[str, ...]
    """The stage's, then the thread count."""
    address_count: int
    """The arguments, then the constants."""
    timer_count: int
    queue_count: Size
    """Each has a cache line."""
    arena_bytes: Size
    thread_bytes: int = 0

    @property
    def header(self) -> list[Size]:
        named = (Name(text).size for text in self.size_names)
        return [0, 0, 0, self.scratch_start, self.length - self.arena_bytes, *named]

    @property
    def first_address(self) -> int:
        return SIZES + len(self.size_names)

    @property
    def first_timer(self) -> int:
        return self.first_address + self.address_count

    @property
    def queue_start(self) -> int:
        return round_up((self.first_timer + self.timer_count) * WORD, CACHE_LINE)

    @property
    def scratch_start(self) -> Size:
        return self.queue_start + self.queue_count * CACHE_LINE

    @property
    def length(self) -> Size:
        return self.scratch_start + self.thread_bytes * THREADS + self.arena_bytes
