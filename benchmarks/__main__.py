"""The command line. Without names it measures everything, and rewrites the manual's figures."""

from __future__ import annotations

import argparse
import importlib
import os
import platform
import random
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

from benchmarks.isolation import ALLOCATOR

if not ALLOCATOR.items() <= os.environ.items():
    os.execve(sys.executable, sys.orig_argv, os.environ | ALLOCATOR)

import torch

from benchmarks import chart, checkouts, cold, speed, tables, workloads
from benchmarks.contest import Peers, Workload

# Modules of this package, each with a `report()` that yields lines.
REPORTS = ("memory", "mixed_precision", "scaling", "deployment", "onnx_graphs", "web")
SPEED = [family for family in workloads.FAMILIES if family != "cold"]
DRAWS = 3

Families = Mapping[str, list[Workload]]


def main() -> str | None:
    """Returns what has failed."""
    options = _options()
    families = workloads.chosen(options.names, options.draw, options.seed)
    warm = [workload for family in SPEED for workload in families.get(family, [])]
    if options.draw:
        print(f"Drawing shapes from --seed {options.seed}.\n", flush=True)
    if options.cubins:
        return importlib.import_module("benchmarks.cubins").report(warm)
    if options.against or options.prepare:
        return _side_by_side(warm, families.get("cold", []), options)
    if options.target == "cuda" and not torch.cuda.is_available():
        print("skipped: --target cuda needs a GPU, and torch finds none")
        return None
    for section, report in _sections(families, options):
        lines = _shown(chain(report, _conditions(families.get(section, []), options)))
        if options.publish:
            tables.publish(section, lines)
            if section in SPEED:
                chart.draw()
    return None


def _sections(families: Families, options: argparse.Namespace) -> Iterator[tuple[str, Iterable]]:
    seconds = options.seconds or speed.SECONDS
    for family, members in families.items():
        if family in SPEED:
            settings = options.target, options.peers, seconds, options.profile
            yield family, speed.report(members, *settings)
    if options.target == "cpu":
        if "cold" in families:
            yield "cold", cold.report(families["cold"], options.peers is Peers.ALL)
        for name in REPORTS:
            if name in options.names:
                yield name, chain(importlib.import_module(f"benchmarks.{name}").report(), [""])


def _conditions(members: list[Workload], options: argparse.Namespace) -> Iterator[str]:
    if any(workload.group != workload.family for workload in members):
        yield f"- Shapes with a ~ are from `--draw {options.draw} --seed {options.seed}`."
    if options.target == "cuda":
        hardware = f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}"
    else:
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        processor = next(iter(names), platform.machine())
        vectors = torch.backends.cpu.get_cpu_capability()
        hardware = f"{torch.get_num_threads()} threads of {processor} with {vectors}"
    yield f"- On {hardware}; torch {torch.__version__}."


def _side_by_side(
    warm: list[Workload], colds: list[Workload], options: argparse.Namespace
) -> str | None:
    comparison = checkouts.Comparison(options.against, options.seconds or checkouts.SECONDS)
    if options.prepare:
        _shown(comparison.prepare(warm))
    else:
        print(f"Ratios above 1 mean that this checkout is faster than {options.against}.\n")
        if warm:
            _shown(comparison.speed(warm))
        if colds:
            _shown(comparison.cold(colds))
        _shown(comparison.means())
    return f"these failed: {', '.join(comparison.failures)}" if comparison.failures else None


def _options() -> argparse.Namespace:
    sections = [*workloads.FAMILIES, *REPORTS]
    known = ["speed", *sections, *(workload.name for workload in workloads.WORKLOADS)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"sections or workloads: {', '.join(known)}")
    add("--draw", type=int, metavar="N", help="add N drawn shapes to each family")
    add("--seed", type=int, help="for those (default: a new one)")
    add("--seconds", type=float, help="to time each workload for")
    add("--profile", action="store_true", help="list pullback's slowest kernels")
    add("--target", choices=["cpu", "cuda"], default="cpu")
    add("--prepare", action="store_true", help="only fill the kernel cache, or both with --against")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--publish", action="store_true", help="rewrite these sections of the manual")
    peers = {"action": "store_const", "dest": "peers", "default": Peers.ALL}
    mode("--eager-only", **peers, const=Peers.EAGER, help="leave out torch.compile")
    mode("--alone", **peers, const=Peers.NONE, help="leave out all peers")
    mode("--against", type=Path, metavar="CHECKOUT", help="time pullback against another checkout")
    mode("--cubins", action="store_true", help="only compile for GPUs; needs none")
    options = parser.parse_args()

    names = set(options.names)
    compares = options.against or options.prepare
    if unknown := names - set(known):
        parser.error(f"expected names among {', '.join(known)}; got {', '.join(unknown)}")
    if compares and (options.target != "cpu" or options.profile or names & set(REPORTS)):
        parser.error("--against and --prepare take only families and workloads, on the cpu target")
    is_in_full = options.target == "cpu" and options.peers is Peers.ALL and not compares
    if options.publish and not (is_in_full and names <= {"speed", *sections}):
        parser.error(f"--publish takes whole sections on the cpu target: {', '.join(sections)}")
    if not names:
        names = set(sections)
        options.publish = is_in_full and not options.cubins
    options.names = names.union(SPEED) if "speed" in names else names
    if options.draw is None:
        options.draw = DRAWS if options.publish or options.seed is not None else 0
    if options.seed is None:
        options.seed = random.randrange(10**6)
    if options.against:
        try:
            options.against = checkouts.python_of(options.against)
        except ValueError as error:
            parser.error(str(error))
    return options


def _shown(lines: Iterable[str]) -> list[str]:
    kept = []
    for line in lines:
        print(line, flush=True)
        kept.append(line)
    print()
    return kept


sys.exit(main())
