"""Compiled code on disk. A missing, damaged or read-only cache costs only time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import pullback.backends
import pullback.ir

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("PULLBACK_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pullback")


def cache_key(*parts: object) -> str:
    return hashlib.sha256(repr((_toolchain(), parts)).encode()).hexdigest()


@functools.cache
def _toolchain() -> str:
    """A digest of everything between a kernel and its code, so that no stale entry is ever used."""
    digest = hashlib.sha256(importlib.metadata.version("apache-tvm").encode())
    for package in (pullback.ir, pullback.backends):
        for path in sorted(Path(package.__path__[0]).rglob("*")):
            if path.suffix in (".py", ".ll"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The entry for `key`, a hex digest. It is built and stored unless a sound one exists."""
    path = directory() / "kernels" / key
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_CHECKSUM_BYTES] == _checksum(key, entry[_CHECKSUM_BYTES:]):
            return entry[_CHECKSUM_BYTES:]
    content = build()
    with contextlib.suppress(OSError):
        _write_atomically(path, _checksum(key, content) + content)
    return content


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _write_atomically(path: Path, content: bytes) -> None:
    # Entries are native code, so nobody else may write here.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)
