"""Compile a plan: schedule each distinct kernel, fetch or build its object, and link them."""

from __future__ import annotations

import dataclasses
import hashlib
import pickle
from collections.abc import Callable, Sequence

import numpy as np

from pullback.backends import cache
from pullback.backends.contract import Executable, KernelBackend
from pullback.backends.cpu import tuning
from pullback.backends.cpu.aot.library import Linkable
from pullback.backends.cpu.executable import NativeStage
from pullback.backends.cpu.launches import Chooser, Launch, Launches, sequence, untuned
from pullback.backends.cpu.machine import MACHINES, Machine, this_machine
from pullback.backends.cpu.objects import Objects
from pullback.backends.cpu.table import Table, runner_source
from pullback.backends.cpu.wasm.executable import WasmStage
from pullback.backends.runtime.linked import LinkedStage
from pullback.ir import Stage, dump, limits
from pullback.ir.errors import UnsupportedError
from pullback.ir.kernels import Buffer, Plan
from pullback.ir.types import DTYPES


class CpuBackend(KernelBackend):
    dtypes = DTYPES
    runs_tallies = True
    runs_chacha20 = True
    runs_loops = True

    def __init__(self, machine: Machine | None = None) -> None:
        self.machine = machine or this_machine()
        self._stage = WasmStage if self.machine.is_wasm else NativeStage
        # Two vectors, and no less than a cache line.
        panel = max(2 * self.machine.vector_bytes, 64)
        self.target_description = dataclasses.replace(self.target_description, panel_bytes=panel)

    @classmethod
    def variant(cls, name: str) -> CpuBackend:
        if name not in MACHINES:
            raise UnsupportedError(
                f"cpu: expected a variant among {', '.join(MACHINES)}, check; got {name!r}"
            )
        return cls(MACHINES[name])

    @property
    def runs_calls(self) -> bool:
        """Not in a subclass that has stages of its own, which know nothing of calls."""
        own = all(getattr(type(self), x) is getattr(CpuBackend, x) for x in ("compile", "recall"))
        return own and not self.machine.is_wasm

    def link(self, stage: Executable, callees: Sequence[tuple[Stage, Executable]]) -> Executable:
        arities = [len(own.graph.inputs) + 1 for own, _ in callees]
        return LinkedStage(stage, [executable for _, executable in callees], arities)

    def recall(self, fingerprint: str, plan: Callable[[], Plan]) -> Executable:
        key = cache.cache_key(type(self).__qualname__, self.machine, fingerprint)
        if (entry := cache.read(key)) is not None:
            # Whoever can write to the cache can run code already: it is full of object files.
            return self._stage(pickle.loads(entry), lambda: sequence(plan(), self.machine))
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
        with Objects(self.machine) as objects:
            # A dump times each pass by itself.
            on_scheduled = (lambda code: None) if dump.is_on() else objects.start
            launches = self.placed(sequence(plan, self.machine, choose, on_scheduled))
            if isinstance(length := launches.arena.size, int):
                limit = limits.WASM_BYTES if self.machine.is_wasm else limits.WORKSPACE_BYTES
                limit.require(length, "a call's working memory")
            table = Table(launches)
            sources = runner_source(self.machine), table.source()
            code = dump.run_pass(
                "generate_code", objects.finish, launches.kernels, sources, show=None
            )
            if dump.is_on():
                objects.dump(launches.kernels)
        constants = [np.array(constant) for constant in plan.constants.values()]
        linkable = Linkable(
            self.machine,
            code,
            table.symbol,
            constants,
            table.frame,
            launches.is_parallel,
            *_prepared(launches, plan),
        )
        return dump.run_pass(
            "link", self._stage, linkable, lambda: launches, show=NativeStage.explain
        )

    def placed(self, launches: Launches) -> Launches:
        """A chance to put buffers elsewhere."""
        return launches


def _prepared(launches: Launches, plan: Plan) -> tuple[int, list[int], str]:
    """The bytes of the prepared weights, the arguments that they come from, and how."""
    if (preparation := launches.preparation) is None:
        return 0, [], ""
    steps = [step for step in preparation.steps if isinstance(step, Launch)]
    assert len(steps) == len(preparation.steps)
    touched = dict.fromkeys(buffer for step in steps for buffer in step.buffers)
    positions = {x: i for i, x in enumerate(plan.arguments)}
    sources = [x for x in touched if x in positions]
    places: dict[Buffer, object] = {
        **preparation.arena.offsets,
        **{x: f"source {i}" for i, x in enumerate(sources)},
        **{x: hashlib.sha256(y.tobytes()).digest() for x, y in plan.constants.items()},
    }
    work = [
        (x.code.key, [*map(str, x.code.parameters.values())], [*map(places.get, x.buffers)])
        for x in steps
    ]
    return int(preparation.memory.count), [positions[x] for x in sources], cache.cache_key(work)
