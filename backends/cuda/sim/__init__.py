"""The `cuda-sim` backend: the very source and launch list of `cuda`, run on the CPU."""

from pullback.backends.cuda.sim.backend import SimulatedBackend

__all__ = ["SimulatedBackend"]
