"""The `.pbk` file. Reading one runs none of its code, and a checksum covers all but its constants.

magic | version | manifest's length | manifest's SHA-256 | manifest | section | section | …
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import json
import os
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import safetensors

from pullback.backends.contract import StoredCode
from pullback.backends.runtime.consistency import require_consistent
from pullback.backends.runtime.damage import stranger
from pullback.backends.runtime.encoding import INTERFACE, decode_interface, encode_interface
from pullback.backends.runtime.files import AnyPath, drafting
from pullback.backends.runtime.forms import require_form
from pullback.backends.runtime.interface import ENTRY_POINTS, STAGES, Interface
from pullback.backends.runtime.tensor_files import packed, unpacked
from pullback.ir import Array
from pullback.ir.errors import FileError, LimitError, UnsupportedError
from pullback.ir.types import BFLOAT16

MAGIC = b"\x89PBK\r\n\x1a\n"
VERSION = 3
_HEADER = struct.Struct("<8sII32s")
_OUTDATED = "the file has only the update, since an earlier pullback wrote it; save the step again"
_STAGE = {"interface": INTERFACE, "code": {"target": str, "details": dict, "section?": str}}
_MANIFEST = {
    **_STAGE,
    "stages?": {str: _STAGE},
    "absent?": {str: str},
    "report": str,
    "sections": [{"name": str, "length": int, "sha256": str}],
}
_FAULTS = AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError


@dataclass(frozen=True)
class Stage:
    interface: Interface
    code: StoredCode


@dataclass(frozen=True)
class Bundle:
    stages: Mapping[str, Stage]
    """`run`, and for a step those of its other entry points."""
    state: Mapping[str, Array]
    """The value of each port that is stored. `run` has them all."""
    report: str
    """The kernels of `run`, their schedules and the memory, for people to read."""
    absent: Mapping[str, str]
    """Why a step lacks each entry point that it does."""

    @property
    def interface(self) -> Interface:
        return self.stages["run"].interface

    @property
    def code(self) -> StoredCode:
        return self.stages["run"].code


def write_bundle(path: AnyPath, bundle: Bundle) -> None:
    sections: dict[bytes, str] = {}
    stages = {}
    for name, stage in bundle.stages.items():
        code = stage.code
        section = sections.setdefault(code.content, f"code of {name}" if sections else "code")
        stages[name] = {
            "interface": encode_interface(stage.interface),
            "code": {"target": code.target, "details": code.details, "section": section},
        }
    manifest = {
        **stages.pop("run"),
        "stages": stages,
        "absent": bundle.absent,
        "report": bundle.report,
        "writer": f"pullback {_release()}",
    }
    contents = {name: content for content, name in sections.items()}
    write_sections(path, manifest, {**contents, "state": packed(bundle.state)})


def read_bundle(path: AnyPath) -> Bundle:
    with blaming(path):
        manifest, sections = read_sections(path)
        require_form([*manifest.get("stages", ())], [STAGES[1:]], "manifest.stages")
        stages, shared = {}, dict[object, Any]()
        for name, x in {"run": manifest, **manifest.get("stages", {})}.items():
            _require_dtypes(x["interface"])
            content = sections[x["code"].get("section", "code")]
            code = StoredCode(x["code"]["target"], x["code"]["details"], content, shared)
            stages[name] = Stage(decode_interface(x["interface"]), code)
        state, interface = unpacked(sections["state"]), stages["run"].interface
        require_consistent({name: x.interface for name, x in stages.items()}, state)
        outdated = dict.fromkeys(ENTRY_POINTS[1:] if interface.kind == "step" else (), _OUTDATED)
        return Bundle(stages, state, manifest["report"], manifest.get("absent", outdated))


@contextlib.contextmanager
def blaming(path: AnyPath) -> Iterator[None]:
    """An error in the block, which takes in what the file holds, is the file's fault."""
    try:
        yield
    except (*_FAULTS, LimitError, safetensors.SafetensorError) as error:
        cause = f"found no {error}" if isinstance(error, KeyError) else str(error)
        raise FileError(f"{path}: malformed, though its checksums match: {cause:.500}") from None
    except UnsupportedError as error:
        raise UnsupportedError(f"{path}: {error}") from None


def _require_dtypes(interface: Mapping[str, Any]) -> None:
    names = {x["dtype"] for x in (*interface["ports"], *interface["alarms"])}
    if "bfloat16" in names and BFLOAT16.name != "bfloat16":
        raise UnsupportedError("numpy needs the package ml_dtypes for its bfloat16")


def write_sections(
    path: AnyPath, manifest: Mapping[str, Any], sections: Mapping[str, bytes]
) -> None:
    contents = [
        {"name": name, "length": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        for name, content in sections.items()
    ]
    text = json.dumps({**manifest, "sections": contents}).encode()
    header = _HEADER.pack(MAGIC, VERSION, len(text), hashlib.sha256(text).digest())
    with drafting(path) as draft, draft.open("wb") as file:
        file.writelines([header, text, *sections.values()])


def read_sections(path: AnyPath) -> tuple[dict[str, Any], dict[str, bytes]]:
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
    require_form(manifest, _MANIFEST, "manifest")
    sections = {x["name"]: take(x["name"], x["length"], x["sha256"]) for x in manifest["sections"]}
    if file.tell() != size:
        raise FileError(f"altered or damaged: expected {file.tell()} bytes, got {size}")
    return manifest, sections


def _release() -> str:
    try:
        return importlib.metadata.version("pullback")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
