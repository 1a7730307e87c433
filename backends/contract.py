"""The backend contract. A backend implements either the primitives or the kernel families."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from pullback.ir import Layout, Node, Stage
from pullback.ir.errors import UnsupportedError
from pullback.ir.kernels import Plan, Target
from pullback.ir.types import DTYPES, is_half


@dataclass(frozen=True)
class StoredCode:
    """A compiled stage, as a file holds it."""

    target: str
    details: Mapping[str, Any]
    """JSON, for whoever loads `content`."""
    content: bytes
    shared: dict[object, Any] = field(default_factory=dict, compare=False)
    """Common to the stages of one loaded file, for what their loader wants to keep only once."""


@dataclass(frozen=True)
class NativeCall:
    """A library's stage as a function that `cpu` calls without Python, one call at a time:

        const char *function(void *context, void *const *addresses, void *scratch);

    It returns NULL, or a message if it failed. The caller is in no parallel region.
    """

    function: int
    context: int
    owner: object = None
    """Kept alive for as long as the call may be made."""
    scratch_bytes: int = 0
    """Aligned to 64 bytes, and shared with the stage's other calls."""
    parallel: int | None = None
    """`GOMP_parallel` of the library's threads, which then run the stage's kernels too."""


class Executable(ABC):
    """A compiled stage."""

    is_atomic = False
    """Whether `run` writes within one native call, so that no signal handler sees half of it."""

    @abstractmethod
    def run(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        """Run once. Calls may come from several threads.

        `addresses` holds the stage's inputs, then its results. The caller guarantees that each
        is dense in its declared layout and aligned to its element size, and that whatever is
        written overlaps nothing else. `sizes` follows the order of `Stage.typical_sizes`.

        Each address is in the host's memory, or on a device of the backend's `device_type`. Work
        on a device may still be queued at the return, but the host's memory must be done with.
        """

    def refresh(self) -> None:  # noqa: B027
        """Some of `Stage.frozen` have new values. No run is under way."""

    @abstractmethod
    def explain(self) -> str:
        """What the backend made of the stage, for people to read."""

    def native(self, sizes: Sequence[int], threads: int) -> NativeCall | None:
        """For a library: what `run` does at these sizes. Each calling thread asks for its own."""
        return None

    def stored(self) -> StoredCode:
        """For the entry point in `pullback.loaders` that the code's target names."""
        summary = self.explain().partition("\n")[0]
        raise UnsupportedError(
            f"expected code that can be saved, as that of cpu and cuda can; got {summary}. "
            'Pass target="cpu"'
        )

    @classmethod
    def stored_together(
        cls, stages: Sequence[Self], arguments: Sequence[Sequence[str]]
    ) -> list[StoredCode]:
        """For one file, which holds equal contents once. `arguments` names each one's addresses."""
        return [stage.stored() for stage in stages]


def allocate_on_host(length: int) -> tuple[int, object]:
    memory = np.empty(length, np.uint8)
    return memory.ctypes.data, memory


class _Target:
    """A backend is made without arguments, and raises `UnsupportedError` if it cannot work here."""

    device_type: ClassVar[str] = "cpu"
    """torch's name for the device whose tensors it takes, besides those of the CPU."""
    dtypes: Collection[DTypeLike] = tuple(x for x in DTYPES if not is_half(x))
    """The types that it has. No stage holds any other."""
    runs_tallies: ClassVar[bool] = False
    """Whether it walks a row quickly, element by element. If not, tallies come as parallel sums."""
    runs_chacha20: ClassVar[bool] = False
    """Whether it has code for that cipher. If not, it comes as additions, shifts and xors."""
    runs_loops: ClassVar[bool] = False
    """Whether it takes scans, or their repeats. If not, Python runs a body's stage at each step."""

    @classmethod
    def variant(cls, name: str) -> Backend:
        """The backend for a target such as `cuda:sm_90`, given what follows the colon."""
        raise UnsupportedError(f"expected no variant after the colon, got {name!r}")

    def allocate(self, length: int) -> tuple[int, object]:
        """Bytes for a tensor that passes between stages: their address, and their owner."""
        return allocate_on_host(length)


class GraphBackend(_Target, ABC):
    """Takes the graph as it was written, with calls inlined and checks lifted."""

    @abstractmethod
    def compile(self, stage: Stage) -> Executable: ...


@dataclass(frozen=True)
class Claim:
    """A subgraph for a vendor's library: a node, and all between it and the `operands`."""

    operands: tuple[Node, ...]
    library: GraphBackend
    """Compiles the subgraph as a stage of its own, with one output."""
    layouts: Sequence[Layout] | None = None
    """Of the operands and then the result. By default all are row-major."""


class KernelBackend(_Target, ABC):
    """Takes fused kernels, with every layout chosen."""

    target_description: Target = Target()
    """What lowering is to assume of the hardware."""

    @abstractmethod
    def compile(self, plan: Plan) -> Executable: ...

    def recall(self, fingerprint: str, plan: Callable[[], Plan]) -> Executable:
        """`compile(plan())`. A backend that keeps stages by their fingerprints can skip both."""
        return self.compile(plan())

    def claim(self, node: Node) -> Claim | None:
        """Give a subgraph to a library. Nodes are offered from the outputs backwards."""
        return None

    @property
    def runs_calls(self) -> bool:
        """Whether it takes a claim as a `LibraryCall`. If not, the stage is cut around each."""
        return False

    def link(self, stage: Executable, callees: Sequence[tuple[Stage, Executable]]) -> Executable:
        """Given `runs_calls`: one of its own stages, with what that stage's calls stand for."""
        raise NotImplementedError


Backend: TypeAlias = GraphBackend | KernelBackend
