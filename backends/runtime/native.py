"""A saved cpu stage: a shared library, loaded from memory. cpu/aot/c/stage.h declares its API."""

from __future__ import annotations

import array
import ctypes
import itertools
import os
import weakref
from collections.abc import Sequence
from ctypes import c_char_p, c_int64, c_void_p

from pullback.backends.contract import Executable, StoredCode
from pullback.backends.runtime import processor, threads
from pullback.backends.runtime.forms import require_form
from pullback.backends.runtime.prepared import Prepared
from pullback.backends.runtime.workspace import workspace
from pullback.ir.errors import UnsupportedError

_MFD_CLOEXEC = 1
_PROTOTYPES = {
    "workspace_bytes": ctypes.CFUNCTYPE(c_int64, c_void_p),
    "prepare": ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p),
    "stage": ctypes.CFUNCTYPE(c_int64, c_void_p),
}
_DETAILS = {
    "architecture": str,
    "features": [str],
    "is_parallel": bool,
    "stage?": int,
    "prepared_bytes?": int,
    "preparation?": (int, None),
}
_loads = itertools.count()


class LibraryStage(Executable):
    """The stages of a file share one library, and prepared weights that are equal."""

    def __init__(self, code: StoredCode) -> None:
        details, shared = code.details, code.shared
        require_form(details, _DETAILS, "details")
        self._target, self._is_parallel = code.target, details["is_parallel"]
        if code.content not in shared:
            shared[code.content] = _library(code)
        self._library = library = shared[code.content]
        suffix = f"_{details['stage']}" if "stage" in details else ""
        self._bytes, self._prepare, entry = (
            prototype((f"pullback_{name}{suffix}", library))
            for name, prototype in _PROTOTYPES.items()
        )
        self._entry = ctypes.cast(entry, c_void_p).value or 0
        key = code.content, details.get("preparation")
        if key not in shared:
            shared[key] = Prepared(details.get("prepared_bytes", 0))
        self._prepared: Prepared = shared[key]

    def run(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        count = threads.thread_count() if self._is_parallel else 1
        words = array.array("Q", [*sizes, count, *addresses, *self._prepared.addresses])
        at_sizes = words.buffer_info()[0]
        block = workspace.take(length := self._bytes(at_sizes), self)
        self._prepare(block.address, at_sizes, at_sizes + (len(sizes) + 1) * words.itemsize)
        self._prepared.run(self._entry, block.address, count)
        workspace.give_back(block, length, self)

    def refresh(self) -> None:
        self._prepared.forget()

    def explain(self) -> str:
        return f"a library for {self._target}"


def _library(code: StoredCode) -> ctypes.CDLL:
    if reason := processor.mismatch(code.details["architecture"], code.details["features"]):
        raise UnsupportedError(f"built for {code.target}: {reason}")
    library = _open(code.content)
    weakref.finalize(library, ctypes.CDLL(None).dlclose, c_void_p(library._handle)).atexit = False
    # Under an emulator, the kernel describes another processor than the one that will run.
    missing = ctypes.CFUNCTYPE(c_char_p)(("pullback_missing_feature", library))()
    if missing is not None:
        raise UnsupportedError(
            f"built for {code.target}: expected a processor with {missing.decode()}, "
            "got one without"
        )
    return library


def _open(content: bytes) -> ctypes.CDLL:
    """Through no file system, which may be read-only or forbid execution."""
    # Not every build of Python has `os.memfd_create`: conda-forge's lacks it.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"pullback", _MFD_CLOEXEC)
    if descriptor < 0:
        cause = os.strerror(ctypes.get_errno())
        raise UnsupportedError(f"this system cannot load its code: memfd_create: {cause}")
    with open(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        # The loader answers a path that it has seen with the library that was there then, and
        # descriptors are reused. So each load spells its path differently.
        detour = f"{next(_loads):b}".replace("0", "/").replace("1", "./")
        try:
            return ctypes.CDLL(f"/proc/self/fd/{detour}{file.fileno()}")
        except OSError as error:
            raise UnsupportedError(f"this system cannot load its code: {error}") from None
