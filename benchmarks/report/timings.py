"""Cases that measure. Each compiles while others do, and is timed alone."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from benchmarks import speed
from benchmarks.contest import Contest, Peers, Run, Workload, WrongPeerError, median_seconds
from benchmarks.report.filling import FILLING, REHEARSED
from benchmarks.report.worker import Skip, wait_for_turn
from benchmarks.workloads import LISTED, SMALL
from pullback.backends import backend_for
from pullback.backends.cuda.sim.kernels import SimulatedKernel
from pullback.backends.gpu import Launch
from pullback.backends.gpu.backend import GpuStage
from pullback.compiler import driver

_WORKLOADS = {
    name: Workload(name, shape) for name, shape in (LISTED | SMALL | FILLING | REHEARSED).items()
}
THREAD_COUNTS = (1, 2, 4, 8, 16)
_PROFILED_CALLS = 5
# On one thread, a call may take seconds.
_ROUNDS_ON_THREADS = 5


@dataclass(frozen=True)
class Kernel:
    description: str
    launches: int
    seconds: float
    """Of all its launches in one call."""


@dataclass(frozen=True)
class Kernels:
    ours: list[Kernel]
    """The slowest first."""
    peers: dict[str, float]
    """The seconds that the GPU works for one call."""


@dataclass(frozen=True)
class Scaling:
    ours: dict[int, float]
    """The seconds on each number of threads."""
    on_all_threads: speed.Result


def race(name: str, target: str, peers: Peers, has_tf32: bool = False) -> speed.Result:
    """Results are compared without TF32, whose errors the part `precision` checks."""
    contest = _contest(name, target, peers)
    _compare(contest)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = has_tf32
    for run in (*contest.ours.values(), *contest.baselines.values()):
        run()
    _take_turn()
    return speed.timed(_WORKLOADS[name], contest, budget=0.5)


def kernels(name: str, target: str) -> Kernels:
    """From CUPTI's trace, which slows all later launches. So this is no part of the race."""
    contest = _contest(name, target, Peers.EAGER)
    ours = next(iter(contest.ours.values()))
    peers = dict(itertools.islice(contest.peers.items(), 1))
    # These compile, and start the profiler.
    for run in (ours, *peers.values()):
        run()
    _trace(ours, target)
    _take_turn()
    with _recorded_launches() as launches:
        events = [event for event in _trace(ours, target) if event[0].startswith("pullback_")]
    busy = {}
    for peer, run in peers.items():
        run()
        busy[peer] = sum(seconds for _, seconds in _trace(run, target)) / _PROFILED_CALLS
    return Kernels(_matched(launches, events), busy)


def threads(name: str) -> Scaling:
    if importlib.util.find_spec("tvm_ffi_orcjit") is None:
        raise Skip("the cpu target needs the linker's archive")
    contest = _contest(name, "cpu", Peers.EAGER)
    _compare(contest)
    *fewer, most = (count for count in THREAD_COUNTS if count <= len(os.sched_getaffinity(0)))
    ours, seconds = next(iter(contest.ours.values())), {}
    wait_for_turn()
    for count in fewer:
        torch.set_num_threads(count)
        seconds |= median_seconds({count: ours}, 0.3, _ROUNDS_ON_THREADS)
    torch.set_num_threads(most)
    result = speed.timed(_WORKLOADS[name], contest, 0.5, _ROUNDS_ON_THREADS)
    return Scaling(seconds | {most: result.ours[0]}, result)


def _contest(name: str, target: str, peers: Peers) -> Contest:
    if name.startswith("lm.") and importlib.util.find_spec("transformers") is None:
        raise Skip("transformers is missing")
    device = backend_for(target).device_type
    # Workloads follow their tensors, which in a rehearsal lie on the CPU.
    driver.backend_for = lambda asked: backend_for(target if asked == device else asked)
    speed.prepare_peers()
    torch.backends.cudnn.deterministic = True  # until the turn
    with torch.device(device):
        return _WORKLOADS[name].shape.contest(peers)


def _compare(contest: Contest) -> None:
    try:
        contest.compare()
    except WrongPeerError as error:
        # It is timed all the same, which can only favour the peers.
        print(error)
        for run in contest.peers.values():
            run()


def _take_turn() -> None:
    # torch remembers cuDNN's fastest kernels for each value of this. So it now searches again,
    # among all of them, and with nothing else on the GPU.
    torch.backends.cudnn.deterministic = False
    # Other cases may need what the oracle in float64 has taken.
    torch.cuda.empty_cache()
    wait_for_turn()


def _trace(run: Run, target: str) -> list[tuple[str, float]]:
    """The name and the seconds of everything that the device does in some calls, in order."""
    launch = SimulatedKernel.launch

    def annotated(kernel: SimulatedKernel, *arguments: Any) -> None:
        with record_function(kernel.code.symbol):
            launch(kernel, *arguments)

    device = backend_for(target).device_type
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    with (
        mock.patch.object(SimulatedKernel, "launch", annotated),
        profile(activities=[getattr(ProfilerActivity, device.upper())]) as trace,
    ):
        for _ in range(_PROFILED_CALLS):
            run()
        synchronize()
    events = [event for event in trace.events() if event.device_type.name == device.upper()]
    events.sort(key=lambda event: event.time_range.start)
    return [(event.name, event.time_range.elapsed_us() / 1e6) for event in events]


@contextlib.contextmanager
def _recorded_launches() -> Iterator[list[Launch]]:
    launches: list[Launch] = []
    run = GpuStage.run

    def recording(stage: GpuStage, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        launches.extend(launch for launch, _ in stage.launches.call(sizes).launches)
        run(stage, addresses, sizes)

    with mock.patch.object(GpuStage, "run", recording):
        yield launches


def _matched(launches: Sequence[Launch], events: Sequence[tuple[str, float]]) -> list[Kernel]:
    """Kernels share a few symbols, so only their order tells which is which."""
    if not events:
        raise AssertionError(f"expected {len(launches)} launches in the trace, got none")
    symbols = [symbol for symbol, _ in events]
    if symbols == [launch.code.symbol for launch in launches]:
        first: dict[object, str] = {}
        names = [first.setdefault(launch.code, launch.description) for launch in launches]
    else:
        note = f"the trace has {len(events)} of {len(launches)} launches"
        names = [f"Every {symbol}, since {note}" for symbol in symbols]
    times = defaultdict(list)
    for name, (_, seconds) in zip(names, events, strict=True):
        times[name].append(seconds)
    found = [
        Kernel(name, round(len(each) / _PROFILED_CALLS), sum(each) / _PROFILED_CALLS)
        for name, each in times.items()
    ]
    return sorted(found, key=lambda kernel: kernel.seconds, reverse=True)
