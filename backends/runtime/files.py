"""Writing a model so that its files are either replaced whole, or left as they were."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from pullback.ir.errors import FileError, PullbackError

AnyPath: TypeAlias = str | os.PathLike[str]


@contextlib.contextmanager
def drafting(path: AnyPath) -> Iterator[Path]:
    """A path in a private folder. Unless the block raises, what it wrote there replaces `path`.

    Files beside the draft, such as external data, move too.
    """
    try:
        # Write through a symbolic link, as `open` would.
        target = Path(os.path.realpath(path))
        _require_replaceable(target)
        with tempfile.TemporaryDirectory(prefix=".pullback-", dir=target.parent) as folder:
            yield Path(folder, target.name)
            # The model goes last, so that it never names data that is not there yet.
            drafts = sorted(Path(folder).iterdir(), key=lambda file: file.name == target.name)
            for draft in drafts:
                _prepare(draft, target.with_name(draft.name))
            for draft in drafts:
                os.replace(draft, target.with_name(draft.name))
        # So that the new name outlasts a power cut. Not every file system can promise that.
        with contextlib.suppress(OSError):
            _flush(target.parent)
    except PullbackError:
        raise
    except OSError as error:
        raise FileError(error.errno, f"cannot write: {error.strerror}", os.fspath(path)) from error


def _require_replaceable(target: Path) -> None:
    # Renaming asks only the folder's permission, and would just as well replace a device.
    if target.exists() and not target.is_file():
        code = errno.EISDIR if target.is_dir() else errno.EINVAL
        raise OSError(code, "expected a regular file or a new name")
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def _prepare(draft: Path, target: Path) -> None:
    _require_replaceable(target)
    _flush(draft)
    if target.exists():
        shutil.copymode(target, draft)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
