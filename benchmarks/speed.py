"""Every workload against its peers."""

from __future__ import annotations

import dataclasses
import platform
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks import convolutions, embeddings, privacy, sampling, steps
from benchmarks.contest import FEWEST_ROUNDS, Contest, Workload, median_seconds
from benchmarks.roofline import Roofline, count_flops
from benchmarks.tables import table
from pullback.backends.cpu import profile
from pullback.backends.cpu.machine import this_machine

_ALL = [w for part in (convolutions, sampling, embeddings, steps, privacy) for w in part.WORKLOADS]
WORKLOADS = sorted(_ALL, key=lambda workload: workload.family == "odd")
TARGETS = {
    "cpu": {"conv": 1.4, "grid": 3, "deform": 20, "tt": 8, "step": 1.6, "private": 2.5},
    "cuda": {"grid": 1, "deform": 2, "tt": 2, "private": 2},
}
COLUMNS = "Workload", "ms:", "Channels-last, ms:", "Ratio:", "Each peer", "Share of the limit:"


@dataclass(frozen=True)
class Result:
    name: str
    ours: Sequence[float]
    """Seconds in the default memory format, and then in any other."""
    peers: dict[str, float]
    """The seconds of each, in its faster memory format."""
    baselines: dict[str, float]
    share: str = "–"

    @property
    def ratio(self) -> float:
        return min(self.peers.values()) / self.ours[0]

    @property
    def cells(self) -> list[str]:
        default, channels_last, *_ = *(f"{1e3 * seconds:.3g}" for seconds in self.ours), "–"
        each = ", ".join(f"{name} {s / self.ours[0]:.2f}×" for name, s in self.peers.items())
        return [self.name, default, channels_last, f"{self.ratio:.2f}×", each, self.share]


def prepare_peers() -> None:
    """cuDNN searches for its fastest kernels. TF32 would miss the tolerance that all must meet."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def timed(name: str, contest: Contest, budget: float, fewest_rounds: int = FEWEST_ROUNDS) -> Result:
    if not contest.peers:
        raise AssertionError(f"{name}: every peer has failed")
    runs = {**contest.ours, **contest.peers, **contest.baselines}
    seconds = median_seconds(runs, budget, fewest_rounds)
    peers: dict[str, float] = {}
    for peer in sorted(contest.peers, key=seconds.__getitem__):
        peers.setdefault(peer.removesuffix(", channels-last"), seconds[peer])
    baselines = {baseline: seconds[baseline] for baseline in contest.baselines}
    return Result(name, [seconds[ours] for ours in contest.ours], peers, baselines)


def summary(results: Sequence[Result], targets: Mapping[str, float]) -> Iterator[str]:
    """The mean of each family, and what the baselines show."""
    ratios = defaultdict(list)
    for result in results:
        ratios[result.name.partition(".")[0]].append(result.ratio)
    rows = []
    for family, each in ratios.items():
        target = f"{targets[family]}×" if family in targets else "–"
        rows.append([family, f"{statistics.geometric_mean(each):.2f}×", target])
    yield from table(("Family", "Geometric mean:", "Target:"), rows)
    yield ""
    for result in results:
        for name, seconds in result.baselines.items():
            yield f"- {result.name} takes {result.ours[0] / seconds:.2f}× the time of {name}."


class Race:
    def __init__(self, target: str, with_torch_compile: bool, seconds: float, profiles: bool):
        self._target, self._with_torch_compile = target, with_torch_compile
        self._seconds, self._profiles = seconds, profiles
        self._roofline = Roofline.measured() if target == "cpu" else None
        self.results: list[Result] = []
        prepare_peers()

    def report(self, workloads: Sequence[Workload]) -> Iterator[str]:
        yield f"{self._hardware()}; torch {torch.__version__}.\n"
        yield from table(COLUMNS, (self._run(workload).cells for workload in workloads))
        yield ""
        yield from summary(self.results, TARGETS[self._target])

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
        result = timed(workload.name, contest, self._seconds)
        if self._roofline and (work := contest.work):
            share = self._roofline.share(count_flops(work.in_torch), work.traffic, result.ours[0])
            result = dataclasses.replace(result, share=share)
        if self._profiles:
            _print_profiles(contest)
        self.results.append(result)
        return result


def _print_profiles(contest: Contest) -> None:
    for name, run in contest.ours.items():
        with profile() as kernels:
            for _ in range(10):
                run()
        print(f"\n{name}\n{kernels.table()}\n")
