"""The bytes of a `.pbk` file. A checksum covers each of them, or else it is a constant.

magic | version | manifest's length | manifest's SHA-256 | manifest | section | section | …
"""

from __future__ import annotations

import hashlib
import json
import os
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO

from pullback.backends.runtime.damage import stranger
from pullback.backends.runtime.files import AnyPath, drafting
from pullback.ir.errors import FileError

MAGIC = b"\x89PBK\r\n\x1a\n"
VERSION = 1
_HEADER = struct.Struct("<8sII32s")


def write(path: AnyPath, manifest: Mapping[str, Any], sections: Mapping[str, bytes]) -> None:
    contents = [
        {"name": name, "length": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        for name, content in sections.items()
    ]
    text = json.dumps({**manifest, "sections": contents}).encode()
    header = _HEADER.pack(MAGIC, VERSION, len(text), hashlib.sha256(text).digest())
    with drafting(path) as draft, draft.open("wb") as file:
        file.writelines([header, text, *sections.values()])


def read(path: AnyPath) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest and the sections, if all of the file is as it was written."""
    try:
        with open(path, "rb") as file:
            return _read(file)
    except FileError as error:
        raise FileError(f"{path}: {error}") from None
    except OSError as error:
        raise FileError(error.errno, f"cannot read: {error.strerror}", os.fspath(path)) from None


def _read(file: BinaryIO) -> tuple[dict[str, Any], dict[str, bytes]]:
    size = os.fstat(file.fileno()).st_size
    start = file.read(len(MAGIC))
    if not MAGIC.startswith(start):
        raise FileError(f"expected a .pbk file, got {stranger(file)}")
    file.seek(0)

    def take(what: str, length: int, sha256: str | None = None) -> bytes:
        if (end := file.tell() + length) > size:
            raise FileError(f"truncated in its {what}: expected {end} bytes or more, got {size}")
        content = file.read(length)
        if sha256 is not None and hashlib.sha256(content).hexdigest() != sha256:
            raise FileError(f"altered or damaged: its {what} does not match its checksum")
        return content

    _, version, length, digest = _HEADER.unpack(take("header", _HEADER.size))
    if not 1 <= version <= VERSION:
        advice = ", which needs a newer pullback" if version > VERSION else ""
        raise FileError(f"expected format version {VERSION}, got version {version}{advice}")
    manifest = json.loads(take("manifest", length, digest.hex()))
    sections = {x["name"]: take(x["name"], x["length"], x["sha256"]) for x in manifest["sections"]}
    if file.tell() != size:
        raise FileError(f"altered or damaged: expected {file.tell()} bytes, got {size}")
    return manifest, sections
