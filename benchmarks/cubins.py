"""Compile every kernel of the workloads for NVIDIA's GPUs, and check what the assembler reports."""

from __future__ import annotations

from collections.abc import Sequence
from unittest import mock

from benchmarks.contest import Peers, Workload
from pullback.backends import Executable
from pullback.backends.cuda import CudaBackend, nvrtc
from pullback.backends.gpu import Code, LaunchList
from pullback.compiler import driver
from pullback.compiler.compiled_graph import CompiledGraph

ARCHITECTURES = ("sm_80", "sm_90")
REGISTERS_PER_BLOCK = 1 << 16
STATIC_SHARED_BYTES = 48 << 10


class _Recorder(CudaBackend):
    def __init__(self) -> None:
        super().__init__(ARCHITECTURES[0])
        self.codes: dict[Code, None] = {}

    def load(self, launches: LaunchList) -> Executable:
        self.codes.update((launch.code, None) for launch in launches.launches)
        return super().load(launches)


def report(workloads: Sequence[Workload]) -> str | None:
    """Print a table. Returns a message if a kernel spills or cannot be launched."""
    print("| Workload | GPU | Kernels | Most registers | Most shared bytes | Spilled bytes |")
    print("|---|---|--:|--:|--:|--:|")
    faulty = []
    # Inference runs saved files, which are for CPUs.
    for workload in (x for x in workloads if x.family != "infer"):
        codes = _kernels_of(workload)
        for architecture in ARCHITECTURES:
            cubins = {code: nvrtc.compile_cubin(code.source, architecture) for code in codes}
            faulty += [
                f"{code.symbol} of {workload.name} on {architecture}"
                for code, cubin in cubins.items()
                if cubin.spilled_bytes
                or cubin.registers * code.threads > REGISTERS_PER_BLOCK
                or cubin.shared_bytes > STATIC_SHARED_BYTES
            ]
            usage = [(x.registers, x.shared_bytes, x.spilled_bytes) for x in cubins.values()]
            cells = workload.name, architecture, len(codes), *map(max, zip(*usage, strict=True))
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return f"these spill or exceed a limit: {', '.join(faulty)}" if faulty else None


def _kernels_of(workload: Workload) -> list[Code]:
    """Call pullback as the benchmark does, but compile for a GPU and launch nothing."""
    recorder = _Recorder()
    with (
        mock.patch.object(driver, "backend_for", return_value=recorder),
        mock.patch.object(CompiledGraph, "launch"),
    ):
        for run in workload.shape.contest(Peers.EAGER).ours.values():
            run()
    return list(recorder.codes)
