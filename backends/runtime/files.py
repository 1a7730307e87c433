"""Writing files so that they are either all replaced whole, or left as they were."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.backends.runtime.stamps import require_stamped_or_new
from pullback.ir.errors import FileError, PullbackError

AnyPath: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class _Move:
    draft: Path
    target: Path
    backup: Path


@dataclass
class _Transaction:
    folders: contextlib.ExitStack
    moves: list[_Move] = field(default_factory=list)


_transaction: ContextVar[_Transaction | None] = ContextVar("transaction", default=None)


@contextlib.contextmanager
def drafting(path: AnyPath) -> Iterator[Path]:
    """A path in a private folder. Unless the block raises, what it wrote there replaces `path`.

    Files beside the draft, such as external data, move too. Nobody chose their names, so they
    replace only files with a stamp.
    """
    with all_or_nothing() as transaction, writing(path):
        target = _target_of(path)
        folder = Path(transaction.folders.enter_context(_folder_beside(target)))
        yield folder / target.name
        beside = sorted(set(os.listdir(folder)) - {target.name})
        for name in beside:
            require_stamped_or_new(target.with_name(name))
        backups = Path(tempfile.mkdtemp(dir=folder))
        # The model goes last, so that it never names data that is not there yet.
        for name in (*beside, target.name):
            move = _Move(folder / name, target.with_name(name), backups / name)
            _prepare(move)
            transaction.moves.append(move)


@contextlib.contextmanager
def all_or_nothing() -> Iterator[_Transaction]:
    """What is drafted in the block replaces its files at the block's end, unless that raises."""
    if (outer := _transaction.get()) is not None:
        yield outer
        return
    # What a signal's handler saves must not join this transaction, which its exit would undo.
    with Uninterrupted(most_presses=0), contextlib.ExitStack() as folders:
        folders.callback(_transaction.reset, _transaction.set(own := _Transaction(folders)))
        yield own
        _commit(own.moves)


def require_writable(path: AnyPath) -> None:
    """Raise now what `drafting` would raise after the work."""
    with writing(path):
        _folder_beside(_target_of(path)).cleanup()


@contextlib.contextmanager
def writing(path: AnyPath) -> Iterator[None]:
    """The system's errors are about `path`, whichever draft they name."""
    try:
        yield
    except PullbackError:
        raise
    except OSError as error:
        raise FileError(error.errno, f"cannot write: {error.strerror}", os.fspath(path)) from error


def _target_of(path: AnyPath) -> Path:
    # Write through a symbolic link, as `open` would.
    _require_replaceable(target := Path(os.path.realpath(path)))
    return target


def _folder_beside(target: Path) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=".pullback-", dir=target.parent)


def _require_replaceable(target: Path) -> None:
    # Renaming asks only the folder's permission, and would just as well replace a device.
    if os.path.lexists(target) and not target.is_file():
        code = errno.EISDIR if target.is_dir() else errno.EINVAL
        raise OSError(code, "expected a regular file or a new name")
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def _prepare(move: _Move) -> None:
    _require_replaceable(move.target)
    # Windows flushes only what is open for writing.
    _flush(move.draft, os.O_RDWR)
    if move.target.exists():
        shutil.copymode(move.target, move.draft)


def _commit(moves: Sequence[_Move]) -> None:
    """The last rename decides. Until then, the files that the others replace are kept."""
    try:
        for move in moves:
            with writing(move.target):
                if move is not moves[-1] and move.target.exists():
                    os.replace(move.target, move.backup)
                os.replace(move.draft, move.target)
    except BaseException:
        if moves[-1].draft.exists():
            _undo(moves)
        raise
    # So that the new names outlast a power cut. Not every file system can promise that.
    for folder in {move.target.parent for move in moves}:
        with contextlib.suppress(OSError):
            _flush(folder, os.O_RDONLY)


def _undo(moves: Sequence[_Move]) -> None:
    for move in moves:
        if move.backup.exists():
            os.replace(move.backup, move.target)
        elif not move.draft.exists():
            move.target.unlink()


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
