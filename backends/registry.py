"""Finding the backend for a target. A backend is imported only when it is asked for."""

from __future__ import annotations

import functools
import pkgutil

from pullback.backends.contract import Backend
from pullback.ir.errors import UnsupportedError

_FACTORIES = {
    "cpu": "pullback.backends.cpu:CpuBackend",
    "reference": "pullback.backends.reference:ReferenceBackend",
}


def targets() -> list[str]:
    return list(_FACTORIES)


@functools.cache
def backend_for(target: str) -> Backend:
    if target not in _FACTORIES:
        raise UnsupportedError(f"expected a target among {', '.join(targets())}; got {target!r}")
    backend: Backend = pkgutil.resolve_name(_FACTORIES[target])()
    return backend
