"""What the schedules and the code generator know about a GPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from pullback.backends.gpu.threads import THREAD
from pullback.ir.kernels import Estimator
from pullback.ir.sizes import Name

# Threads for each processor, enough that some are always ready while others wait for memory.
_RESIDENT_THREADS = 1024


@dataclass(frozen=True)
class Gpu:
    target: Mapping[str, str]
    """TVM's target, which selects the language."""
    prelude: str
    """Source that precedes every kernel. It defines `float32_from_bits` and `float64_from_bits`,
    the `atomics`, and `shuffle_down(value, distance)` unless `warp` is 1."""
    processors: int
    threads: int = 256
    """In a block: 256 or 64."""
    shared_bytes: int = 48 << 10
    warp: int = 1
    """How many neighbouring threads can read each other's registers."""
    atomics: tuple[str, ...] = ()
    """Functions such as `atomic_add_float32(address, value)` or `atomic_maximum_int32`. Without
    `atomic_store`, threads that write one value to one element use plain stores."""
    cache_bytes: int = 4 << 20
    """Of the cache that all processors share."""

    @property
    def capacity(self) -> int:
        """How many threads keep it busy."""
        return self.processors * _RESIDENT_THREADS


class Context(Estimator):
    """All that a schedule may depend on besides its kernel."""

    def __init__(self, gpu: Gpu, typical_sizes: Mapping[str, int]) -> None:
        super().__init__(typical_sizes)
        self.gpu = gpu
        self.threads = gpu.threads
        self.thread = Name(THREAD, gpu.threads).size
        """This thread's number within its block."""
