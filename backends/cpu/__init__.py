"""The `cpu` backend: `schedule` turns kernels into loop nests, `codegen` those into native code."""

from pullback.backends.cpu.backend import CpuBackend
from pullback.backends.cpu.machine import Machine
from pullback.backends.cpu.profiling import Profile, profile

__all__ = ["CpuBackend", "Machine", "Profile", "profile"]
