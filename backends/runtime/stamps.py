"""Telling a file that pullback wrote, and that is unchanged since, from any other.

A file whose name pullback derived ends in a stamp: a line with the SHA-256 of all before it. To C
that is a comment, and loaders of libraries and of ONNX's external data never read so far.
"""

from __future__ import annotations

import errno
import hashlib
import os
from pathlib import Path

from pullback.ir.errors import FileError

_STAMP = b"// Written by pullback. SHA-256 of the above: %b\n"
_LENGTH = len(_STAMP % bytes(64))
_CHUNK = 1 << 20


def add_stamp(path: Path) -> None:
    stamp = _STAMP % digest_of(path)
    with path.open("ab") as file:
        file.write(stamp)


def is_stamped(path: Path) -> bool:
    if not is_plain_file(path) or (length := path.stat().st_size - _LENGTH) < 0:
        return False
    with path.open("rb") as file:
        file.seek(length)
        end = file.read()
    return end.startswith(_STAMP.partition(b"%")[0]) and end == _STAMP % digest_of(path, length)


def is_plain_file(path: Path) -> bool:
    """pullback makes no links, so one is always somebody else's."""
    return path.is_file() and not path.is_symlink()


def digest_of(path: Path, length: int | None = None) -> bytes:
    """The SHA-256 of the file or of its start, in hexadecimal."""
    digest, length = hashlib.sha256(), path.stat().st_size if length is None else length
    with path.open("rb") as file:
        for start in range(0, length, _CHUNK):
            digest.update(file.read(min(_CHUNK, length - start)))
    return digest.hexdigest().encode()


def require_stamped_or_new(path: Path) -> None:
    if os.path.lexists(path) and not is_stamped(path):
        raise not_ours(path)


def not_ours(path: Path) -> FileError:
    return FileError(
        errno.EEXIST,
        "will not replace a file that pullback did not write, or that has changed since; "
        "move it, or choose another output",
        os.fspath(path),
    )
