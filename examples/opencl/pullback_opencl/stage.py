"""Running a launch list: copy the arguments in, enqueue each kernel, copy the results out."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from pullback import UnsupportedError
from pullback.backends import Executable, StoredCode
from pullback.backends.gpu import Call, Code, LaunchList, restore_with_sources, store_with_sources
from pullback.ir import Array
from pullback.ir.kernels import Buffer
from pullback_opencl.hardware import Needs, devices


class OpenClStage(Executable):
    def __init__(self, context: cl.Context, launches: LaunchList, needs: Needs) -> None:
        self._context, self._launches, self._needs = context, launches, needs
        self._queue = cl.CommandQueue(context)
        self._kernels = launches.built(self._build)
        self._constants = {b: self._upload(array) for b, array in launches.constants.items()}
        # A kernel holds its arguments between being given them and being enqueued.
        self._running = threading.Lock()

    def run(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        call = self._launches.call(sizes)
        pairs = zip(self._launches.arguments, addresses, strict=True)
        host = {buffer: _bytes_at(address, call.lengths[buffer]) for buffer, address in pairs}
        memory = self._constants | {buffer: self._upload(view) for buffer, view in host.items()}
        with self._running:
            self._enqueue(call, memory)
            for buffer, view in host.items():
                if buffer in self._launches.written and view.size:
                    cl.enqueue_copy(self._queue, view, memory[buffer])

    def explain(self) -> str:
        return f"target: OpenCL on {self._queue.device.name}\n{self._launches.description}"

    def stored(self) -> StoredCode:
        """As source, since a binary fits only one driver and one device."""
        return store_with_sources("opencl", self._launches, self._needs._asdict())

    def _enqueue(self, call: Call, memory: dict[Buffer, cl.Buffer]) -> None:
        """OpenCL cannot point into an arena at any offset, so each temporary is a buffer."""
        last_use = {b: i for i, (launch, _) in enumerate(call.launches) for b in launch.buffers}
        sizes = list(map(np.int64, call.sizes))
        for i, (launch, blocks) in enumerate(call.launches):
            for buffer in set(launch.buffers) - memory.keys():
                memory[buffer] = self._allocate(call.lengths[buffer])
            threads = launch.code.threads
            arguments = [*sizes, *(memory[buffer] for buffer in launch.buffers)]
            self._kernels[launch.code](self._queue, (blocks * threads,), (threads,), *arguments)
            # The runtime keeps a buffer until the kernels that use it are done.
            for buffer in set(launch.buffers):
                if buffer in call.offsets and last_use[buffer] == i:
                    del memory[buffer]

    def _build(self, code: Code) -> cl.Kernel:
        options = ["-w"]
        if self._queue.device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        try:
            return cl.Kernel(cl.Program(self._context, code.source).build(options), code.symbol)
        except cl.Error as error:
            raise UnsupportedError(f"opencl: cannot build {code.symbol}: {error}") from error

    def _allocate(self, length: int) -> cl.Buffer:
        return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, max(length, 1))

    def _upload(self, array: Array) -> cl.Buffer:
        if not array.size:
            return self._allocate(0)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self._context, flags, hostbuf=np.ascontiguousarray(array))


def restore(code: StoredCode) -> OpenClStage:
    """On the first device that can run it."""
    launches, own = restore_with_sources(code)
    needs, found = Needs(**own), devices()
    for device in filter(needs.are_met_by, found):
        return OpenClStage(cl.Context([device]), launches, needs)
    names = ", ".join(device.name for device in found)
    raise UnsupportedError(f"opencl: expected a device that meets {needs}; got {names}")


def _bytes_at(address: int, length: int) -> Array:
    """A view of the caller's memory. An empty tensor may have no address."""
    memory = (ctypes.c_char * length).from_address(address) if length else bytearray()
    return np.frombuffer(memory, np.uint8)
