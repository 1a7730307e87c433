"""Working memory, kept between calls. All stages that one thread calls share it."""

from __future__ import annotations

import threading
import time
import weakref

import numpy as np

from pullback.ir import Array, limits
from pullback.ir.errors import OutOfMemoryError

CACHE_LINE = 64
# Memory is kept unneeded for a second, and one more for this many bytes. To fault its pages in
# again then takes at most a few per cent of the time.
_BYTES_PER_SECOND = 1e8


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def aligned_bytes(length: int) -> Array:
    # One line to align the start, and one so that even the very end can be read.
    try:
        limits.WORKSPACE_BYTES.require(length, "a call's working memory")
        memory = np.empty(length + 2 * CACHE_LINE, np.uint8)
    except MemoryError:
        raise OutOfMemoryError(
            f"expected working memory that this machine can give, got a need for {length:,} bytes; "
            "use a smaller batch"
        ) from None
    return memory[-memory.ctypes.data % CACHE_LINE :][:length]


class Block:
    def __init__(self, length: int, owner: object) -> None:
        memory = aligned_bytes(length)
        self.view, self.address = memory.data, int(memory.ctypes.data)
        self.owner = weakref.ref(owner)
        """The latest stage that needed most of it."""
        self.needed_at = time.monotonic()


class Workspace(threading.local):
    """A call takes a block and gives it back, so one that starts within it gets another.

    A block is freed with its thread or its owner, and once calls have long needed under half of it.
    """

    def __init__(self) -> None:
        self._spare = weakref.WeakKeyDictionary[object, Block]()

    def take(self, length: int, stage: object) -> Block:
        try:
            _, block = self._spare.popitem()
        except KeyError:
            return Block(length, stage)
        if len(block.view) >= length:
            return block
        del block  # frees the old memory first
        return Block(length, stage)

    def give_back(self, block: Block, length: int, stage: object) -> None:
        now, capacity = time.monotonic(), len(block.view)
        if 2 * length >= capacity:
            block.owner, block.needed_at = weakref.ref(stage), now
        is_idle = now - block.needed_at > 1 + capacity / _BYTES_PER_SECOND
        if not is_idle and (owner := block.owner()) is not None:
            self._spare[owner] = block


workspace = Workspace()
