"""A cpu stage together with the libraries that it calls. cpu/calls.ll is the native side.

The stage takes one more address, that of its `links`, and the number of threads as one more size.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from ctypes import POINTER, c_uint, c_void_p
from typing import Any, Self

from pullback.backends.contract import Executable, NativeCall, StoredCode
from pullback.backends.runtime import threads
from pullback.backends.runtime.calls import Memo
from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.backends.runtime.restoring import restored_parts, stored_parts
from pullback.backends.runtime.workspace import Workspace
from pullback.ir.errors import LibraryError

# The words of the links: a message, once something has failed; the latest callee; a function like
# GOMP_parallel; the libraries' scratch memory; and from there each callee's function and context.
FAILURE, LATEST, PARALLEL, SCRATCH, CALLEES = range(5)

_Callee = ctypes.CFUNCTYPE(c_void_p, c_void_p, POINTER(ctypes.c_size_t), c_void_p)
_Parallel = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_uint, c_uint)
_RAISED = 1
"""In place of a message."""


class LinkedStage(Executable):
    is_atomic = True

    def __init__(
        self, stage: Executable, callees: Sequence[Executable], arities: Sequence[int]
    ) -> None:
        """`arities` has the number of addresses that each callee takes."""
        self._stage, self._callees, self._arities = stage, callees, arities
        self._own = _ThreadState()

    def run(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        own, count = self._own, threads.thread_count()
        links = own.links.get(key := (*sizes, count)) or own.links.remember(
            key, _Links(self._callees, self._arities, [*sizes], count)
        )
        words, scratch = links.words, own.scratch.take(links.scratch_bytes, self)
        words[FAILURE], words[SCRATCH] = 0, scratch.address
        # An exception from a signal's handler could not pass through the native code.
        with Uninterrupted() if links.callbacks else nullcontext():
            self._stage.run([*addresses, ctypes.addressof(words)], key)
            if words[FAILURE] == _RAISED:
                raise links.errors.pop()
            if words[FAILURE]:
                summary = self._callees[words[LATEST]].explain().partition("\n")[0]
                message = ctypes.string_at(words[FAILURE]).decode(errors="replace")
                raise LibraryError(f"{summary}: {message}")
        own.scratch.give_back(scratch, links.scratch_bytes, self)

    def refresh(self) -> None:
        self._stage.refresh()

    def explain(self) -> str:
        return self._stage.explain()

    def stored(self) -> StoredCode:
        return stored_parts("calls", [self._stage, *self._callees], {"arities": self._arities})

    @classmethod
    def restored(cls, code: StoredCode) -> Self:
        stage, *callees = restored_parts(code)
        return cls(stage, callees, code.details["arities"])


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.links: Memo[_Links] = Memo()
        self.scratch = Workspace()


class _Links:
    """For one thread, at given sizes. A callee without a native function is called in Python."""

    def __init__(
        self, callees: Sequence[Executable], arities: Sequence[int], sizes: list[int], count: int
    ) -> None:
        self.words = (ctypes.c_size_t * (CALLEES + 2 * len(callees)))()
        self.callbacks: list[object] = []
        self.errors: list[BaseException] = []
        self._natives = natives = [callee.native(sizes, count) for callee in callees]
        """They keep their contexts alive."""
        self.scratch_bytes = max((x.scratch_bytes for x in natives if x), default=0)
        for i, (callee, arity, native) in enumerate(zip(callees, arities, natives, strict=True)):
            if native is None:
                native = NativeCall(self._callback(_Callee, _in_python(callee, arity, sizes)), 0)
            self.words[CALLEES + 2 * i] = native.function
            self.words[CALLEES + 2 * i + 1] = native.context
        if count > 1:
            # Idle workers spin, so a second pool beside the library's would take its cores.
            pool = next((x.parallel for x in natives if x and x.parallel), None) or threads.openmp()
            self.words[PARALLEL] = pool or self._callback(_Parallel, _on_own_pool)

    def _callback(self, prototype: Any, function: Callable[..., None]) -> int:
        words, errors = self.words, self.errors

        def guarded(*arguments: Any) -> None:
            try:
                function(*arguments)
            except BaseException as error:
                words[FAILURE] = _RAISED
                errors.append(error)

        self.callbacks.append(callback := prototype(guarded))
        return ctypes.cast(callback, c_void_p).value or 0


def _in_python(callee: Executable, arity: int, sizes: Sequence[int]) -> Callable[..., None]:
    def call(context: int, addresses: Any, scratch: int) -> None:
        callee.run(addresses[:arity], sizes)

    return call


def _on_own_pool(function: int, argument: int, count: int, flags: int) -> None:
    threads.run_on_threads(function, argument, count)
