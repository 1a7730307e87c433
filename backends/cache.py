"""Compiled code on disk. A missing, damaged or read-only cache costs only time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path

import pullback.ir
from pullback.backends.runtime.stamps import is_plain_file
from pullback.backends.runtime.workspace import round_up
from pullback.ir.errors import ArgumentError

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_BLOCK = 4096
_DRAFT_SUFFIX = re.compile(r"\.[0-9a-f]{16}$")
_DEFAULT_MEGABYTES = 1024

_room: dict[Path, int] = {}
"""The bytes that this process may add to a folder before it trims that again."""


def directory() -> Path:
    if chosen := os.environ.get("PULLBACK_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pullback")


def most_bytes() -> int:
    text = os.environ.get("PULLBACK_CACHE_MEGABYTES") or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise ArgumentError(f"PULLBACK_CACHE_MEGABYTES: expected a whole number, got {text!r}")
    return int(text) << 20


def cache_key(*parts: object) -> str:
    """For what may depend on any of the backends' sources."""
    return code_key((".",), *parts)


def code_key(sources: tuple[str, ...], *parts: object) -> str:
    """For what depends only on TVM, on `ir`, and on these files and folders within `backends`."""
    return hashlib.sha256(repr((_toolchain(sources), parts)).encode()).hexdigest()


@functools.cache
def _toolchain(sources: tuple[str, ...]) -> str:
    digest = hashlib.sha256(importlib.metadata.version("apache-tvm").encode())
    for root in [Path(pullback.ir.__path__[0]), *(Path(__file__).parent / x for x in sources)]:
        for path in sorted(root.rglob("*")) if root.is_dir() else [root]:
            if path.suffix in (".py", ".ll", ".h", ".cc"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The entry for `key`, a hex digest. It is built and stored unless a sound one exists."""
    content = read(key)
    if content is None:
        write(key, content := build())
    return content


def read(key: str) -> bytes | None:
    path = directory() / "kernels" / key
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    content = entry[len(_mark(key)) + _CHECKSUM_BYTES :]
    if not entry.startswith(_header(key, content)):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # marks it as used
    return content


def write(key: str, content: bytes) -> None:
    folder, most = directory() / "kernels", most_bytes()
    if len(content) > most // 8:
        return  # It would push out too much else.
    with contextlib.suppress(OSError):
        # A power cut can leave an entry empty, or with only part of its mark.
        if os.path.lexists(folder / key) and not _mark(key).startswith(_start(folder / key, key)):
            return
        _write_atomically(folder / key, entry := _header(key, content) + content)
        # Looking at every entry is slow, so a process does it at its first write, and now and then.
        _room[folder] = _room.get(folder, 0) - _on_disk(len(entry))
        if _room[folder] < 0:
            _room[folder] = most // 8
            _trim(folder, most - most // 8)


def _trim(folder: Path, most: int) -> None:
    """Remove what was used longest ago, drafts of processes that were killed included."""
    found = []
    for entry in os.scandir(folder):
        with contextlib.suppress(OSError):
            status = entry.stat(follow_symlinks=False)
            found.append((status.st_mtime_ns, _on_disk(status.st_size), entry.name))
    if sum(length for _, length, _ in found) <= most:
        return
    # Only opening a file tells whose it is. Making some room puts off the next time.
    room = most - most // 8
    for _, length, name in sorted(found, reverse=True):
        key = _DRAFT_SUFFIX.sub("", name)
        with contextlib.suppress(OSError):
            if _start(folder / name, key) == _mark(key):
                room -= length
                if room < 0:
                    os.unlink(folder / name)


def _mark(key: str) -> bytes:
    """What starts an entry. The folder may hold others' files too, under any name."""
    return b"pullback's cache entry %b\n" % os.fsencode(key)


def _start(path: Path, key: str) -> bytes:
    """What the file has in place of the mark."""
    if not is_plain_file(path):
        raise FileExistsError(path)
    with path.open("rb", buffering=0) as file:
        return file.read(len(_mark(key)))


def _on_disk(length: int) -> int:
    return round_up(length, _BLOCK)


def _header(key: str, content: bytes) -> bytes:
    return _mark(key) + hashlib.sha256(content).digest()


def _write_atomically(path: Path, content: bytes) -> None:
    # Entries are native code, so nobody else may write here.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_suffix(f".{secrets.token_hex(8)}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
