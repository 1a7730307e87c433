"""torch's tracers keep their state in globals, so only one thread may trace at a time."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from pullback.backends.runtime.interrupts import Uninterrupted

_lock = threading.RLock()


@contextlib.contextmanager
def tracers_turn() -> Iterator[Uninterrupted]:
    """Signals wait meanwhile: a handler would find fake weights in the model, and an exception in
    one of the tracers' C++ destructors aborts the process. Since the model's code may never end,
    a second Ctrl-C does not wait.
    """
    with _lock, Uninterrupted(most_presses=1) as signals:
        yield signals
