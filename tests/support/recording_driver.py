"""A stand-in for CUDA's driver library, which records its calls and runs kernels in the simulator.

It is reached through the same ctypes prototypes as the real one, and is as strict where it matters:
work waits in its stream until somebody synchronises, kernels can reach only device memory, and
most calls need a current context.
"""

import ctypes
import dataclasses
import functools
import itertools
import re

import numpy as np

from pullback.backends.cuda.driver import PROTOTYPES
from pullback.backends.cuda.sim.kernels import compile_kernels
from pullback.backends.gpu import Code

OUT_OF_MEMORY, _NOT_READY = 2, 600
_NEED_NO_CONTEXT = ("cuInit", "cuDriver", "cuGetErrorName", "cuDevice", "cuCtxPush", "cuPointer")


class RecordingDriver:
    def __init__(self, sources):
        """`sources` maps each cubin to the text that it was compiled from."""
        self.sources = sources
        self.capability, self.version = (8, 6), 99_000
        self.is_capturing = self.is_blocking = False
        self.calls, self.mistakes, self.contexts = [], [], []
        self.failures = {}
        """The status that a function is to return, by its name."""
        self.memory, self._kernels = {}, {}
        self._objects, self._handles, self._pending = {}, itertools.count(1000), []
        for name, prototype in PROTOTYPES.items():
            # A cubin holds zero bytes, so it must not be read as a string.
            raw = [
                ctypes.c_void_p if name == "cuModuleLoadData" and i else x
                for i, x in enumerate(prototype)
            ]
            setattr(self, name, ctypes.CFUNCTYPE(ctypes.c_int, *raw)(self._recording(name)))

    def to_device(self, array, ordinal=0):
        """A copy in device memory, which the test can still look at."""
        copy = np.array(array)
        self.adopt(copy, copy.ctypes.data, copy.nbytes, ordinal)
        return copy

    def adopt(self, owner, address, length, ordinal=0):
        """From now on, those bytes count as a GPU's."""
        self.memory[address] = owner, length, ordinal

    def finish(self):
        while self._pending:
            self._pending.pop(0)()

    def take(self, *names):
        """The arguments of each call to one of those functions since the last time."""
        calls, self.calls = self.calls, []
        return [call for call in calls if call[0].removesuffix("_v2") in names]

    def _recording(self, name):
        def function(*arguments):
            self.calls.append((name, *arguments))
            status = self.failures.get(name)
            try:
                assert self.contexts or name.startswith(_NEED_NO_CONTEXT), f"{name} has no context"
                if status is None:
                    act = getattr(self, "_" + name.removesuffix("_v2"), lambda *_: None)
                    status = act(*arguments)
                if self.is_blocking:
                    self.finish()
            except Exception as error:  # ctypes would print it and go on
                self.mistakes.append(error)
            return status or 0

        return function

    def _new(self, out, value):
        out[0] = next(self._handles)
        self._objects[out[0]] = value

    def _ordinal_at(self, address):
        spans = self.memory.items()
        return next((i for start, (_, n, i) in spans if start <= address <= start + n), None)

    def _cuGetErrorName(self, status, out):
        self._name = {OUT_OF_MEMORY: b"CUDA_ERROR_OUT_OF_MEMORY"}[status]
        out[0] = self._name

    def _cuDriverGetVersion(self, out):
        out[0] = self.version

    def _cuDeviceGet(self, out, ordinal):
        out[0] = ordinal

    def _cuDeviceGetAttribute(self, out, attribute, device):
        out[0] = dict(zip((75, 76), self.capability, strict=True))[attribute]

    def _cuDevicePrimaryCtxRetain(self, out, device):
        self._new(out, device)

    def _cuCtxPushCurrent(self, context):
        self.contexts.append(self._objects[context])

    def _cuCtxPopCurrent(self, out):
        self.contexts.pop()

    def _cuPointerGetAttributes(self, count, attributes, answers, address):
        if (ordinal := self._ordinal_at(address)) is not None:
            for i in range(count):
                ctypes.c_int.from_address(answers[i]).value = {2: 2, 9: ordinal}[attributes[i]]

    def _cuMemAlloc(self, out, length):
        out[0] = self.to_device(np.full(length, 0xFF, np.uint8), self.contexts[-1]).ctypes.data

    def _cuMemFree(self, address):
        assert not self._pending, "memory is freed while work is queued"
        del self.memory[address]

    def _cuMemcpyHtoDAsync(self, target, source, length, stream):
        """The source is read as late as the documentation allows."""
        assert self._ordinal_at(target + length) == self._ordinal_at(target) == self.contexts[-1]
        self._pending.append(lambda: ctypes.memmove(target, source, length))

    def _cuMemcpyDtoHAsync(self, target, source, length, stream):
        self._pending.append(lambda: ctypes.memmove(target, source, length))

    def _cuMemcpyDtoDAsync(self, target, source, length, stream):
        assert self._ordinal_at(source + length) == self.contexts[-1]
        self._cuMemcpyHtoDAsync(target, source, length, stream)

    def _cuStreamIsCapturing(self, stream, out):
        out[0] = self.is_capturing

    def _cuStreamSynchronize(self, stream=None):
        self.finish()

    _cuCtxSynchronize = _cuStreamSynchronize

    def _cuEventCreate(self, out, flags):
        self._new(out, [])

    def _cuEventRecord(self, event, stream):
        self._pending.append(functools.partial(self._objects[event].append, "done"))

    def _cuEventQuery(self, event):
        return 0 if self._objects[event] else _NOT_READY

    def _cuModuleLoadData(self, out, image):
        header = ctypes.string_at(image, 64)
        candidates = (x for x in self.sources if x.startswith(header))
        cubin = next(x for x in candidates if ctypes.string_at(image, len(x)) == x)
        self._new(out, self.sources[cubin])

    def _cuModuleGetFunction(self, out, module, symbol):
        source, name = self._objects[module], symbol.decode()
        threads, parameters = re.search(rf"bounds__\((\d+).*? {name}\((.*?)\)", source).groups()
        are_pointers = ["*" in parameter for parameter in parameters.split(",")]
        self._new(out, (Code(name, source, int(threads), 48 << 10), are_pointers))

    def _cuFuncSetAttribute(self, function, attribute, value):
        """A launch may have as much shared memory as this allows."""
        assert attribute == 8 and value <= 99 << 10
        code, are_pointers = self._objects[function]
        code = dataclasses.replace(code, shared_bytes=value)
        self._kernels.setdefault(code, None)
        self._objects[function] = code, are_pointers

    def _kernel(self, code):
        """All that have been loaded are compiled together."""
        if self._kernels.setdefault(code) is None:
            self._kernels |= compile_kernels([x for x, y in self._kernels.items() if not y], False)
        return self._kernels[code]

    def _bound(self, function, grid, block, shared_bytes, arguments):
        """The arguments are read now, as the driver does."""
        code, are_pointers = self._objects[function]
        kernel = self._kernel(code)
        assert (tuple(grid[1:]), tuple(block)) == ((1, 1), (code.threads, 1, 1))
        assert shared_bytes == code.shared_bytes
        words = [ctypes.c_uint64.from_address(arguments[i]).value for i in range(len(are_pointers))]
        for address in itertools.compress(words, are_pointers):
            assert not address or self._ordinal_at(address) == self.contexts[-1]
        blocks = grid[0]
        assert blocks > 0
        return lambda: kernel.launch(blocks, words)

    def _bound_node(self, node):
        x = node[0]
        return self._bound(x.function, x.grid, x.block, x.dynamic_shared_bytes, x.arguments)

    def _cuLaunchKernel(self, function, *rest):
        self._pending.append(self._bound(function, rest[:3], rest[3:6], rest[6], rest[8]))

    def _cuGraphCreate(self, out, flags):
        self._new(out, {})

    def _cuGraphAddKernelNode(self, out, graph, after, count, node):
        nodes = self._objects[graph]
        assert [after[i] for i in range(count)] == list(nodes)[-1:]
        self._new(out, None)
        nodes[out[0]] = self._bound_node(node)

    def _cuGraphInstantiateWithFlags(self, out, graph, flags):
        self._new(out, dict(self._objects[graph]))

    def _cuGraphExecKernelNodeSetParams(self, executable, handle, node):
        assert handle in self._objects[executable]
        self._objects[executable][handle] = self._bound_node(node)

    def _cuGraphLaunch(self, executable, stream):
        self._pending += self._objects[executable].values()

    def _cuGraphDestroy(self, graph):
        del self._objects[graph]

    _cuGraphExecDestroy = _cuEventDestroy = _cuGraphDestroy
