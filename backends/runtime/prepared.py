"""Memory in which a cpu stage keeps what it has computed from frozen weights.

Its first word says whether the rest is up to date. A run that finds it clear fills the rest first.
"""

from __future__ import annotations

import ctypes
import threading

from pullback.backends.runtime import threads
from pullback.backends.runtime.workspace import aligned_bytes


class Prepared:
    def __init__(self, length: int) -> None:
        """With a length of 0, the stage has no such memory, and takes no address for it."""
        self._memory = aligned_bytes(length)
        self.addresses = [int(self._memory.ctypes.data)] if length else []
        word = ctypes.c_int64
        self._is_current = word.from_address(*self.addresses) if length else word()
        self._lock = threading.RLock()
        self.forget()

    def forget(self) -> None:
        self._is_current.value = not self.addresses

    def run(self, entry: int, frame: int, count: int) -> None:
        """As `run_on_threads`. No other run may read the memory while one fills it."""
        if not self._is_current.value:
            with self._lock:
                if not self._is_current.value:
                    threads.run_on_threads(entry, frame, count)
                    self._is_current.value = True
                    return
        threads.run_on_threads(entry, frame, count)
