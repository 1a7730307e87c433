"""Writing a file so that it is either replaced whole, or left as it was."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from pathlib import Path

from pullback.ir.errors import FileError


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    try:
        # Write through a symbolic link, as `open` would.
        _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise FileError(error.errno, f"cannot write: {error.strerror}", os.fspath(path)) from error


def _replace(target: Path, data: bytes) -> None:
    # Renaming asks only the folder's permission, and would just as well replace a device.
    if target.exists() and not target.is_file():
        code = errno.EISDIR if target.is_dir() else errno.EINVAL
        raise OSError(code, "expected a regular file or a new name")
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    draft = target.with_name(f".pullback-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
