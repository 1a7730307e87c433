"""Fetch or build the object files that a stage is linked from.

LLVM works on a pool of threads, without the interpreter's lock, while the calling thread goes on
to schedule and spell out the next kernels. The pool does nothing else, since each return to Python
would have it wait for that lock.
"""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from pullback.backends import cache
from pullback.backends.common.progress import tracked
from pullback.backends.cpu.launches import GENERATOR, Code
from pullback.backends.cpu.machine import Machine
from pullback.backends.runtime import threads
from pullback.ir import dump

if TYPE_CHECKING:
    from pullback.backends.tir.llvm import Module

_MOST_WORKERS = 8


class Objects(contextlib.ExitStack):
    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self._machine = machine
        self._started: dict[str, bytes | Future[Path]] = {}
        self._pool: ThreadPoolExecutor | None = None

    def start(self, code: Code) -> None:
        if self._is_missing(code.key):
            self._submit(code.key, self._module(code).write_object)

    def finish(self, kernels: Sequence[Code], sources: Sequence[str]) -> list[bytes]:
        """The objects of the kernels, and of some sources in LLVM's language."""
        for code in kernels:
            self.start(code)
        keys = [*(code.key for code in kernels), *map(self._start_source, sources)]
        return tracked(map(self._result, keys), len(keys))

    def dump(self, kernels: Sequence[Code]) -> None:
        """Optimised LLVM IR and assembly, built anew: the cache holds only objects."""
        for code in kernels:
            for form, text in self._module(code).listings().items():
                dump.write(f"code/{code.symbol}.{form}", text)

    def _module(self, code: Code) -> Module:
        # Importing TVM takes a while, which a warm cache need not spend.
        from pullback.backends.cpu.codegen.functions import kernel_module

        return kernel_module(code.symbol, code.emitted, list(code.parameters), self._machine)

    def _start_source(self, text: str) -> str:
        if self._is_missing(key := cache.code_key(GENERATOR, self._machine, text)):
            from pullback.backends.tir.llvm import assemble

            self._submit(key, functools.partial(assemble, text, self._machine.for_llvm))
        return key

    def _is_missing(self, key: str) -> bool:
        if key not in self._started and (found := cache.read(key)) is not None:
            self._started[key] = found
        return key not in self._started

    def _submit(self, key: str, write: Callable[[Path], Path]) -> None:
        if self._pool is None:
            self._folder = self.enter_context(tempfile.TemporaryDirectory(prefix="pullback-"))
            self._pool = ThreadPoolExecutor(min(threads.thread_count(), _MOST_WORKERS))
            self.callback(self._pool.shutdown, cancel_futures=True)
        self._started[key] = self._pool.submit(write, Path(self._folder, f"{key}.o"))

    def _result(self, key: str) -> bytes:
        found = self._started[key]
        if isinstance(found, Future):
            cache.write(key, found := found.result().read_bytes())
        return found
