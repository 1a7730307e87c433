"""What GPU backends share: `schedule` spreads kernels over threads, `codegen` writes their source.

A backend describes its `Gpu`, and runs the `LaunchList` that it gets back.
"""

from pullback.backends.gpu.backend import GpuBackend
from pullback.backends.gpu.hardware import Gpu
from pullback.backends.gpu.launches import Call, Code, Launch, LaunchList
from pullback.backends.gpu.stored import restore_with_sources, store_with_sources

__all__ = [
    "Call",
    "Code",
    "Gpu",
    "GpuBackend",
    "Launch",
    "LaunchList",
    "restore_with_sources",
    "store_with_sources",
]
