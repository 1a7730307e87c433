"""The command line: build each workload, time it, and print a table."""

from __future__ import annotations

import argparse
import os
import statistics
import sys
from collections import defaultdict

# With these, the allocator keeps its memory, and page faults do not decide a contest.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "16000000000"}
if not ALLOCATOR.items() <= os.environ.items():
    os.execve(sys.executable, sys.orig_argv, os.environ | ALLOCATOR)

import torch  # noqa: E402

from benchmarks import convolutions, cubins, embeddings, privacy, sampling, steps  # noqa: E402
from benchmarks.contest import Contest, median_seconds  # noqa: E402
from pullback.backends.cpu import profile  # noqa: E402
from pullback.backends.cpu.machine import this_machine  # noqa: E402

FAMILIES = (convolutions, sampling, embeddings, steps, privacy)
WORKLOADS = [workload for family in FAMILIES for workload in family.WORKLOADS]


def main() -> None:
    names = sorted({name for workload in WORKLOADS for name in (workload.name, workload.family)})
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(names)}")
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile")
    parser.add_argument("--seconds", type=float, default=8, help="to time each workload for")
    parser.add_argument("--profile", action="store_true", help="list pullback's slowest kernels")
    parser.add_argument("--target", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--cubins", action="store_true", help="only compile for GPUs; needs none")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"expected workloads among {', '.join(names)}, got {', '.join(unknown)}")

    chosen = [w for w in WORKLOADS if not options.names or {w.name, w.family} & set(options.names)]
    if options.cubins:
        sys.exit(cubins.report(chosen))
    if options.target == "cuda" and not torch.cuda.is_available():
        print("skipped: --target cuda needs a GPU, and torch finds none")
        return

    print(f"{_select(options.target)}; torch {torch.__version__}\n")
    print("| Workload | pullback, ms | channels-last, ms | Fastest peer | ms | Ratio |")
    print("|---|--:|--:|---|--:|--:|")
    ratios, notes = defaultdict(list), []
    for workload in chosen:
        with torch.device(options.target):
            contest = workload.build(not options.eager_only)
        contest.compare()
        seconds = median_seconds(
            {**contest.ours, **contest.peers, **contest.baselines}, options.seconds
        )
        ratios[workload.family].append(_print_row(workload.name, contest, seconds))
        for baseline in contest.baselines:
            cost = seconds[next(iter(contest.ours))] / seconds[baseline]
            notes.append(f"{workload.name}: {cost:.2f}× the time of {baseline}")
        if options.profile:
            _print_profiles(contest)
    print("", *notes, sep="\n")
    for family, found in ratios.items():
        print(f"{family}: geometric mean {statistics.geometric_mean(found):.2f}×")


def _select(target: str) -> str:
    """Set the peers up for the hardware, and describe it."""
    if target == "cpu":
        return f"{this_machine()}; {torch.get_num_threads()} threads"
    # cuDNN searches for its fastest kernels. TF32 would miss the tolerance that all must meet.
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    return f"{torch.cuda.get_device_name()}; cuDNN {torch.backends.cudnn.version()}, without TF32"


def _print_row(name: str, contest: Contest, seconds: dict[str, float]) -> float:
    peer = min(contest.peers, key=seconds.__getitem__)
    ours = [seconds[contestant] for contestant in contest.ours]
    ratio = seconds[peer] / ours[0]
    default, channels_last, *_ = *(f"{1e3 * s:.2f}" for s in ours), "–"
    cells = name, default, channels_last, peer, f"{1e3 * seconds[peer]:.2f}", f"{ratio:.2f}×"
    print(f"| {' | '.join(cells)} |", flush=True)
    return ratio


def _print_profiles(contest: Contest) -> None:
    for name, run in contest.ours.items():
        with profile() as kernels:
            for _ in range(10):
                run()
        print(f"\n{name}\n{kernels.table()}\n")


main()
