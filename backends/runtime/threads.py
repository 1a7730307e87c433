"""Run a native function on all cores.

A second pool beside torch's would fight it for the cores, since idle workers spin. So where torch
is loaded, its OpenMP threads do the work, and `torch.set_num_threads` applies.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pullback.backends.runtime import cores
from pullback.backends.runtime.interrupts import Uninterrupted

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_entry_at = functools.lru_cache(maxsize=1024)(_Entry)
_forks: list[None] = []
if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=lambda: _forks.append(None))


def thread_count() -> int:
    if _forks:
        # A fork has none of its parent's workers, and would wait for them forever.
        return 1
    if (torch := sys.modules.get("torch")) is not None:
        return _within_quota(torch.get_num_threads())
    return _asked_for("OMP_NUM_THREADS") or cores.usable_cores()


@functools.cache
def _within_quota(count: int) -> int:
    """torch starts with a thread for each core, whatever the quota. Any other count was chosen."""
    quota = cores.cpu_quota()
    if quota is None or _asked_for("OMP_NUM_THREADS") or _asked_for("MKL_NUM_THREADS"):
        return count
    return min(count, quota) if count in cores.counts_of_all_cores() else count


def _asked_for(variable: str) -> int | None:
    # OpenMP takes a list, with a count for each level of nesting.
    text = os.environ.get(variable, "").partition(",")[0].strip()
    return max(int(text), 1) if text.isdecimal() else None


def run_on_threads(function: int, argument: int, threads: int) -> None:
    """Call `function(argument)` on up to `threads` threads, and wait for all of them."""
    if threads == 1:
        _entry_at(function)(argument)
    elif (torch := sys.modules.get("torch")) is not None and (parallel := _openmp(torch)):
        parallel(function, argument, threads, 0)
    else:
        with Uninterrupted():  # No handler may run while the helpers write.
            helpers = [
                _pool(threads - 1).submit(_entry_at(function), argument) for _ in range(threads - 1)
            ]
            _entry_at(function)(argument)
            for helper in helpers:
                if not helper.cancel():
                    helper.result()


def openmp() -> int | None:
    """The address of torch's `GOMP_parallel`, for native code that starts its own teams."""
    parallel: Any = (torch := sys.modules.get("torch")) and _openmp(torch)
    return ctypes.cast(parallel, ctypes.c_void_p).value if parallel else None


@functools.cache
def _openmp(torch: Any) -> Callable[[int, int, int, int], None] | None:
    """Looked up through torch's own library, which finds the very OpenMP that it is linked to."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
    return parallel


@functools.cache
def _pool(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, thread_name_prefix="pullback")
