"""The report and its log, both up to date after every case."""

from __future__ import annotations

import textwrap
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import speed
from benchmarks.report.supervisor import Case
from benchmarks.report.timings import THREAD_COUNTS, Kernels, Scaling
from benchmarks.report.worker import Outcome, Status
from benchmarks.tables import table

_UNFINISHED = "unfinished"


class Report:
    def __init__(self, folder: Path, cases: Sequence[Case], start: float) -> None:
        self._page, self._log = folder / "report.md", folder / "log.txt"
        self._cases, self._start = cases, start
        self._outcomes: dict[Case, Outcome] = {}
        folder.mkdir(parents=True, exist_ok=True)
        self._log.write_text("")
        self._write()

    def add(self, case: Case, outcome: Outcome, seconds: float, output: str) -> None:
        self._outcomes[case] = outcome
        heading = f"{self._seconds} s: {case} {outcome.status}, after {seconds:.1f} s"
        if outcome.status is not Status.PASSED:
            heading += f": {_brief(outcome.value)}"
        with self._log.open("a", encoding="utf-8") as log:
            log.write(f"=== {heading}\n{output}")
        if seconds and (case.part != "conformance" or outcome.status is not Status.PASSED):
            print(heading, flush=True)
        self._write()

    @property
    def has_failures(self) -> bool:
        return any(x.status in (Status.WRONG, Status.ERROR) for x in self._outcomes.values())

    def summary(self) -> str:
        return "\n".join(["", *self._counts(), "", f"Wrote {self._page} and {self._log}."])

    @property
    def _seconds(self) -> int:
        return round(time.monotonic() - self._start)

    def _write(self) -> None:
        draft = self._page.with_suffix(".draft")
        draft.write_text("\n".join([*self._lines(), ""]), encoding="utf-8")
        draft.replace(self._page)

    def _lines(self) -> Iterator[str]:
        results: dict[str, dict[str, Any]] = defaultdict(dict)
        failures, skipped = [], defaultdict(list)
        for case in self._cases:
            match self._outcomes.get(case):
                case Outcome(Status.PASSED, value):
                    results[case.part][case.name] = value
                case Outcome(Status.SKIPPED, reason):
                    skipped[reason].append(str(case))
                case Outcome(status, reason):
                    failures.append(f"- {case}, {status}: `{_brief(reason)}`")
        yield "# pullback on a GPU\n"
        yield from (f"- {line}" for lines in results["machine"].values() for line in lines)
        yield f"- As of {self._seconds} s. {self._log.name} has the tracebacks.\n"
        yield from self._counts()
        yield from _section("Failures", failures)
        reasons = [f"- Since {reason}: {', '.join(names)}" for reason, names in skipped.items()]
        yield from _section("Skipped", reasons)
        for part, (title, lines) in _SECTIONS.items():
            if results[part]:
                yield from _section(title, list(lines(results[part])))

    def _counts(self) -> Iterator[str]:
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for case in self._cases:
            outcome = self._outcomes.get(case)
            counts[case.part][outcome.status if outcome else _UNFINISHED] += 1
        columns = [*Status, _UNFINISHED]
        rows = ([part, *(found[x] or "" for x in columns)] for part, found in counts.items())
        return table(["Part", *(f"{x.title()}:" for x in columns)], rows)


def _section(title: str, lines: Sequence[str]) -> list[str]:
    return [f"\n## {title}\n", *lines] if lines else []


def _brief(reason: str) -> str:
    return textwrap.shorten(reason.replace("`", "'"), 240)


def _races(precision: str, results: Mapping[str, speed.Result]) -> Iterator[str]:
    yield f"A ratio is the fastest peer's median time over ours, both in {precision}.\n"
    yield from table(speed.COLUMNS[:-1], (result.cells[:-1] for result in results.values()))
    yield ""
    yield from speed.summary(list(results.values()))


def _threads(results: Mapping[str, Scaling]) -> Iterator[str]:
    def cells(name: str, scaling: Scaling) -> Iterator[str]:
        yield name
        for count in THREAD_COUNTS:
            seconds = scaling.ours.get(count)
            yield f"{1e3 * seconds:.4g} ({scaling.ours[1] / seconds:.1f}×)" if seconds else "–"
        yield f"{scaling.on_all_threads.ratio:.2f}× {next(iter(scaling.on_all_threads.peers))}"

    yield "Milliseconds on each number of threads, and the gain over one.\n"
    columns = ["Workload", *(f"{count}:" for count in THREAD_COUNTS), "Ratio on the most threads"]
    yield from table(columns, (list(cells(*entry)) for entry in results.items()))


def _kernels(results: Mapping[str, Kernels]) -> Iterator[str]:
    yield "The time for which the GPU works in one call, without the gaps between launches."
    for name, kernels in results.items():
        total = sum(kernel.seconds for kernel in kernels.ours)
        count = sum(kernel.launches for kernel in kernels.ours)
        peers = "".join(f"; {peer} takes {1e6 * x:,.0f} µs" for peer, x in kernels.peers.items())
        yield f"\n### {name}\n\n{1e6 * total:,.0f} µs in {count} launches{peers}.\n"
        rows = ([f"{1e6 * x.seconds:,.1f}", x.launches, x.description] for x in kernels.ours)
        yield from table(("µs:", "Launches:", "Kernel"), rows)


_SECTIONS: dict[str, tuple[str, Callable[[Any], Iterable[str]]]] = {
    "speed": ("Against eager torch", partial(_races, "float32 without TF32")),
    "inductor": ("Against eager torch and Inductor", partial(_races, "float32 without TF32")),
    "tf32": ("With TF32", partial(_races, "float32 with TF32")),
    "bfloat16": (
        "At sizes that fill the GPU",
        partial(_races, "bfloat16, with steps under autocast"),
    ),
    "threads": ("The cpu target", _threads),
    "kernels": ("Each kernel's time", _kernels),
}
