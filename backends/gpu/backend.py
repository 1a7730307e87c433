"""The base of every backend that uses the GPU schedules."""

from __future__ import annotations

import pickle
from abc import abstractmethod
from collections.abc import Callable, Sequence

from pullback.backends import cache
from pullback.backends.contract import Executable, KernelBackend, StoredCode
from pullback.backends.gpu.hardware import Gpu
from pullback.backends.gpu.launches import LaunchList
from pullback.backends.gpu.sequence import sequence
from pullback.ir import dump
from pullback.ir.kernels import Plan, Target
from pullback.ir.lazy import cached_property


class GpuBackend(KernelBackend):
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        # Threads take points wherever rows end, so no row is too short.
        self.target_description = Target(cache_bytes=gpu.cache_bytes, short_row=1)

    @abstractmethod
    def load(self, launches: LaunchList) -> Executable:
        """Compile the list's source code into something that runs its launches."""

    def compile(self, plan: Plan) -> GpuStage:
        return GpuStage(self, sequence(plan, self.gpu), lambda: plan)

    def recall(self, fingerprint: str, plan: Callable[[], Plan]) -> Executable:
        """The launch list is kept, so a warm start neither lowers nor schedules."""
        if type(self).compile is not GpuBackend.compile:
            return self.compile(plan())
        key = cache.cache_key(self.gpu, fingerprint)
        entry = cache.cached(key, lambda: pickle.dumps(sequence(plan(), self.gpu)))
        # Whoever can write to the cache can run code already: it is full of compiled kernels.
        return GpuStage(self, pickle.loads(entry), plan)


class GpuStage(Executable):
    """Code with 32-bit indices and, once a call is too large for those, code with 64-bit ones."""

    def __init__(self, backend: GpuBackend, launches: LaunchList, plan: Callable[[], Plan]) -> None:
        self._backend, self.launches, self._plan = backend, launches, plan
        self.narrow = dump.run_pass("load", backend.load, launches, show=None)

    @cached_property
    def wide(self) -> Executable:
        return self._backend.load(sequence(self._plan(), self._backend.gpu, has_ceilings=False))

    def run(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        (self.narrow if self.launches.admits(sizes) else self.wide).run(addresses, sizes)

    def explain(self) -> str:
        return self.narrow.explain()

    def stored(self) -> StoredCode:
        return self.narrow.stored()
