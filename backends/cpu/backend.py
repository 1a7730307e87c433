"""Compile a plan: schedule each distinct kernel, fetch or build its object, and link them."""

from __future__ import annotations

import importlib
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pullback.backends import cache
from pullback.backends.cache import cache_key
from pullback.backends.common.progress import tracked
from pullback.backends.contract import Executable, KernelBackend
from pullback.backends.cpu.aot.library import Linkable
from pullback.backends.cpu.executable import NativeStage
from pullback.backends.cpu.launches import Chooser, KernelCode, Launches, sequence, untuned
from pullback.backends.cpu.machine import MACHINES, Machine, this_machine
from pullback.backends.cpu.schedule import Context
from pullback.backends.cpu.tools import tuning
from pullback.backends.runtime import threads
from pullback.ir import Array, dump, limits
from pullback.ir.errors import UnsupportedError
from pullback.ir.kernels import Plan


class CpuBackend(KernelBackend):
    runs_tallies = True

    def __init__(self, machine: Machine | None = None) -> None:
        self.machine = machine or this_machine()

    @classmethod
    def variant(cls, name: str) -> CpuBackend:
        if name == "check":
            from pullback.backends.cpu.tools.guard_pages import FencedBackend

            return FencedBackend()
        if name not in MACHINES:
            raise UnsupportedError(
                f"cpu: expected a variant among {', '.join(MACHINES)}, check; got {name!r}"
            )
        return cls(MACHINES[name])

    def recall(self, fingerprint: str, plan: Callable[[], Plan]) -> Executable:
        key = cache_key(type(self).__qualname__, self.machine, fingerprint)
        if (entry := cache.read(key)) is not None:
            # Whoever can write to the cache can run code already: it is full of object files.
            return NativeStage(pickle.loads(entry), lambda: self._launches(plan()))
        stage = self.compile(planned := plan())
        # Winners of tuning are kept for each kernel, and may be replaced.
        if isinstance(stage, NativeStage) and not planned.options.tune:
            cache.write(key, pickle.dumps(stage.linkable))
        return stage

    def compile(self, plan: Plan) -> Executable:
        if not plan.options.tune:
            return self.build(plan)
        if self.machine.mismatch:
            raise UnsupportedError(
                f"tune=True times code for cpu:{self.machine.name} here: {self.machine.mismatch}"
            )
        winners = dump.run_pass("tune", tuning.winners, plan, self.machine, self.build, show=None)
        return self.build(plan, winners)

    def build(self, plan: Plan, choose: Chooser = untuned) -> NativeStage:
        return self.linked(self._launches(plan, choose), list(plan.constants.values()))

    def linked(self, launches: Launches, constants: Sequence[Array]) -> NativeStage:
        if isinstance(length := launches.arena.size, int):
            limits.WORKSPACE_BYTES.require(length, "a call's working memory")
        objects = dump.run_pass("generate_code", self.objects, launches, show=None)
        if dump.is_on():
            _codegen().dump_code(launches, self.machine)
        linkable = Linkable.of(launches, self.machine, objects, constants)
        return dump.run_pass(
            "link", NativeStage, linkable, lambda: launches, show=NativeStage.explain
        )

    def _launches(self, plan: Plan, choose: Chooser = untuned) -> Launches:
        return sequence(plan, Context(self.machine, plan.typical_sizes), choose)

    def objects(self, launches: Launches) -> list[bytes]:
        """Everything that the stage is linked from."""
        machine = self.machine

        def kernel(code: KernelCode) -> bytes:
            return cache.cached(code.key, lambda: _codegen().kernel_object(code, machine))

        runtime = cache.cached(cache_key(machine), lambda: _codegen().runtime_object(machine))
        entry_key = cache_key(launches.signature(), machine)
        # LLVM runs without the interpreter's lock.
        with ThreadPoolExecutor(min(threads.thread_count(), 8)) as pool:
            entry = pool.submit(
                cache.cached, entry_key, lambda: _codegen().entry_object(launches, machine)
            )
            kernels = list(tracked(pool.map(kernel, launches.kernels), len(launches.kernels)))
            return [runtime, entry.result(), *kernels]


def _codegen() -> Any:
    """Importing TVM takes a second, which a warm cache need not spend."""
    return importlib.import_module("pullback.backends.cpu.codegen.objects")
