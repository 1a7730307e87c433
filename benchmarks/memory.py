"""Peak memory, each contestant in a process of its own.

    python -m benchmarks.memory

A figure is how far the resident set rises during three calls, above what the process held after
everything was compiled and all working memory was handed back. Weights and optimizer state are
common to both sides, and are added to both for the second ratio.
"""

from __future__ import annotations

import ctypes
import dataclasses
import gc
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import torch

from benchmarks import sampling, steps

BUILDERS = {workload.name: workload.build for workload in (*sampling.WORKLOADS, *steps.WORKLOADS)}
BUILDERS["deform.56, 10× the batch"] = dataclasses.replace(BUILDERS["deform.56"], batch=40)
MEASURED = "step.resnet18", "step.encoder", "deform.56", "deform.56, 10× the batch"
# The allocator hands large blocks back at once, so that what is resident is what is in use.
ENVIRONMENT = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}


def main() -> None:
    print("| Workload | pullback, MB | eager, MB | Ratio | State, MB | Ratio with state |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in MEASURED:
        ours, eager = (
            float(
                subprocess.check_output(
                    [sys.executable, "-m", __spec__.name, name, side], env=ENVIRONMENT
                )
            )
            for side in ("pullback", "eager")
        )
        build = BUILDERS[name]
        weights = build.model().parameters() if isinstance(build, steps.Training) else ()
        # The weights and their momentum.
        state = 2 * sum(x.nbytes for x in weights) / 1e6
        whole = (ours + state) / (eager + state)
        cells = f"{ours:.0f} | {eager:.0f} | {ours / eager:.2f} | {state:.0f} | {whole:.2f}"
        print(f"| {name} | {cells} |", flush=True)


def peak_megabytes(name: str, side: str) -> float:
    contest = BUILDERS[name](False)
    run = {**contest.ours, **contest.peers}[side]
    # pullback keeps its working memory with the calling thread, and so frees it when that ends.
    warm_up = threading.Thread(target=run)
    warm_up.start()
    warm_up.join()
    gc.collect()
    for x in (x for x in gc.get_objects() if type(x) is torch.nn.Parameter):
        x.grad = None
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _kilobytes("VmRSS")
    for _ in range(3):
        run()
    return (_kilobytes("VmHWM") - before) * 1024 / 1e6


def _kilobytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    print(peak_megabytes(*sys.argv[1:])) if sys.argv[1:] else main()
