"""Every workload against its peers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from benchmarks.contest import FEWEST_ROUNDS, Contest, Peers, Workload, median_seconds
from benchmarks.roofline import Roofline, count_flops
from benchmarks.tables import geometric_means, table
from pullback.backends.cpu import profile

SECONDS = 8
COLUMNS = (
    "Workload",
    "Shape",
    "ms:",
    "Channels-last, ms:",
    "Ratio:",
    "Fastest peer",
    "Other peers",
    "Share of the limit:",
)


@dataclass(frozen=True)
class Result:
    workload: Workload
    ours: Sequence[float]
    """Seconds in the default memory format, and then in any other."""
    peers: dict[str, float]
    """The seconds of each, in its faster memory format. The fastest comes first."""
    baselines: dict[str, float]
    share: str = "–"

    @property
    def ratio(self) -> float:
        return min(self.peers.values()) / self.ours[0]

    @property
    def cells(self) -> list[str]:
        default, channels_last, *_ = *(f"{float(f'{1e3 * s:.3g}'):g}" for s in self.ours), "–"
        cells = [self.workload.name, str(self.workload.shape), default, channels_last]
        if not self.peers:
            return [*cells, "–", "–", "–", self.share]
        fastest, *slower = self.peers
        others = ", ".join(f"{name} {self.peers[name] / self.ours[0]:.2f}×" for name in slower)
        return [*cells, f"{self.ratio:.2f}×", fastest, others or "–", self.share]


def prepare_peers() -> None:
    """cuDNN searches for its fastest kernels. TF32 would miss the tolerance that all must meet."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def timed(
    workload: Workload, contest: Contest, budget: float, fewest_rounds: int = FEWEST_ROUNDS
) -> Result:
    runs = {**contest.ours, **contest.peers, **contest.baselines}
    seconds = median_seconds(runs, budget, fewest_rounds, contest.lead_in)
    peers: dict[str, float] = {}
    for peer in sorted(contest.peers, key=seconds.__getitem__):
        peers.setdefault(peer.removesuffix(", channels-last"), seconds[peer])
    baselines = {baseline: seconds[baseline] for baseline in contest.baselines}
    return Result(workload, [seconds[ours] for ours in contest.ours], peers, baselines)


def summary(results: Sequence[Result]) -> Iterator[str]:
    """The mean of each group, and what the baselines show."""
    ratios = [(result.workload.group, result.ratio) for result in results if result.peers]
    for group, mean in geometric_means(ratios).items():
        if sum(each == group for each, _ in ratios) > 1:
            yield f"- Geometric mean of {group}: {mean:.2f}×."
    for result in results:
        for name, seconds in result.baselines.items():
            multiple = result.ours[0] / seconds
            yield f"- {result.workload.name} takes {multiple:.2f}× the time of {name}."


def report(
    workloads: Sequence[Workload], target: str, peers: Peers, seconds: float, profiles: bool
) -> Iterator[str]:
    prepare_peers()
    roofline = Roofline.measured() if target == "cpu" else None
    results = []

    def row(workload: Workload) -> list[str]:
        with torch.device(target):
            contest = workload.shape.contest(peers)
        contest.compare()
        result = timed(workload, contest, seconds)
        if roofline and (work := contest.work):
            share = roofline.share(count_flops(work.in_torch), work.traffic, result.ours[0])
            result = dataclasses.replace(result, share=share)
        if profiles:
            _print_profiles(contest)
        results.append(result)
        return result.cells

    yield from table(COLUMNS, map(row, workloads))
    yield ""
    yield from summary(results)
    if roofline:
        yield f"- The limits are {roofline}."


def _print_profiles(contest: Contest) -> None:
    for name, run in contest.ours.items():
        with profile() as kernels:
            for _ in range(10):
                run()
        print(f"\n{name}\n{kernels.table()}\n")
