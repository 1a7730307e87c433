"""What the schedules and the code generator know about a GPU."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass

from pullback.backends.gpu.threads import THREAD
from pullback.ir import DType, Size, sizes
from pullback.ir.kernels import Buffer, Estimator
from pullback.ir.sizes import Name
from pullback.ir.stage import DEFAULTS, Options

LANE, ELEMENT = Name("%lane"), Name("%element")

# Threads for each processor, enough that some are always ready while others wait for memory.
_RESIDENT_THREADS = 1024

# The model of a GPU with tensor cores. Its unit of time is a cycle of one processor, which in each
# can take so many bytes:
MMA_BYTES = 2048  # of left factors, one for each multiply-add
SHARED_BYTES = 128
CACHE_BYTES = 32  # from the cache that all share
LAUNCH_TIME = 4000


@dataclass(frozen=True)
class Fragment:
    """A matrix in a warp's registers: where the `ELEMENT`-th of a `LANE`'s `count` lies in it."""

    count: int
    row: Size
    column: Size

    def at(self, lane: Size, element: Size) -> tuple[Size, Size]:
        values = {LANE: lane, ELEMENT: element}
        return sizes.substitute(self.row, values), sizes.substitute(self.column, values)


@dataclass(frozen=True)
class Mma:
    """An instruction with which a warp adds `left` × `right`ᵀ to `sums`, which are float32."""

    name: str
    dtype: DType
    """Of the operands in memory. float32 is rounded to TF32."""
    opcode: str
    rows: int
    columns: int
    terms: int
    left: Fragment
    right: Fragment
    sums: Fragment

    @property
    def function(self) -> str:
        return f"mma_{self.name}"

    @property
    def has_sums_like_left(self) -> bool:
        """Whether sums that lie side by side are in the very lanes that need them as `left`."""
        lane, count = LANE.size, self.sums.count
        places = ((self.sums.at(lane, i % count), i // count) for i in range(self.left.count))
        joined = [(row, column + number * self.columns) for (row, column), number in places]
        return joined == [self.left.at(lane, i) for i in range(self.left.count)]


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
    casts: tuple[str, ...] = ()
    """Functions of the prelude such as `float16_from_float32`. Other casts work on the bits."""
    mmas: tuple[Mma, ...] = ()
    """The tensor cores. With any, the prelude also defines what feeds them, as CUDA's does, and the
    backend aligns temporaries, constants and `LaunchList.aligned` to 16 bytes."""

    @property
    def capacity(self) -> int:
        """How many threads keep it busy."""
        return self.processors * _RESIDENT_THREADS


class Context(Estimator):
    """All that a schedule may depend on besides its kernel."""

    def __init__(
        self, gpu: Gpu, typical_sizes: Mapping[str, int], options: Options = DEFAULTS
    ) -> None:
        super().__init__(typical_sizes)
        self.gpu, self.options = gpu, options
        self.unaligned: frozenset[Buffer] = frozenset()
        """The views that may start within a chunk of 16 bytes."""
        self.threads = gpu.threads
        self.thread = Name(THREAD, gpu.threads).size
        """This thread's number within its block."""

    def mma(self, dtype: DType) -> Mma | None:
        return next((mma for mma in self.gpu.mmas if mma.dtype == dtype), None)

    def with_threads(self, threads: int) -> Context:
        other = copy.copy(self)
        other.threads, other.thread = threads, Name(THREAD, threads).size
        return other

    def with_unaligned(self, views: frozenset[Buffer]) -> Context:
        other = copy.copy(self)
        other.unaligned = views
        return other
