"""An OpenCL backend for pullback. docs/backends.md walks through it."""

from pullback_opencl.backend import OpenClBackend
from pullback_opencl.stage import restore

__all__ = ["OpenClBackend", "restore"]
