"""The `cuda` backend: the GPU schedules as CUDA C, compiled by NVRTC and launched by the driver."""

from pullback.backends.cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
