"""Compile every kernel of the workloads for NVIDIA's GPUs, and check what the assembler reports."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from unittest import mock

import torch

import pullback as pb
from benchmarks.contest import Peers, Workload
from pullback.backends import Executable, KernelBackend
from pullback.backends.cuda import CudaBackend, nvrtc
from pullback.backends.gpu import Code, LaunchList
from pullback.backends.gpu.launches import build_all
from pullback.compiler import driver
from pullback.compiler.compiled_graph import CompiledGraph
from pullback.torch import tf32

ARCHITECTURES = ("sm_80", "sm_90")
REGISTERS_PER_BLOCK = 1 << 16
SHARED_BYTES = 99 << 10
# A private step never rounds to TF32.
PRIVATE = ("private", "price")
UNDER_AUTOCAST = ("conv", "attention", "step", "lm", *PRIVATE)


class _Recorder(CudaBackend):
    # A stage from the cache has no descriptions.
    recall = KernelBackend.recall

    def __init__(self) -> None:
        super().__init__(ARCHITECTURES[0])
        self.descriptions: dict[Code, str] = {}

    def load(self, launches: LaunchList) -> Executable:
        self.descriptions |= {launch.code: launch.description for launch in launches.launches}
        return super().load(launches)


def report(workloads: Sequence[Workload]) -> str | None:
    """Print a table. Returns a message if a kernel spills, cannot launch, or lacks tensor cores."""
    print(
        "| Workload | In | Kernels | On tensor cores | Too thin | Most registers "
        "| Most shared bytes | Spilled bytes |\n|---|---|--:|--:|--:|--:|--:|--:|"
    )
    faults = []
    # Inference runs saved files, which are for CPUs.
    for workload in (x for x in workloads if x.family != "infer"):
        modes = ["float32"] if workload.family in PRIVATE else ["float32", "tf32"]
        for mode in modes + ["bfloat16"] * (workload.family in UNDER_AUTOCAST):
            cells, found = _checked(_kernels_of(workload, mode), needs_mma=mode != "float32")
            print(f"| {workload.name} | {mode} | {' | '.join(map(str, cells))} |", flush=True)
            faults += [f"{workload.name} in {mode}: {fault}" for fault in found]
    return "\n".join(faults) or None


def _checked(descriptions: dict[Code, str], needs_mma: bool) -> tuple[list[int], list[str]]:
    faults, cubins, codes = [], [], list(descriptions)
    for architecture in ARCHITECTURES:
        compile_ = functools.partial(nvrtc.compile_cubin, architecture=architecture)
        cubins += (own := build_all(compile_, [code.source for code in codes]))
        faults += [
            f"spills or exceeds a limit on {architecture}: {descriptions[code]}"
            for code, cubin in zip(codes, own, strict=True)
            if cubin.spilled_bytes
            or cubin.registers * code.threads > REGISTERS_PER_BLOCK
            or cubin.shared_bytes + code.shared_bytes > SHARED_BYTES
        ]
    kernels = {code: code.source.partition("__global__")[2] for code in codes}
    with_mma = [code for code in codes if "mma_" in kernels[code]]
    thin = [code for code in codes if "too thin" in descriptions[code]]
    products = [code for code in codes if code.symbol in ("pullback_contraction", "pullback_walk")]
    if needs_mma:
        plain = (code for code in products if code not in with_mma and code not in thin)
        faults += [f"no tensor cores: {descriptions[code]}" for code in plain]
    most = (
        max(cubin.registers for cubin in cubins),
        max(code.shared_bytes for code in codes),
        max(cubin.spilled_bytes for cubin in cubins),
    )
    return [len(codes), len(with_mma), len(thin), *most], faults


def _kernels_of(workload: Workload, mode: str) -> dict[Code, str]:
    """Call pullback as the benchmark does, but compile for a GPU and launch nothing."""
    recorder = _Recorder()
    with (
        mock.patch.object(driver, "backend_for", return_value=recorder),
        mock.patch.object(CompiledGraph, "launch"),
        _computing_in(mode),
    ):
        # With peers, there is a second contestant in the channels-last format.
        peers = Peers.EAGER if mode == "float32" else Peers.NONE
        for run in workload.shape.contest(peers).ours.values():
            run()
    return recorder.descriptions


@contextlib.contextmanager
def _computing_in(mode: str) -> Iterator[None]:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = mode == "tf32"
    for_target, conv2d = tf32.for_target, pb.nn.functional.conv2d

    def as_on_a_gpu(*tensors: torch.Tensor, **geometry: int) -> torch.Tensor:
        """Under autocast, the layer narrows only a GPU's tensors."""
        return conv2d(*(x.bfloat16() if mode == "bfloat16" else x for x in tensors), **geometry)

    with (
        mock.patch.object(tf32, "for_target", lambda _, options: for_target("cuda", options)),
        mock.patch.object(pb.nn.functional, "conv2d", as_on_a_gpu),
        torch.autocast("cpu", torch.bfloat16, enabled=mode == "bfloat16"),
    ):
        yield
