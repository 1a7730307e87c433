"""Measuring in a process of its own."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import re
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
# With these, the allocator keeps its memory, and page faults do not decide a contest.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "16000000000"}


class Process(contextlib.AbstractContextManager):
    """Runs functions of this package under any Python, and so with that Python's pullback."""

    def __init__(self, python: str = sys.executable, **environment: str) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        # The settings for timing keep freed memory resident.
        inherited = {key: x for key, x in os.environ.items() if not key.startswith("MALLOC_")}
        code = (
            f"import sys; sys.path[0] = {str(ROOT)!r}; "
            f"from benchmarks.isolation import serve; serve({theirs.fileno()})"
        )
        with theirs:
            self._child = subprocess.Popen(
                [python, "-c", code], env=inherited | environment, pass_fds=[theirs.fileno()]
            )

    def submit(self, function: Callable[..., Any], *arguments: object) -> None:
        self._connection.send((function, arguments))

    def result(self) -> Any:
        """An exception ends the process, which prints its traceback."""
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._child.wait()
            raise ChildProcessError(f"{self._child.args[0]} ended with status {status}") from None

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        self.submit(function, *arguments)
        return self.result()

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error:
            self._child.kill()
        self._connection.close()
        self._child.wait()


def serve(descriptor: int) -> None:
    parent = Connection(descriptor)
    while True:
        try:
            function, arguments = parent.recv()
        except EOFError:
            return
        parent.send(function(*arguments))


def in_a_new_process(function: Callable[..., Any], *arguments: object, **environment: str) -> Any:
    with Process(**environment) as process:
        return process.call(function, *arguments)


def resident_megabytes(field: str = "VmRSS") -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024 / 1e6
