"""How many cores this process may keep busy. cpu/aot/c/cores.h does the same for C.

A container sees all of its host's cores, but has a quota of their time. Threads beyond that are
stopped in turn, and the others wait for them at every barrier.
"""

from __future__ import annotations

import functools
import math
import os
import sys
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from pullback.backends.runtime.processor import system_file


def usable_cores() -> int:
    return min(len(_allowed()), cpu_quota() or sys.maxsize)


def counts_of_all_cores() -> set[int]:
    """What a library may mean by all cores: the machine's or the allowed, with or without SMT."""
    counts = set()
    for cpus in (range(os.cpu_count() or 1), _allowed()):
        files = (f"/sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list" for i in cpus)
        counts |= {len(cpus), len(set(map(system_file, files)))}
    return counts


@functools.cache
def cpu_quota(process: str = "/proc/self") -> int | None:
    """The cores that the control groups of a process pay for, rounded up, if any limits it."""
    return min(filter(None, map(_own_quota, _groups(process))), default=None)


def _allowed() -> Collection[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return range(os.cpu_count() or 1)


def _groups(process: str) -> Iterator[PurePosixPath]:
    """The folders of the groups that ration its processor time, and of their ancestors."""
    paths = {}
    for line in system_file(f"{process}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in system_file(f"{process}/mountinfo").split("\n")[:-1]:
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind in paths and (kind == "cgroup2" or "cpu" in options.split(",")):
            # The mount shows the group at `root`. A container's is often its own.
            is_below = paths[kind].is_relative_to(root) and ".." not in paths[kind].parts
            below = paths[kind].relative_to(root) if is_below else PurePosixPath()
            yield from (mount / group for group in (below, *below.parents))


def _own_quota(folder: PurePosixPath) -> int | None:
    # Version 2 has the first file, and version 1 the others. No limit is `max` or -1.
    names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
    match " ".join(system_file(f"{folder}/{name}") for name in names).split():
        case [quota, period] if quota.isdecimal():
            return math.ceil(int(quota) / int(period))
    return None
