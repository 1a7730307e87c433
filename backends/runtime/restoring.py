"""From stored code to an executable. The start of the code's target names its loader.

Another distribution adds one through an entry point, which should need neither torch nor TVM:

    [project.entry-points."pullback.loaders"]
    opencl = "pullback_opencl:restore"
"""

from __future__ import annotations

import importlib.metadata
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any, cast

from pullback.backends.contract import Executable, StoredCode
from pullback.ir.errors import PullbackError, UnsupportedError

ENTRY_POINTS = "pullback.loaders"

_BUILT_IN = {
    "cpu": "pullback.backends.runtime.native:LibraryStage",
    "cuda": "pullback.backends.cuda.launcher:RestoredStage",
    "calls": "pullback.backends.runtime.linked:LinkedStage.restored",
    "loop": "pullback.backends.runtime.pieces:SteppedLoop.restored",
    "pieces": "pullback.backends.runtime.pieces:Pipeline.restored",
}


def restore(code: StoredCode) -> Executable:
    name = code.target.partition(":")[0]
    if name in _BUILT_IN:
        return cast(Executable, pkgutil.resolve_name(_BUILT_IN[name])(code))
    found = next(iter(importlib.metadata.entry_points(group=ENTRY_POINTS, name=name)), None)
    if found is None:
        raise UnsupportedError(
            f"built for {code.target}: expected a plug-in with the entry point {name} in "
            f"{ENTRY_POINTS}, got none; install the one that saved this"
        )
    try:
        return cast(Executable, found.load()(code))
    except PullbackError:
        raise
    except Exception as error:  # Another release of a plug-in may raise anything.
        release = f"{found.dist.name} {found.dist.version}" if found.dist else found.value
        raise UnsupportedError(
            f"built for {code.target}: {release} cannot load it: {error!r}; "
            "install the release that saved this"
        ) from error


def stored_parts(
    loader: str, parts: Sequence[Executable], details: Mapping[str, Any]
) -> StoredCode:
    """For an executable that is made of others."""
    codes = [part.stored() for part in parts]
    listed = [{"target": x.target, "details": x.details, "length": len(x.content)} for x in codes]
    content = b"".join(x.content for x in codes)
    return StoredCode(f"{loader}:{codes[0].target}", {**details, "parts": listed}, content)


def restored_parts(code: StoredCode) -> list[Executable]:
    parts, start = [], 0
    for part in code.details["parts"]:
        content = code.content[start : (start := start + part["length"])]
        parts.append(restore(StoredCode(part["target"], part["details"], content)))
    return parts
