"""Names that stand for dispatchers in torch's graphs, which can hold strings but no objects."""

from __future__ import annotations

import functools
import hashlib
import itertools

from pullback.compiler.jit.dispatcher import Dispatcher
from pullback.ir.errors import UnsupportedError

_dispatchers: dict[str, Dispatcher] = {}
_serial_numbers = itertools.count()


@functools.cache
def name_of(dispatcher: Dispatcher) -> str:
    """This keeps the dispatcher alive for good."""
    # torch caches compiled graphs across processes, where a number alone would be reused.
    digest = hashlib.sha256(str(dispatcher.graph).encode()).hexdigest()[:16]
    name = f"{next(_serial_numbers)}-{digest}"
    _dispatchers[name] = dispatcher
    return name


def dispatcher_named(name: str) -> Dispatcher:
    if name not in _dispatchers:
        raise UnsupportedError(
            f"pullback::call: expected an operator that this process traced, got {name!r}; "
            "a torch graph that holds pullback's operators cannot be moved to another process"
        )
    return _dispatchers[name]
