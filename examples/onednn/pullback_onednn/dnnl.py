"""oneDNN 3's C API, through ctypes. The numbers are those of dnnl_types.h."""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pullback import LibraryError, UnsupportedError

CPU, IN_ORDER, F32, ANY_FORMAT, FORWARD_TRAINING, DIRECT = 1, 1, 3, 1, 64, 1
USER_SCRATCHPAD, QUERY_ARGUMENT = 1, 255
SOURCE, DESTINATION, WEIGHTS, SCRATCHPAD = 1, 17, 33, 80
DIFF = 128
"""Added to an argument's number, for its gradient."""

Handle = ctypes.c_void_p


@functools.cache
def library() -> Any:
    # Intel's wheel and conda-forge's package both put it beside Python's own library.
    own = Path(sys.prefix, "lib", name := "libdnnl.so.3")
    try:
        found = ctypes.CDLL(str(own) if own.exists() else name)
        found.GOMP_parallel  # noqa: B018
    except (OSError, AttributeError) as error:
        raise UnsupportedError(f"onednn: expected oneDNN 3 with OpenMP, got {error}") from None
    found.dnnl_status2str.restype = ctypes.c_char_p
    found.dnnl_primitive_desc_query_md.restype = Handle
    found.dnnl_memory_desc_get_size.restype = ctypes.c_size_t
    return found


def address(name: str) -> int | None:
    return ctypes.cast(getattr(library(), name), Handle).value


def call(name: str, *arguments: object) -> None:
    if status := getattr(library(), f"dnnl_{name}")(*arguments):
        raise LibraryError(f"oneDNN: {name}: {library().dnnl_status2str(status).decode()}")


def dims(values: Sequence[int]) -> object:
    return (ctypes.c_int64 * 12)(*values)


class Objects:
    """They last as long as this does."""

    def __init__(self) -> None:
        self._made: list[tuple[str, Handle]] = []
        weakref.finalize(self, _destroy, self._made).atexit = False

    def create(self, kind: str, *arguments: object, by: str = "") -> Handle:
        call(by or f"{kind}_create", ctypes.byref(handle := Handle()), *arguments)
        self._made.append((kind, handle))
        return handle


def _destroy(made: Sequence[tuple[str, Handle]]) -> None:
    for kind, handle in reversed(made):
        call(f"{kind}_destroy", handle)


@functools.cache
def engine() -> Handle:
    """One for the process, since oneDNN's cache of primitives goes by it."""
    call("engine_create", ctypes.byref(handle := Handle()), CPU, ctypes.c_size_t(0))
    return handle
