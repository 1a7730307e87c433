"""An OpenCL backend for pullback. docs/backends.md walks through it."""

from pullback_opencl.backend import OpenClBackend

__all__ = ["OpenClBackend"]
