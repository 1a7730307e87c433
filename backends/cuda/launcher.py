"""Run cubins on the current stream. This needs the driver, but neither TVM nor NVRTC nor torch.

Tensors on the GPU are used where they lie. Whatever is in the host's memory, such as a learning
rate or an error flag, travels in one copy each way. Only the way back waits for the GPU.
A view that is too poorly aligned for the wide accesses of a kernel is copied within the GPU.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from pullback.backends.contract import Executable, StoredCode
from pullback.backends.cuda import driver
from pullback.backends.cuda.image import Image, restore, store
from pullback.backends.cuda.memory import ALIGNMENT, Allocation, Transfer
from pullback.backends.cuda.queue import Queue
from pullback.backends.gpu import Call
from pullback.backends.runtime.workspace import round_up
from pullback.ir.errors import ArgumentError
from pullback.ir.kernels import Buffer


class CudaStage(Executable):
    def __init__(self, image: Image) -> None:
        self.image = image
        self._loaded: dict[tuple[driver.Device, int], _Loaded] = {}
        self._seen: dict[Buffer, tuple[int, int | None]] = {}
        """Where each argument lay in the last call, and on which GPU that was."""

    def run(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        launches = self.image.launches
        call = launches.call(sizes)
        pairs = zip(launches.arguments, addresses, strict=True)
        places = {buffer: address for buffer, address in pairs if call.lengths[buffer]}
        ordinals = self._ordinals(places)
        device = _one_device(ordinals)
        host = [buffer for buffer in places if ordinals[buffer] is None]
        stream = device.current_stream()
        with device.lock:
            if (device, stream) not in self._loaded:
                self._loaded[device, stream] = _Loaded(self.image, device, stream)
            self._loaded[device, stream].run(call, places, host)

    def _ordinals(self, places: Mapping[Buffer, int]) -> dict[Buffer, int | None]:
        """Most arguments have not moved, and are not asked about again.

        A freed address can come back on another device, though. So one on a GPU is always asked
        about, and all of them once any has changed its device.
        """
        ordinal_at, seen = driver.load().ordinal_at, self._seen
        ordinals: dict[Buffer, int | None] = {}
        has_found_a_gpu = False
        for buffer, address in places.items():
            before = seen.get(buffer)
            if has_found_a_gpu and before is not None and before[0] == address:
                ordinals[buffer] = before[1]
                continue
            ordinals[buffer] = ordinal = ordinal_at(address)
            if before is not None and before[1] != ordinal:
                seen.clear()
                return self._ordinals(places)
            seen[buffer] = address, ordinal
            has_found_a_gpu |= ordinal is not None
        return ordinals

    def explain(self) -> str:
        cubins = self.image.cubins.values()
        return (
            f"target: CUDA for {self.image.architecture}\n{self.image.launches.description}\n"
            f"{len(cubins)} cubins, with up to {max((c.registers for c in cubins), default=0)} "
            f"registers a thread and {sum(c.spilled_bytes for c in cubins)} bytes spilled"
        )

    def stored(self) -> StoredCode:
        return store([self.image])[0]

    @classmethod
    def stored_together(
        cls, stages: Sequence[CudaStage], arguments: Sequence[Sequence[str]]
    ) -> list[StoredCode]:
        return store([stage.image for stage in stages])


class RestoredStage(CudaStage):
    """From a file, which holds only the code with 32-bit indices."""

    def __init__(self, code: StoredCode) -> None:
        super().__init__(restore(code))
        driver.current_device().require(self.image.architecture, self.image.nvrtc)


# Stages on one stream run one after the other, so they share their working memory. The stage that
# needs the most owns it, so it goes with that stage, and the others then take what they need.
_workspaces: dict[tuple[driver.Device, int], weakref.ref[_Loaded]] = {}


class _Loaded:
    """An image on one stream of one GPU."""

    def __init__(self, image: Image, device: driver.Device, stream: int) -> None:
        device.require(image.architecture, image.nvrtc)
        self._device, self._stream, self._launches = device, stream, image.launches
        functions = {
            code: device.function(x.image, code.symbol, code.shared_bytes)
            for code, x in image.cubins.items()
        }
        self._queue = Queue(device, image.launches, functions)
        self.workspace = Allocation(device, stream, 0)

        arrays = {b: np.array(x, order="C") for b, x in image.launches.constants.items()}
        upload = Transfer({b: (x.ctypes.data, x.nbytes) for b, x in arrays.items()})
        self._memory = Allocation(device, stream, upload.length)
        with device.entered():
            self._constants = upload.send(device, self._memory.address, stream).values()

    def run(self, call: Call, places: Mapping[Buffer, int], host: Sequence[Buffer]) -> None:
        device, stream, written = self._device, self._stream, self._launches.written
        order = sorted(host, key=written.__contains__)
        transfer = Transfer({buffer: (places[buffer], call.lengths[buffer]) for buffer in order})
        arena_length = round_up(call.arena_length, ALIGNMENT)
        strays = {x: places[x] for x in self._launches.misaligned(places) if x not in host}
        lengths = (round_up(call.lengths[x], ALIGNMENT) for x in strays)
        *offsets, length = itertools.accumulate(lengths, initial=arena_length + transfer.length)
        arena = self._workspace_of(length).address
        with device.entered():
            places = {**places, **transfer.send(device, arena + arena_length, stream)}
            for x, offset in zip(strays, offsets, strict=True):
                places[x] = arena + offset
                device.driver("cuMemcpyDtoDAsync_v2", places[x], strays[x], call.lengths[x], stream)
            arguments = [places.get(buffer, 0) for buffer in self._launches.arguments]
            self._queue.run(call, [*arguments, *self._constants], arena, stream)
            for x in written.intersection(strays):
                device.driver("cuMemcpyDtoDAsync_v2", strays[x], places[x], call.lengths[x], stream)
            if returning := [buffer for buffer in order if buffer in written]:
                transfer.fetch(returning, device, arena + arena_length, stream)

    def _workspace_of(self, length: int) -> Allocation:
        key = self._device, self._stream
        owner = _workspaces[key]() if key in _workspaces else None
        if owner is not None:
            if owner.workspace.length >= length:
                return owner.workspace
            owner.workspace = Allocation(*key, 0)  # frees the old memory first
        self.workspace = Allocation(*key, length)
        _workspaces[key] = weakref.ref(self)
        return self.workspace


def _one_device(ordinals: Mapping[Buffer, int | None]) -> driver.Device:
    found = {ordinal: buffer for buffer, ordinal in ordinals.items() if ordinal is not None}
    if len(found) > 1:
        listed = " and ".join(f"{buffer} on cuda:{ordinal}" for ordinal, buffer in found.items())
        raise ArgumentError(f"cuda: expected all tensors on one GPU, got {listed}")
    return driver.load().device(*found) if found else driver.current_device()
