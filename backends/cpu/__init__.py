"""The `cpu` backend: `schedule` turns kernels into loop nests, `codegen` those into native code."""

from pullback.backends.cpu.backend import CpuBackend
from pullback.backends.cpu.machine import Machine

__all__ = ["CpuBackend", "Machine"]
