"""Whether this processor runs code that was built for a given one."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
from collections.abc import Collection
from pathlib import Path


def mismatch(architecture: str, features: Collection[str]) -> str | None:
    """What is wrong, if anything. Features have the names that Linux gives them."""
    if (platform.system(), platform.machine()) != ("Linux", architecture):
        return f"expected Linux on {architecture}, got {platform.system()} on {platform.machine()}"
    if missing := sorted(set(features) - _features()):
        return f"expected a processor with {', '.join(missing)}, got one without"
    return None


@functools.cache
def _features() -> frozenset[str]:
    # The kernel's flags, not the model's name: a hypervisor may have switched features off.
    return frozenset(system_file("/proc/cpuinfo").split())


def system_file(path: str) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(Path(path).read_bytes())
    return ""
