"""Fetch or build the object files that a stage is linked from.

LLVM works on a pool of threads, without the interpreter's lock, while the calling thread goes on
to schedule and spell out the next kernels. The pool does nothing else, since each return to Python
would have it wait for that lock.
"""

from __future__ import annotations

import contextlib
import importlib
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pullback.backends import cache
from pullback.backends.common.progress import tracked
from pullback.backends.cpu.launches import GENERATOR, Code
from pullback.backends.cpu.machine import Machine
from pullback.backends.runtime import threads
from pullback.ir import dump
from pullback.ir.lazy import cached_property

_MOST_WORKERS = 8


class Objects(contextlib.ExitStack):
    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self._machine = machine
        self._started: dict[str, bytes | Future[Path]] = {}

    def start(self, code: Code) -> None:
        self._start(code.key, lambda: self._module(code).write_object)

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

    def _module(self, code: Code) -> Any:
        return _codegen().kernel_module(code.symbol, code.routine, code.size_names, self._machine)

    def _start_source(self, text: str) -> str:
        key = cache.code_key(GENERATOR, self._machine, text)
        self._start(key, lambda: _codegen().assembler(text, self._machine))
        return key

    def _start(self, key: str, prepare: Callable[[], Callable[[Path], Path]]) -> None:
        if key not in self._started:
            found = cache.read(key)
            self._started[key] = found or self._pool.submit(prepare(), self._folder / f"{key}.o")

    def _result(self, key: str) -> bytes:
        found = self._started[key]
        if isinstance(found, Future):
            cache.write(key, found := found.result().read_bytes())
        return found

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="pullback-")))
        pool = ThreadPoolExecutor(min(threads.thread_count(), _MOST_WORKERS), "pullback-llvm")
        self.callback(pool.shutdown, cancel_futures=True)
        return pool


def _codegen() -> Any:
    """Importing TVM takes a second, which a warm cache need not spend."""
    return importlib.import_module("pullback.backends.cpu.codegen.functions")
