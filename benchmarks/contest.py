"""What a workload is, and how its contestants are timed."""

from __future__ import annotations

import enum
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from random import Random
from typing import Protocol, Self, TypeVar

import torch

Run = Callable[[], object]
Key = TypeVar("Key")

_WARM_UP_ROUNDS = 2
FEWEST_ROUNDS = 11
# A short call is repeated, so that the timer and a cold cache do not decide the result.
_SHORTEST_SAMPLE = 0.02


class Peers(enum.Enum):
    NONE = enum.auto()
    EAGER = enum.auto()
    ALL = enum.auto()
    """With `torch.compile`."""


class WrongPeerError(AssertionError):
    """All of pullback's results are right, but a peer's are not."""


@dataclass(frozen=True)
class Work:
    """What any contestant has to do."""

    in_torch: Run
    """Its arithmetic, in eager torch."""
    traffic: int
    """The bytes that come in and go out."""


@dataclass(frozen=True)
class Contest:
    """Callables that do the same work, on torch's default device."""

    ours: Mapping[str, Run]
    """The first is the one that counts: what a user gets with torch's default memory format."""
    peers: Mapping[str, Run]
    compare: Run
    """Raises unless all of them are right. It must come before any other run."""
    work: Work | None
    baselines: Mapping[str, Run] = field(default_factory=dict)
    """Callables that do less, and are timed alongside to show what the rest costs."""
    lead_in: float = 0
    """Seconds that each runs untimed before its turn, so that other pools' threads go to sleep."""


class Shape(Protocol):
    """All that defines a workload. It can be pickled, and `str` describes it."""

    @property
    def size(self) -> float:
        """In proportion to the arithmetic, among shapes of its kind."""

    def varied(self, random: Random) -> Self:
        """One of its kind, with each length, width and rank drawn by `near`."""

    def contest(self, peers: Peers) -> Contest: ...


@dataclass(frozen=True)
class Workload:
    name: str
    shape: Shape

    @property
    def family(self) -> str:
        return self.name.partition(".")[0]

    @property
    def group(self) -> str:
        """Those that share a geometric mean."""
        return f"{self.family}, drawn" if "~" in self.name else self.family

    def drawn(self, seed: int, number: int) -> Workload:
        """Another of about this size. It does not depend on what else is drawn."""
        name = f"{self.name}~{number}"
        random = Random(f"{name} {seed}")
        while True:
            shape = self.shape.varied(random)
            if 2 / 3 <= shape.size / self.shape.size <= 3 / 2:
                return Workload(name, shape)


def near(random: Random, length: int) -> int:
    """An odd number, from about half of `length` to twice it. 1 stays 1."""
    return int(length * 2 ** random.uniform(-1, 1)) | 1


def formats(peers: Peers, x: torch.Tensor) -> dict[str, torch.memory_format]:
    """The memory formats in which to give x, by the ending of a contestant's name."""
    if peers is Peers.NONE or x.ndim != 4:
        return {"": torch.contiguous_format}
    return {"": torch.contiguous_format, ", channels-last": torch.channels_last}


def wrong(contestant: str, how: str) -> AssertionError:
    """What `compare` raises. It looks at pullback's contestants first."""
    kind = AssertionError if contestant.startswith("pullback") else WrongPeerError
    return kind(f"{contestant} is off by {how}")


def median_seconds(
    runs: Mapping[Key, Run], budget: float, fewest_rounds: int = FEWEST_ROUNDS, lead_in: float = 0
) -> dict[Key, float]:
    """Time the callables in turn, round after round, so that drift hits all of them alike."""
    for _ in range(_WARM_UP_ROUNDS):
        first = {name: _seconds(run, 1) for name, run in runs.items()}
    repeats = {name: max(1, round(_SHORTEST_SAMPLE / first[name])) for name in runs}
    one_round = sum(repeats[name] * first[name] + lead_in for name in runs)
    rounds = range(max(fewest_rounds, round(budget / one_round)))
    samples = [[_seconds(runs[name], repeats[name], lead_in) for name in runs] for _ in rounds]
    return dict(zip(runs, map(statistics.median, zip(*samples, strict=True)), strict=True))


def _seconds(run: Run, repeats: int, lead_in: float = 0) -> float:
    until = time.perf_counter() + lead_in
    while lead_in and time.perf_counter() < until:
        run()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats
