"""Compile a launch list to cubins."""

from __future__ import annotations

from typing import Self

from pullback.backends.cuda import driver, nvrtc
from pullback.backends.cuda.image import Image
from pullback.backends.cuda.language import describe
from pullback.backends.cuda.launcher import CudaStage
from pullback.backends.gpu import GpuBackend, LaunchList
from pullback.ir.errors import UnsupportedError


class CudaBackend(GpuBackend):
    """`cuda` is for the current GPU. `cuda:sm_90` and its kin compile without one."""

    device_type = "cuda"
    runs_loops = True

    def __init__(self, architecture: str | None = None) -> None:
        self.architecture = architecture or driver.current_device().architecture
        if self.architecture not in (known := nvrtc.architectures()):
            raise UnsupportedError(
                f"cuda: expected an architecture among {', '.join(known)}; got {self.architecture}"
            )
        super().__init__(describe(self.architecture))
        if architecture is None:
            driver.current_device().require(self.architecture, nvrtc.version())

    @classmethod
    def variant(cls, name: str) -> Self:
        return cls(name)

    def load(self, launches: LaunchList) -> CudaStage:
        cubins = launches.built(lambda code: nvrtc.compile_cubin(code.source, self.architecture))
        return CudaStage(Image(self.architecture, nvrtc.version(), launches, cubins))
