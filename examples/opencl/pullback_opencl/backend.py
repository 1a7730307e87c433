"""The class that the entry point names."""

from __future__ import annotations

from typing import Self

import pyopencl as cl

from pullback import UnsupportedError
from pullback.backends import Executable
from pullback.backends.gpu import GpuBackend, LaunchList
from pullback_opencl.hardware import describe, devices
from pullback_opencl.stage import OpenClStage


class OpenClBackend(GpuBackend):
    """`opencl` is the first device, where GPUs come first, and `opencl:1` is the second."""

    runs_loops = True

    def __init__(self, number: int = 0) -> None:
        found = devices()
        if number >= len(found):
            listed = ", ".join(f"{i} ({device.name})" for i, device in enumerate(found))
            raise UnsupportedError(f"opencl: expected a device among {listed}; got {number}")
        super().__init__(describe(found[number]))
        self.context = cl.Context([found[number]])

    @classmethod
    def variant(cls, name: str) -> Self:
        if not name.isdecimal():
            raise UnsupportedError(f"opencl: expected a device's number, got {name!r}")
        return cls(int(name))

    def load(self, launches: LaunchList) -> Executable:
        return OpenClStage(self.context, launches)
