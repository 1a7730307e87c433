"""torch's tracers keep their state in globals, so only one thread may trace at a time."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from pullback.backends.runtime.interrupts import Uninterrupted

_lock = threading.RLock()


@contextlib.contextmanager
def tracers_turn() -> Iterator[Uninterrupted]:
    """Ctrl-C waits meanwhile. The tracers run Python in C++ destructors, where it would abort."""
    with _lock, Uninterrupted(yields_to_a_second=True) as signals:
        yield signals
