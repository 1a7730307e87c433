"""CUDA's driver API, as far as launching needs it. Through ctypes, so that it needs no package."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from pullback.ir.errors import OutOfMemoryError, PullbackError, UnsupportedError
from pullback.ir.lazy import cached_property


class DriverError(PullbackError, RuntimeError):
    """The CUDA driver refused a call."""


class KernelNode(ctypes.Structure):
    """`CUDA_KERNEL_NODE_PARAMS_v2`: a kernel with its grid and its arguments."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("dynamic_shared_bytes", c_uint),
        ("arguments", POINTER(c_void_p)),
        ("extra", c_void_p),
        ("kernel", c_void_p),
        ("context", c_void_p),
    )


_Handle, _Address, _Out = c_void_p, c_uint64, POINTER(c_void_p)
PROTOTYPES: dict[str, Sequence[Any]] = {
    "cuInit": [c_uint],
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [_Out, c_int],
    "cuCtxPushCurrent_v2": [_Handle],
    "cuCtxPopCurrent_v2": [_Out],
    "cuCtxSynchronize": [],
    "cuPointerGetAttributes": [c_uint, POINTER(c_int), POINTER(c_void_p), _Address],
    "cuMemAlloc_v2": [POINTER(_Address), c_size_t],
    "cuMemFree_v2": [_Address],
    "cuMemcpyHtoDAsync_v2": [_Address, c_void_p, c_size_t, _Handle],
    "cuMemcpyDtoHAsync_v2": [c_void_p, _Address, c_size_t, _Handle],
    "cuMemcpyDtoDAsync_v2": [_Address, _Address, c_size_t, _Handle],
    "cuStreamIsCapturing": [_Handle, POINTER(c_int)],
    "cuStreamSynchronize": [_Handle],
    "cuEventCreate": [_Out, c_uint],
    "cuEventRecord": [_Handle, _Handle],
    "cuEventQuery": [_Handle],
    "cuEventDestroy_v2": [_Handle],
    "cuModuleLoadData": [_Out, c_char_p],
    "cuModuleGetFunction": [_Out, _Handle, c_char_p],
    "cuFuncSetAttribute": [_Handle, c_int, c_int],
    "cuLaunchKernel": [_Handle, *[c_uint] * 7, _Handle, POINTER(c_void_p), c_void_p],
    "cuGraphCreate": [_Out, c_uint],
    "cuGraphAddKernelNode_v2": [_Out, _Handle, POINTER(_Handle), c_size_t, POINTER(KernelNode)],
    "cuGraphInstantiateWithFlags": [_Out, _Handle, c_uint64],
    "cuGraphExecKernelNodeSetParams_v2": [_Handle, _Handle, POINTER(KernelNode)],
    "cuGraphLaunch": [_Handle, _Handle],
    "cuGraphExecDestroy": [_Handle],
    "cuGraphDestroy": [_Handle],
}
_LIBRARY = "libcuda.so.1"
# The values of enums in cuda.h.
_OUT_OF_MEMORY, _INVALID_CONTEXT, _NOT_READY = 2, 201, 600
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_MEMORY_TYPE, _DEVICE_ORDINAL = 2, 9
_DEVICE_MEMORY = 2
_EVENT_DISABLE_TIMING = 2
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


class Driver:
    """`driver("cuInit", 0)` calls the library, and raises unless that succeeds."""

    def __init__(self, library: Any) -> None:
        self._library = library
        # Bound when first called, so that a driver which lacks some can still tell its version.
        self._function = functools.cache(self._bind)
        self._devices: dict[int, Device] = {}
        self("cuInit", 0)
        major, rest = divmod(self.get("cuDriverGetVersion"), 1000)
        self.version = major, rest // 10
        """The latest CUDA that it supports."""

    def __call__(self, name: str, *arguments: Any, tolerated: int = 0) -> bool:
        """Returns False for the `tolerated` status."""
        status = self._function(name)(*arguments)
        if status and status != tolerated:
            text = c_char_p()
            self._function("cuGetErrorName")(status, byref(text))
            cause = (text.value or b"an unknown error").decode()
            kind = OutOfMemoryError if status == _OUT_OF_MEMORY else DriverError
            raise kind(f"cuda: {name} failed with {cause} ({status})")
        return not status

    def get(self, name: str, *arguments: Any) -> int:
        """Call a function whose first argument receives its result."""
        result = PROTOTYPES[name][0]._type_()
        self(name, byref(result), *arguments)
        return result.value or 0

    def device(self, ordinal: int) -> Device:
        return self._devices.get(ordinal) or self._devices.setdefault(
            ordinal, Device(self, ordinal)
        )

    def ordinal_at(self, address: int) -> int | None:
        """The GPU whose memory that is. None for the host's, which includes pinned memory."""
        kind, ordinal = c_uint(), c_int()
        questions = (c_int * 2)(_MEMORY_TYPE, _DEVICE_ORDINAL)
        answers = (c_void_p * 2)(ctypes.addressof(kind), ctypes.addressof(ordinal))
        # For memory that no context knows, the documentation names both success and this error.
        self("cuPointerGetAttributes", 2, questions, answers, address, tolerated=_INVALID_CONTEXT)
        return ordinal.value if kind.value == _DEVICE_MEMORY else None

    def _bind(self, name: str) -> Any:
        function = getattr(self._library, name)
        function.argtypes = PROTOTYPES[name]
        return function


class Device:
    """One GPU in its primary context, which is the one that torch uses."""

    def __init__(self, driver: Driver, ordinal: int) -> None:
        self.driver, self.ordinal = driver, ordinal
        self._handle = driver.get("cuDeviceGet", ordinal)
        self.architecture = "sm_{}{}".format(
            *(
                driver.get("cuDeviceGetAttribute", attribute, self._handle)
                for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
            )
        )
        self.function = functools.cache(self._load)
        self.lock = threading.RLock()
        """Keeps the launches of two threads from interleaving."""
        self._kept: list[tuple[int, object]] = []

    @cached_property
    def _context(self) -> int:
        """Made only to run something: it takes the GPU's memory, and does not survive a fork."""
        return self.driver.get("cuDevicePrimaryCtxRetain", self._handle)

    @contextmanager
    def entered(self) -> Iterator[None]:
        self.driver("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self.driver.get("cuCtxPopCurrent_v2")

    def require(self, architecture: str, nvrtc: tuple[int, int]) -> None:
        """Raise unless this GPU runs a cubin that was built so.

        A cubin runs on its own generation, from its own revision on: sm_80 on sm_86, not sm_90.
        It needs a driver of its compiler's major version, or a later one.
        """
        if self.driver.version[0] < nvrtc[0]:
            raise UnsupportedError(
                "cuda: expected a driver for CUDA {0} or later, since the code comes from NVRTC "
                "{0}.{1}; got a driver for CUDA {2}.{3}. Update NVIDIA's driver".format(
                    *nvrtc, *self.driver.version
                )
            )
        actual = self.architecture
        if architecture[:-1] != actual[:-1] or architecture[-1] > actual[-1]:
            raise UnsupportedError(
                f"cuda: expected a GPU that runs {architecture}, got cuda:{self.ordinal}, which is "
                f"{actual}; compile for the target cuda:{actual}"
            )

    def current_stream(self) -> int:
        """torch's, or else the default stream."""
        cuda = _torch_cuda()
        stream = cuda.current_stream(self.ordinal).cuda_stream if cuda else 0
        with self.entered():
            self.driver("cuStreamIsCapturing", stream, byref(is_capturing := c_int()))
        if is_capturing.value:
            raise UnsupportedError(
                "cuda: expected a stream that runs, got one that is being captured into a graph; "
                "pullback replays its stages as graphs of their own"
            )
        return stream

    def keep(self, owner: object, stream: int) -> None:
        """Hold on to `owner` until the stream has done all that is queued on it now."""
        driver, kept = self.driver, self._kept
        while kept and driver("cuEventQuery", kept[0][0], tolerated=_NOT_READY):
            driver("cuEventDestroy_v2", kept.pop(0)[0])
        event = driver.get("cuEventCreate", _EVENT_DISABLE_TIMING)
        driver("cuEventRecord", event, stream)
        kept.append((event, owner))

    def release(self, name: str, handle: int) -> None:
        """For finalizers, which run in any context."""
        with self.entered():
            self.driver(name, handle)

    def _load(self, cubin: bytes, symbol: str, shared_bytes: int) -> int:
        """A kernel must ask for its shared memory to get more than 48 KB."""
        with self.entered():
            module = self.driver.get("cuModuleLoadData", cubin)
            kernel = self.driver.get("cuModuleGetFunction", module, symbol.encode())
            self.driver("cuFuncSetAttribute", kernel, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
        return kernel


@functools.cache
def load() -> Driver:
    try:
        return Driver(ctypes.CDLL(_LIBRARY))
    except (OSError, DriverError) as error:
        raise UnsupportedError(
            f"cuda: expected an NVIDIA GPU with a driver, got: {error}. "
            "Without one, the target cuda:sm_80 still compiles, and cuda-sim runs on the CPU"
        ) from error


def current_device() -> Device:
    cuda = _torch_cuda()
    return load().device(cuda.current_device() if cuda else 0)


def _torch_cuda() -> Any:
    """`torch.cuda`, if this process uses it."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch is not None and torch.cuda.is_initialized() else None
