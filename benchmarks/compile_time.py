"""How long `train_step` takes in a new process: with an empty cache, and then with that cache.

python -m benchmarks.compile_time [step.resnet18 …]
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time

import torch
from torch.nn.functional import cross_entropy

import pullback as pb
from benchmarks.steps import WORKLOADS, Training

TRAININGS = {w.name: w.build for w in WORKLOADS if isinstance(w.build, Training)}


def seconds_to_compile(training: Training) -> float:
    """Tracing, planning, building and linking. Importing torch and making the model are not."""
    model, x = training.model(), training.inputs()
    y = torch.randint(training.classes, x.shape[:1])
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    start = time.perf_counter()
    step = pb.train_step(model, cross_entropy, optimizer, (x, y))
    seconds = time.perf_counter() - start
    expected = cross_entropy(model(x), y).detach()
    torch.testing.assert_close(step(x, y), expected, rtol=1e-4, atol=0)
    return seconds


def in_a_new_process(name: str, cache: str) -> float:
    command = [sys.executable, "-m", __spec__.name, "--here", name]
    return float(subprocess.check_output(command, env=os.environ | {"PULLBACK_CACHE_DIR": cache}))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compile_time")
    parser.add_argument("names", nargs="*", default=["step.resnet18"], help=", ".join(TRAININGS))
    parser.add_argument("--here", action="store_true", help="only time one, in this process")
    options = parser.parse_args()
    if unknown := set(options.names) - set(TRAININGS):
        parser.error(f"expected workloads among {', '.join(TRAININGS)}, got {', '.join(unknown)}")
    if options.here:
        print(seconds_to_compile(TRAININGS[options.names[0]]))
        return
    print("| Workload | Cold, s | From the cache, s |\n|---|--:|--:|")
    for name in options.names:
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (in_a_new_process(name, cache) for _ in range(2))
        print(f"| {name} | {cold:.1f} | {warm:.1f} |", flush=True)


if __name__ == "__main__":
    main()
