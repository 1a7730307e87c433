"""The backend contract. A backend implements either the primitives or the kernel families."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeAlias

from pullback.ir import Stage
from pullback.ir.kernels import Plan


class Executable(ABC):
    """A compiled stage."""

    @abstractmethod
    def run(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        """Run once. Calls may come from several threads.

        `addresses` holds the stage's inputs, then its results. The caller guarantees that each
        is dense in its declared layout and aligned to its element size, and that whatever is
        written overlaps nothing else. `sizes` follows the order of `Stage.typical_sizes`.
        """

    @abstractmethod
    def explain(self) -> str:
        """What the backend made of the stage, for people to read."""


class GraphBackend(ABC):
    """Takes the graph as it was written, with calls inlined and checks lifted."""

    @abstractmethod
    def compile(self, stage: Stage) -> Executable: ...


class KernelBackend(ABC):
    """Takes fused kernels, with every layout chosen."""

    @abstractmethod
    def compile(self, plan: Plan) -> Executable: ...


Backend: TypeAlias = GraphBackend | KernelBackend
