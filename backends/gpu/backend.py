"""The base of every backend that uses the GPU schedules."""

from __future__ import annotations

import pickle
import re
from abc import abstractmethod
from collections.abc import Callable, Sequence

from pullback.backends import cache
from pullback.backends.contract import Executable, KernelBackend, StoredCode
from pullback.backends.gpu.hardware import Context, Gpu
from pullback.backends.gpu.launches import LaunchList
from pullback.backends.gpu.repeats import with_strips
from pullback.backends.gpu.schedule.walk_tiles import time_of
from pullback.backends.gpu.sequence import sequence
from pullback.ir import dump
from pullback.ir.errors import PullbackError
from pullback.ir.kernels import Kernel, Plan, Target, Walk
from pullback.ir.kernels.printer import format_plan
from pullback.ir.lazy import cached_property
from pullback.ir.types import DTYPES


class GpuBackend(KernelBackend):
    dtypes = DTYPES  # The 16-bit floats need nothing but integers.
    runs_chacha20 = True

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        # Threads take points wherever rows end, so no row is too short.
        self.target_description = Target(
            cache_bytes=gpu.cache_bytes,
            short_row=1,
            has_serial_strips=self.runs_loops,
            time=self._time if gpu.mmas else None,
        )

    def _time(self, step: Kernel | Walk, plan: Plan) -> float:
        return time_of(step, Context(self.gpu, plan.typical_sizes, plan.options))

    @abstractmethod
    def load(self, launches: LaunchList) -> Executable:
        """Compile the list's source code into something that runs its launches."""

    def compile(self, plan: Plan) -> GpuStage:
        return GpuStage(self, lambda: plan)

    def recall(self, fingerprint: str, plan: Callable[[], Plan]) -> Executable:
        """The launch list is kept, so a warm start neither lowers nor schedules."""
        if type(self).compile is not GpuBackend.compile:
            return self.compile(plan())
        key = cache.cache_key(self.gpu, fingerprint)
        if (entry := cache.read(key)) is not None:
            # Whoever can write to the cache can run code already: it is full of compiled kernels.
            return GpuStage(self, plan, pickle.loads(entry))
        stage = GpuStage(self, plan)
        # Programs with other labels have the same fingerprint.
        cache.write(key, pickle.dumps(stage.launches.unlabelled()))
        return stage


class GpuStage(Executable):
    """Code with 32-bit indices and, once a call is too large for those, code with 64-bit ones.

    A list that was recalled lacks the user's labels. They come from the plan, when text needs them.
    """

    def __init__(
        self, backend: GpuBackend, plan: Callable[[], Plan], recalled: LaunchList | None = None
    ) -> None:
        self._backend, self._plan = backend, plan
        self._loaded = recalled or self.launches
        self.narrow = dump.run_pass("load", backend.load, self._loaded, show=None)

    @cached_property
    def launches(self) -> LaunchList:
        return self._sequence(has_ceilings=True)

    @cached_property
    def wide(self) -> Executable:
        return self._backend.load(self._sequence(has_ceilings=False))

    def _sequence(self, has_ceilings: bool) -> LaunchList:
        plan, gpu = self._plan(), self._backend.gpu
        if self._backend.target_description.has_serial_strips:
            plan = dump.run_pass("strips", with_strips, plan, gpu, show=format_plan)
        return sequence(plan, gpu, has_ceilings)

    @cached_property
    def _labelled(self) -> Executable:
        return self.narrow if self._loaded is self.launches else self._backend.load(self.launches)

    def run(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        try:
            (self.narrow if self._loaded.admits(sizes) else self.wide).run(addresses, sizes)
        except PullbackError as error:
            if "<buffer " in (text := str(error)):
                buffers = self.launches.buffers
                error.args = (re.sub(r"<buffer (\d+)>", lambda x: str(buffers[int(x[1])]), text),)
            raise

    def explain(self) -> str:
        return self._labelled.explain()

    def stored(self) -> StoredCode:
        return self._labelled.stored()

    @classmethod
    def stored_together(
        cls, stages: Sequence[GpuStage], arguments: Sequence[Sequence[str]]
    ) -> list[StoredCode]:
        loaded = [stage._labelled for stage in stages]
        return loaded[0].stored_together(loaded, arguments)
