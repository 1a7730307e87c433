"""The class that the entry point names."""

from __future__ import annotations

from typing import Self

import pyopencl as cl

from pullback import UnsupportedError
from pullback.backends import Executable
from pullback.backends.gpu import GpuBackend, LaunchList
from pullback_opencl.hardware import FLOAT64, Needs, describe, devices
from pullback_opencl.stage import OpenClStage


class OpenClBackend(GpuBackend):
    """`opencl` is the first device, where GPUs come first, and `opencl:1` is the second.

    `opencl:float32` is the first without its float64, for files that are to run on any device.
    """

    runs_loops = True

    def __init__(self, number: int = 0, has_float64: bool = True) -> None:
        found = devices()
        if number >= len(found):
            listed = ", ".join(f"{i} ({device.name})" for i, device in enumerate(found))
            raise UnsupportedError(f"opencl: expected a device among {listed}; got {number}")
        self.needs = Needs.offered(found[number], has_float64)
        super().__init__(describe(found[number], self.needs))
        if FLOAT64 not in self.needs.extensions:
            self.dtypes = [dtype for dtype in self.dtypes if dtype != "float64"]
        self.context = cl.Context([found[number]])

    @classmethod
    def variant(cls, name: str) -> Self:
        if name == "float32":
            return cls(has_float64=False)
        if not name.isdecimal():
            raise UnsupportedError(f"opencl: expected a device's number or float32, got {name!r}")
        return cls(int(name))

    def load(self, launches: LaunchList) -> Executable:
        return OpenClStage(self.context, launches, self.needs)
