"""A GPU's memory, and the way there and back for buffers that lie in the host's."""

from __future__ import annotations

import ctypes
import itertools
import sys
import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from pullback.backends.common.arena import round_up
from pullback.backends.cuda.driver import Device
from pullback.ir import limits
from pullback.ir.errors import OutOfMemoryError
from pullback.ir.kernels import Buffer

ALIGNMENT = 16


class Memory:
    """Bytes for the work of one stream. Once dropped, they stay until that work is done.

    They come from torch where it has the GPU too. Its allocator keeps all that it has ever used,
    so the driver may have nothing left.
    """

    def __init__(self, device: Device, stream: int, length: int) -> None:
        limits.WORKSPACE_BYTES.require(length, "a call's working memory")
        self.length, self.address = length, 0
        if not length:
            return
        torch = sys.modules.get("torch")
        if torch is not None and torch.cuda.is_available():
            torch.cuda.init()
            try:
                self.address = torch.cuda.caching_allocator_alloc(length, device.ordinal, stream)
            except torch.OutOfMemoryError as error:
                raise _full(device, length) from error
            weakref.finalize(self, torch.cuda.caching_allocator_delete, self.address).atexit = False
        else:
            try:
                with device.entered():
                    self.address = device.driver.get("cuMemAlloc_v2", length)
            except OutOfMemoryError as error:
                raise _full(device, length) from error
            weakref.finalize(self, _free, device, self.address).atexit = False


def _full(device: Device, length: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"expected working memory that cuda:{device.ordinal} can give, got a need for {length:,} "
        "bytes; use a smaller batch"
    )


def _free(device: Device, address: int) -> None:
    with device.entered():
        device.driver("cuCtxSynchronize")
        device.driver("cuMemFree_v2", address)


class Parcel:
    """Buffers of the host's, packed to be copied as one."""

    def __init__(self, places: Mapping[Buffer, int], lengths: Mapping[Buffer, int]) -> None:
        self._places, self._lengths = places, lengths
        padded = (round_up(lengths[buffer], ALIGNMENT) for buffer in places)
        *starts, self.length = itertools.accumulate(padded, initial=0)
        self.offsets = dict(zip(places, starts, strict=True))
        self._bytes = np.empty(self.length, np.uint8)
        self._start = self._bytes.ctypes.data

    def send(self, device: Device, address: int, stream: int) -> None:
        if not self.length:
            return
        for buffer, offset in self.offsets.items():
            ctypes.memmove(self._start + offset, self._places[buffer], self._lengths[buffer])
        device.driver("cuMemcpyHtoDAsync_v2", address, self._start, self.length, stream)
        # The driver may have staged the bytes by now, but does not promise it.
        device.keep(self._bytes, stream)

    def fetch(self, wanted: Sequence[Buffer], device: Device, address: int, stream: int) -> None:
        skip = min(self.offsets[buffer] for buffer in wanted)
        span = self._start + skip, address + skip, self.length - skip
        device.driver("cuMemcpyDtoHAsync_v2", *span, stream)
        device.driver("cuStreamSynchronize", stream)
        for buffer in wanted:
            source = self._start + self.offsets[buffer]
            ctypes.memmove(self._places[buffer], source, self._lengths[buffer])
