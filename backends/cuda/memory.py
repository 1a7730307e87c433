"""A GPU's memory, and the way there and back for buffers that lie in the host's."""

from __future__ import annotations

import ctypes
import functools
import itertools
import sys
import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from pullback.backends.cuda.driver import Device
from pullback.backends.runtime.workspace import round_up
from pullback.ir import limits
from pullback.ir.errors import OutOfMemoryError
from pullback.ir.kernels import Buffer

ALIGNMENT = 16


class Allocation:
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
        full = (OutOfMemoryError, torch.OutOfMemoryError) if torch else OutOfMemoryError
        try:
            if torch is not None and torch.cuda.is_available():
                torch.cuda.init()
                self.address = torch.cuda.caching_allocator_alloc(length, device.ordinal, stream)
                free = torch.cuda.caching_allocator_delete
            else:
                with device.entered():
                    self.address = device.driver.get("cuMemAlloc_v2", length)
                free = functools.partial(_free, device)
        except full as error:
            raise OutOfMemoryError(
                f"expected working memory that cuda:{device.ordinal} can give, got a need for "
                f"{length:,} bytes; use a smaller batch"
            ) from error
        weakref.finalize(self, free, self.address).atexit = False


def _free(device: Device, address: int) -> None:
    with device.entered():
        device.driver("cuCtxSynchronize")
        device.driver("cuMemFree_v2", address)


class Transfer:
    """Buffers of the host's, each an address and a length, packed to be copied as one."""

    def __init__(self, spans: Mapping[Buffer, tuple[int, int]]) -> None:
        self._spans = spans
        padded = (round_up(length, ALIGNMENT) for _, length in spans.values())
        *starts, self.length = itertools.accumulate(padded, initial=0)
        self._offsets = dict(zip(spans, starts, strict=True))
        self._bytes = np.empty(self.length, np.uint8)
        self._start = self._bytes.ctypes.data

    def send(self, device: Device, address: int, stream: int) -> dict[Buffer, int]:
        """Returns where each buffer lies on the GPU."""
        for buffer, offset in self._offsets.items():
            ctypes.memmove(self._start + offset, *self._spans[buffer])
        if self.length:
            device.driver("cuMemcpyHtoDAsync_v2", address, self._start, self.length, stream)
            # The driver may have staged the bytes by now, but does not promise it.
            device.keep(self._bytes, stream)
        return {buffer: address + offset for buffer, offset in self._offsets.items()}

    def fetch(self, wanted: Sequence[Buffer], device: Device, address: int, stream: int) -> None:
        skip = min(self._offsets[buffer] for buffer in wanted)
        span = self._start + skip, address + skip, self.length - skip
        device.driver("cuMemcpyDtoHAsync_v2", *span, stream)
        device.driver("cuStreamSynchronize", stream)
        for buffer in wanted:
            place, length = self._spans[buffer]
            ctypes.memmove(place, self._start + self._offsets[buffer], length)
