"""The base of every backend that uses the GPU schedules."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

from pullback.backends.contract import Executable, KernelBackend, StoredCode
from pullback.backends.gpu.hardware import Gpu
from pullback.backends.gpu.launches import LaunchList
from pullback.backends.gpu.sequence import sequence
from pullback.ir import dump
from pullback.ir.kernels import Plan
from pullback.ir.lazy import cached_property


class GpuBackend(KernelBackend):
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    @abstractmethod
    def load(self, launches: LaunchList) -> Executable:
        """Compile the list's source code into something that runs its launches."""

    def compile(self, plan: Plan) -> GpuStage:
        return GpuStage(self, plan)


class GpuStage(Executable):
    """Code with 32-bit indices and, once a call is too large for those, code with 64-bit ones."""

    def __init__(self, backend: GpuBackend, plan: Plan) -> None:
        self._backend, self._plan = backend, plan
        self.launches = dump.run_pass(
            "schedule", sequence, plan, backend.gpu, show=lambda x: x.description
        )
        if dump.is_on():
            for number, launch in enumerate(self.launches.launches, start=1):
                text = f"// {launch.description}\n{launch.code.source}"
                dump.write(f"code/{number:03}-{launch.code.symbol}.txt", text)
        self.narrow = dump.run_pass("load", backend.load, self.launches, show=None)

    @cached_property
    def wide(self) -> Executable:
        return self._backend.load(sequence(self._plan, self._backend.gpu, has_ceilings=False))

    def run(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        (self.narrow if self.launches.admits(sizes) else self.wide).run(addresses, sizes)

    def explain(self) -> str:
        return self.narrow.explain()

    def stored(self) -> StoredCode:
        return self.narrow.stored()
