"""All that a schedule may depend on besides its kernel. The thread count is not among it."""

from __future__ import annotations

from collections.abc import Mapping

from pullback.backends.cpu.machine import Machine
from pullback.ir.kernels import Estimator


class Context(Estimator):
    def __init__(self, machine: Machine, typical_sizes: Mapping[str, int]) -> None:
        super().__init__(typical_sizes)
        self.machine = machine

    def assuming(self, typical_sizes: Mapping[str, int]) -> Context:
        """With further named sizes."""
        return Context(self.machine, {**self.typical_sizes, **typical_sizes})
