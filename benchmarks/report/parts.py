"""The report's cases, the most valuable first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial

from benchmarks.contest import Peers
from benchmarks.report import checks, timings
from benchmarks.report.filling import FILLING, REHEARSED
from benchmarks.report.supervisor import Case
from benchmarks.workloads import LISTED, SMALL
from pullback.conformance import CHECKS

# One of each family. They come before the others.
LEADING = ("private.cnn", "step.resnet18", "tt.11M", "deform.56", "grid.features", "conv.56")
IN_TF32 = ("conv.56", "matmul.wide", "attention.1024", "step.resnet18", "step.encoder")


def chosen(patterns: Sequence[str], target: str) -> list[Case]:
    """Those whose part or whose whole name matches a pattern. With no pattern, all."""
    cases, wanted = list(_cases(target)), set()
    for pattern in patterns or ["*"]:
        found = {case for case in cases if pattern == case.part or fnmatchcase(str(case), pattern)}
        if not found:
            parts = ", ".join(dict.fromkeys(case.part for case in cases))
            raise LookupError(
                f"expected PART or PART/CASE, with a part among {parts}; got {pattern}"
            )
        wanted |= found
    return [case for case in cases if case in wanted or case.part == "machine"]


def _cases(target: str) -> Iterator[Case]:
    if target == "cuda":
        leading, filling, in_tf32 = LEADING, list(FILLING), IN_TF32
        # price needs transformers, which a machine without network may lack. infer is for a CPU.
        left_out = "price.", "infer."
        others = [x for x in LISTED if x not in LEADING and not x.startswith(left_out)]
        # Whole networks compile longest, and would otherwise end long after the rest.
        others.sort(key=lambda name: not name.startswith(("private.", "step.")))
    else:
        leading, filling, in_tf32, others = list(SMALL), list(REHEARSED), ["conv.small"], []

    def races(part: str, names: Sequence[str]) -> Iterator[Case]:
        peers = Peers.EAGER if part in ("speed", "tf32") else Peers.ALL
        for name in names:
            yield Case(part, name, partial(timings.race, name, target, peers, part == "tf32"), 240)

    def kernels(names: Sequence[str]) -> Iterator[Case]:
        for name in names:
            yield Case("kernels", name, partial(timings.kernels, name, target), 180)

    # These take longest, so they compile while the checks run.
    yield from races("speed", leading)
    yield Case("machine", "versions", partial(checks.machine, target), 90, shares_process=True)
    for name, step in checks.STEPS.items():
        yield Case("steps", name, partial(step, target), 120, shares_process=True)
    for part, found in checks.PATHS.items():
        for name, check in found.items():
            yield Case(part, name, partial(check, target), 120, shares_process=True)
    for name in CHECKS:
        run = partial(checks.conformance, name, target)
        yield Case("conformance", name, run, 90, shares_process=True)
    yield Case("steps", "test_on_gpu.py", checks.gpu_tests, 180)
    for tool in checks.SANITIZER_TOOLS if target == "cuda" else ["cuda-sim:check"]:
        for subject in checks.SANITIZED:
            run = partial(checks.under_the_sanitizer, tool, subject, target)
            # It can trace its child, and might take a stop for a failure.
            yield Case("sanitizer", f"{tool}/{subject}", run, 150, may_be_stopped=False)
    yield from races("bfloat16", filling)
    yield from kernels([*leading, *filling])
    yield from races("tf32", in_tf32)
    yield from races("speed", others)
    yield from races("inductor", leading)
    for name in leading:
        yield Case("threads", name, partial(timings.threads, name), 240)
    yield from kernels(others)
    yield from races("inductor", others)
