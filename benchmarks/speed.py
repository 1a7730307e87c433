"""Every workload against its peers."""

from __future__ import annotations

import itertools
import platform
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks import convolutions, embeddings, privacy, sampling, steps
from benchmarks.contest import Contest, Workload, median_seconds
from benchmarks.roofline import Roofline, count_flops
from benchmarks.tables import table
from pullback.backends.cpu import profile
from pullback.backends.cpu.machine import this_machine

_ALL = [w for part in (convolutions, sampling, embeddings, steps, privacy) for w in part.WORKLOADS]
WORKLOADS = sorted(_ALL, key=lambda workload: workload.family == "odd")
TARGETS = {"conv": 1.4, "grid": 3, "deform": 20, "tt": 8, "step": 1.6, "private": 2.5}
COLUMNS = "Workload", "ms:", "Channels-last, ms:", "Ratio:", "Each peer", "Share of the limit:"


@dataclass(frozen=True)
class Result:
    workload: Workload
    ours: Sequence[float]
    """Seconds in the default memory format, and then in any other."""
    peers: dict[str, float]
    """The seconds of each, in its faster memory format."""
    baselines: dict[str, float]
    share: str

    @property
    def ratio(self) -> float:
        return min(self.peers.values()) / self.ours[0]

    @property
    def cells(self) -> list[str]:
        default, channels_last, *_ = *(f"{1e3 * seconds:.3g}" for seconds in self.ours), "–"
        each = ", ".join(f"{name} {s / self.ours[0]:.2f}×" for name, s in self.peers.items())
        return [self.workload.name, default, channels_last, f"{self.ratio:.2f}×", each, self.share]


class Race:
    def __init__(self, target: str, with_torch_compile: bool, seconds: float, profiles: bool):
        self._target, self._with_torch_compile = target, with_torch_compile
        self._seconds, self._profiles = seconds, profiles
        self._roofline = Roofline.measured() if target == "cpu" else None
        self.results: list[Result] = []
        # cuDNN searches for its fastest kernels. TF32 would miss the tolerance that all must meet.
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False

    def report(self, workloads: Sequence[Workload]) -> Iterator[str]:
        yield f"{self._hardware()}; torch {torch.__version__}.\n"
        yield from table(COLUMNS, (self._run(workload).cells for workload in workloads))
        yield ""
        yield from table(("Family", "Geometric mean:", "Target:"), self._means())
        yield ""
        for result in self.results:
            for name, seconds in result.baselines.items():
                cost = result.ours[0] / seconds
                yield f"- {result.workload.name} takes {cost:.2f}× the time of {name}."

    def _hardware(self) -> str:
        if self._target == "cuda":
            name, cudnn = torch.cuda.get_device_name(), torch.backends.cudnn.version()
            return f"{name}; cuDNN {cudnn}, without TF32"
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        return (
            f"{next(iter(names), platform.machine())}: {this_machine()}; "
            f"{torch.get_num_threads()} threads, which reach {self._roofline}"
        )

    def _run(self, workload: Workload) -> Result:
        with torch.device(self._target):
            contest = workload.build(self._with_torch_compile)
        contest.compare()
        runs = {**contest.ours, **contest.peers, **contest.baselines}
        seconds = median_seconds(runs, self._seconds)
        ours, peers = [seconds[name] for name in contest.ours], {}
        for name in sorted(contest.peers, key=seconds.__getitem__):
            peers.setdefault(name.removesuffix(", channels-last"), seconds[name])
        baselines = {name: seconds[name] for name in contest.baselines}
        share = "–"
        if self._roofline and (work := contest.work):
            share = self._roofline.share(count_flops(work.in_torch), work.traffic, ours[0])
        if self._profiles:
            _print_profiles(contest)
        self.results.append(Result(workload, ours, peers, baselines, share))
        return self.results[-1]

    def _means(self) -> Iterator[list[str]]:
        for family, results in itertools.groupby(self.results, lambda r: r.workload.family):
            mean = statistics.geometric_mean(result.ratio for result in results)
            yield [family, f"{mean:.2f}×", f"{TARGETS[family]}×" if family in TARGETS else "–"]


def _print_profiles(contest: Contest) -> None:
    for name, run in contest.ours.items():
        with profile() as kernels:
            for _ in range(10):
                run()
        print(f"\n{name}\n{kernels.table()}\n")
