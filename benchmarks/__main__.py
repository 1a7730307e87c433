"""The command line. Without arguments it measures everything, and rewrites the manual's figures."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Iterable

from benchmarks.isolation import ALLOCATOR

if not ALLOCATOR.items() <= os.environ.items():
    os.execve(sys.executable, sys.orig_argv, os.environ | ALLOCATOR)

import torch

from benchmarks import chart, cubins, speed, tables

# Modules of this package, each with a `report()` that yields lines.
REPORTS = ("memory", "compile_time", "scaling", "deployment", "onnx_graphs")


def main() -> None:
    options = _options()
    names = set(options.names or ["speed", *REPORTS])
    chosen = [w for w in speed.WORKLOADS if {w.name, w.family, "speed"} & names]
    if options.cubins:
        sys.exit(cubins.report(chosen))
    if options.target == "cuda" and not torch.cuda.is_available():
        print("skipped: --target cuda needs a GPU, and torch finds none")
        return
    is_cpu = options.target == "cpu"
    publishes = is_cpu and not options.eager_only and (options.publish or not options.names)
    if chosen:
        race = speed.Race(options.target, not options.eager_only, options.seconds, options.profile)
        lines = _shown(race.report(chosen))
        if publishes and chosen == speed.WORKLOADS:
            tables.publish("speed", lines)
            chart.draw(race.results, tables.PAGE.parent / "images" / "speed.png")
    for name in (name for name in REPORTS if is_cpu and name in names):
        lines = _shown(importlib.import_module(f"benchmarks.{name}").report())
        if publishes:
            tables.publish(name, lines)


def _options() -> argparse.Namespace:
    workloads = sorted({name for w in speed.WORKLOADS for name in (w.name, w.family)})
    known = ["speed", *REPORTS, *workloads]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"reports or workloads: {', '.join(known)}")
    parser.add_argument("--publish", action="store_true", help="rewrite these reports' figures")
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile")
    parser.add_argument("--seconds", type=float, default=8, help="to time each workload for")
    parser.add_argument("--profile", action="store_true", help="list pullback's slowest kernels")
    parser.add_argument("--target", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--cubins", action="store_true", help="only compile for GPUs; needs none")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"expected names among {', '.join(known)}; got {', '.join(unknown)}")
    return options


def _shown(lines: Iterable[str]) -> list[str]:
    kept = []
    for line in lines:
        print(line, flush=True)
        kept.append(line)
    print()
    return kept


main()
