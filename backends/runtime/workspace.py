"""Working memory, kept between calls. All stages that one thread calls share it."""

from __future__ import annotations

import threading

import numpy as np

from pullback.ir import Array, limits
from pullback.ir.errors import OutOfMemoryError

CACHE_LINE = 64


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def aligned_bytes(length: int) -> Array:
    # One line to align the start, and one so that even the very end can be read.
    try:
        limits.WORKSPACE_BYTES.require(length, "a call's working memory")
        memory = np.empty(length + 2 * CACHE_LINE, np.uint8)
    except MemoryError:
        raise OutOfMemoryError(
            f"expected working memory that this machine can give, got a need for {length:,} bytes; "
            "use a smaller batch"
        ) from None
    return memory[-memory.ctypes.data % CACHE_LINE :][:length]


class Workspace(threading.local):
    view: memoryview
    _start: int

    def __init__(self) -> None:
        self._allocate(0)
        self._outer: list[tuple[memoryview, int]] = []
        self._inner: list[tuple[memoryview, int]] = []

    def set_aside(self) -> None:
        """Until `take_back`, calls get other memory. A stage is still running in this."""
        self._outer.append((self.view, self._start))
        self.view, self._start = self._inner.pop() if self._inner else (memoryview(b""), 0)

    def take_back(self) -> None:
        self._inner.append((self.view, self._start))
        self.view, self._start = self._outer.pop()

    def address(self, length: int) -> int:
        if length > len(self.view):
            self._allocate(0)  # frees the old memory first
            self._allocate(length)
        return self._start

    def _allocate(self, length: int) -> None:
        memory = aligned_bytes(length)
        self.view, self._start = memory.data, int(memory.ctypes.data)


workspace = Workspace()
