"""`PULLBACK_DUMP=folder` keeps what each pass makes of a program, and how long it takes.

Each compilation gets a new folder in there, whose files are numbered in the order of the passes.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from pullback.ir.errors import FileError

T = TypeVar("T")


class _Dump:
    def __init__(self, parent: Path, title: str) -> None:
        self.times: list[tuple[str, float]] = []
        self.numbers = itertools.count(1)
        with _writing(parent):
            parent.mkdir(parents=True, exist_ok=True)
            # Making the folder claims its number, whatever other processes do.
            for number in itertools.count(len(os.listdir(parent))):
                self.folder = parent / f"{number:03}-{re.sub(r'[^A-Za-z0-9_-]', '-', title)}"
                with contextlib.suppress(FileExistsError):
                    self.folder.mkdir()
                    break


_current: ContextVar[_Dump | None] = ContextVar("dump", default=None)


@contextlib.contextmanager
def compilation(target: str, source: object) -> Iterator[None]:
    parent = os.environ.get("PULLBACK_DUMP")
    dump = _Dump(Path(parent), target) if parent else None
    with _using(dump):
        try:
            if dump is not None:
                write("00-source.txt", str(source))
            yield
        finally:
            if dump is not None:
                rows = [*dump.times, ("all", sum(seconds for _, seconds in dump.times))]
                write("times.txt", "\n".join(f"{x * 1e3:10.1f} ms  {name}" for name, x in rows))


def is_on() -> bool:
    return _current.get() is not None


def run_pass(
    name: str,
    function: Callable[..., T],
    *arguments: Any,
    show: Callable[[T], str] | None = str,
) -> T:
    """`function(*arguments)`. Any passes that it runs in turn count as part of it."""
    dump = _current.get()
    if dump is None:
        return function(*arguments)
    start = time.perf_counter()
    with _using(None):
        result = function(*arguments)
    dump.times.append((name, time.perf_counter() - start))
    if show is not None:
        write(f"{next(dump.numbers):02}-{name}.txt", show(result))
    return result


def write(name: str, text: str) -> None:
    """A file of the present compilation, if that is being dumped."""
    if (dump := _current.get()) is not None:
        with _writing(path := dump.folder / name):
            path.parent.mkdir(exist_ok=True)
            path.write_text(f"{text}\n", encoding="utf-8")


@contextlib.contextmanager
def _using(dump: _Dump | None) -> Iterator[None]:
    token = _current.set(dump)
    try:
        yield
    finally:
        _current.reset(token)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"PULLBACK_DUMP: cannot write: {error.strerror}"
        raise FileError(error.errno, message, os.fspath(path)) from error
