"""Saying what is wrong with a file that is not what it should be."""

from __future__ import annotations

import contextlib
import os
import zipfile
from collections.abc import Iterator
from typing import BinaryIO

from pullback.ir.errors import FileError, PullbackError

_ZIP_START = b"PK"
LFS_START = b"version https://git-lfs"
_CHUNK = 1 << 20


def stranger(file: BinaryIO) -> str:
    """What a file of another format is, to follow "got"."""
    file.seek(0)
    start = file.read(len(LFS_START))
    if start == LFS_START:
        return "a Git LFS pointer; fetch the file with `git lfs pull`"
    return f"one that starts with {start[:8]!r}" if start else "an empty file"


@contextlib.contextmanager
def reading_zip(path: str | os.PathLike[str], expected: str) -> Iterator[BinaryIO]:
    """The file, if its checksums match. A library's error in the block is the file's fault."""
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(path, "rb"))
        except OSError as error:
            raise FileError(f"cannot read the file: {error.strerror}") from error
        if fault := _zip_fault(file):
            raise FileError(f"expected {expected}, got {fault}")
        file.seek(0)
        try:
            yield file
        except PullbackError:
            raise
        except Exception as error:  # numpy and torch raise whatever they run into
            raise FileError(
                f"expected {expected}, got a zip file that is not one: {_cause(error)}"
            ) from error


def _zip_fault(file: BinaryIO) -> str | None:
    """torch never compares the checksums, and numpy only where a member's header is right."""
    try:
        if file.read(len(_ZIP_START)) != _ZIP_START:
            return stranger(file)
        with zipfile.ZipFile(file) as archive:
            if min((info.header_offset for info in archive.infolist()), default=0):
                # It lacks its own end, and Python has found that of a zip file within it.
                return "a truncated one"
            # torch can be told to write no checksums, and then writes zeros.
            for info in (info for info in archive.infolist() if info.CRC):
                with archive.open(info) as member:
                    while member.read(_CHUNK):
                        pass
    except Exception as error:  # each decompressor has errors of its own
        return f"a truncated or damaged one: {_cause(error)}"
    return None


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
