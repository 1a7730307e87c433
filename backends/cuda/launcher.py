"""Run cubins on the current stream. This needs the driver, but neither TVM nor NVRTC nor torch.

Tensors on the GPU are used where they lie. Whatever is in the host's memory, such as a learning
rate or the verdict of a check, travels in one copy each way. Only the way back waits for the GPU.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pullback.backends.arena import round_up
from pullback.backends.contract import Executable, StoredCode
from pullback.backends.cuda import driver
from pullback.backends.cuda.nvrtc import Cubin
from pullback.backends.cuda.queue import Queue
from pullback.backends.gpu import Call, Code, LaunchList
from pullback.ir.errors import ArgumentError, UnsupportedError
from pullback.ir.kernels import Buffer

_ALIGNMENT = 16
_MOST_QUEUES = 16


@dataclass(frozen=True)
class Image:
    """A compiled stage. It is plain data, and all that a launch needs."""

    architecture: str
    launches: LaunchList
    cubins: Mapping[Code, Cubin]


class _Memory:
    def __init__(self, device: driver.Device, length: int) -> None:
        self.length = length
        self.address = device.driver.get("cuMemAlloc_v2", length) if length else 0
        if length:
            weakref.finalize(self, device.release, ("cuMemFree_v2", self.address)).atexit = False


# Stages on one stream run one after the other, so they share their working memory.
_workspaces: dict[tuple[driver.Device, int], _Memory] = {}


def _workspace(device: driver.Device, stream: int, length: int) -> int:
    key = device, stream
    if key not in _workspaces or _workspaces[key].length < length:
        _workspaces.pop(key, None)  # frees the old memory first
        _workspaces[key] = _Memory(device, length)
    return _workspaces[key].address


class _Parcel:
    """Buffers of the host's, packed to be copied as one."""

    def __init__(self, places: Mapping[Buffer, int], lengths: Mapping[Buffer, int]) -> None:
        self._places, self._lengths = places, lengths
        padded = (round_up(lengths[buffer], _ALIGNMENT) for buffer in places)
        *starts, self.length = itertools.accumulate(padded, initial=0)
        self.offsets = dict(zip(places, starts, strict=True))
        self._bytes = np.empty(self.length, np.uint8)
        self._start = self._bytes.ctypes.data

    def send(self, device: driver.Device, address: int, stream: int) -> None:
        for buffer, offset in self.offsets.items():
            ctypes.memmove(self._start + offset, self._places[buffer], self._lengths[buffer])
        if self.length:
            # From pageable memory, the driver has taken its own copy when it returns.
            device.driver("cuMemcpyHtoDAsync_v2", address, self._start, self.length, stream)

    def fetch(
        self, wanted: Sequence[Buffer], device: driver.Device, address: int, stream: int
    ) -> None:
        skip = min(self.offsets[buffer] for buffer in wanted)
        span = self._start + skip, address + skip, self.length - skip
        device.driver("cuMemcpyDtoHAsync_v2", *span, stream)
        device.driver("cuStreamSynchronize", stream)
        for buffer in wanted:
            source = self._start + self.offsets[buffer]
            ctypes.memmove(self._places[buffer], source, self._lengths[buffer])


class CudaStage(Executable):
    def __init__(self, image: Image) -> None:
        self.image = image
        self._loaded: dict[driver.Device, _Loaded] = {}
        self._seen: dict[Buffer, tuple[int, int | None]] = {}

    def run(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        launches = self.image.launches
        call = launches.call(sizes)
        pairs = zip(launches.arguments, addresses, strict=True)
        places = {buffer: address for buffer, address in pairs if call.lengths[buffer]}
        ordinals = {buffer: self._ordinal(buffer, at) for buffer, at in places.items()}
        device = _one_device(ordinals)
        host = {buffer: at for buffer, at in places.items() if ordinals[buffer] is None}
        with device.lock, device.entered():
            stream = device.current_stream()
            if device not in self._loaded:
                self._loaded[device] = _Loaded(self.image, device, stream)
            self._loaded[device].run(call, places, host, stream)

    def _ordinal(self, buffer: Buffer, address: int) -> int | None:
        """Most arguments are where they were in the last call."""
        seen = self._seen.get(buffer)
        if seen is None or seen[0] != address:
            seen = self._seen[buffer] = address, driver.load().ordinal_at(address)
        return seen[1]

    def explain(self) -> str:
        cubins = self.image.cubins.values()
        return (
            f"target: CUDA for {self.image.architecture}\n{self.image.launches.description}\n"
            f"{len(cubins)} cubins, with up to {max((c.registers for c in cubins), default=0)} "
            f"registers a thread and {sum(c.spilled_bytes for c in cubins)} bytes spilled"
        )

    def stored(self) -> StoredCode:
        from pullback.backends.cuda.storage import store

        return store(self.image)


class _Loaded:
    """An image on one GPU."""

    def __init__(self, image: Image, device: driver.Device, stream: int) -> None:
        require_architecture(image.architecture, device)
        self._device, self._written = device, image.launches.written
        functions = {
            code: device.function(x.image, code.symbol) for code, x in image.cubins.items()
        }
        self._queue = functools.lru_cache(_MOST_QUEUES)(lambda call: Queue(device, call, functions))
        self._workspaces: weakref.WeakKeyDictionary[Queue, int] = weakref.WeakKeyDictionary()

        arrays = {b: np.array(x, order="C") for b, x in image.launches.constants.items()}
        parcel = _Parcel(
            {b: x.ctypes.data for b, x in arrays.items()}, {b: x.nbytes for b, x in arrays.items()}
        )
        self._memory = _Memory(device, parcel.length)
        self._constants = {b: self._memory.address + at for b, at in parcel.offsets.items()}
        if parcel.length:
            parcel.send(device, self._memory.address, stream)
            # A later call may come on another stream.
            device.driver("cuStreamSynchronize", stream)

    def run(
        self, call: Call, places: Mapping[Buffer, int], host: Mapping[Buffer, int], stream: int
    ) -> None:
        device, queue = self._device, self._queue(call)
        order = sorted(host, key=self._written.__contains__)
        parcel = _Parcel({buffer: host[buffer] for buffer in order}, call.lengths)
        arena_length = round_up(call.arena_length, _ALIGNMENT)
        arena = _workspace(device, stream, arena_length + parcel.length)
        staging = arena + arena_length
        if self._workspaces.get(queue) != arena:
            queue.place({**self._constants, **{b: arena + at for b, at in call.offsets.items()}})
            self._workspaces[queue] = arena
        queue.place({**places, **{b: staging + at for b, at in parcel.offsets.items()}})
        parcel.send(device, staging, stream)
        queue.run(stream)
        if returning := [buffer for buffer in order if buffer in self._written]:
            parcel.fetch(returning, device, staging, stream)


def _one_device(ordinals: Mapping[Buffer, int | None]) -> driver.Device:
    found = {ordinal: buffer for buffer, ordinal in ordinals.items() if ordinal is not None}
    if len(found) > 1:
        listed = " and ".join(f"{buffer} on cuda:{ordinal}" for ordinal, buffer in found.items())
        raise ArgumentError(f"cuda: expected all tensors on one GPU, got {listed}")
    return driver.load().device(*found) if found else driver.current_device()


def require_architecture(built_for: str, device: driver.Device) -> None:
    """A cubin runs on its own generation, from its own revision on: sm_80 on sm_86, not sm_90."""
    actual = device.architecture
    if built_for[:-1] != actual[:-1] or built_for[-1] > actual[-1]:
        raise UnsupportedError(
            f"cuda: expected a GPU that runs {built_for}, got cuda:{device.ordinal}, which is "
            f"{actual}; compile for the target cuda:{actual}"
        )
