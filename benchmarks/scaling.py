"""What ten times the layers, the length, the batch or the steps cost; and a call's overhead."""

from __future__ import annotations

import ctypes
import gc
import multiprocessing
import os
import statistics
import tempfile
import time
import timeit
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import pullback as pb
from benchmarks.contest import Peers, Run, Shape, median_seconds
from benchmarks.growing import DEEP, LONG
from benchmarks.isolation import Process, resident_megabytes
from benchmarks.memory import RETURNING, rise
from benchmarks.tables import table
from benchmarks.workloads import LISTED
from pullback.backends.runtime import threads

STEPS = 500


def report() -> Iterator[str]:
    with Process(**RETURNING) as process:
        process.call(warm_up)
        costs = "Time to compile:", "Memory to compile:", "A step's time:", "Its memory:"
        rows = (process.call(layers_row, name) for name in DEEP)
        yield from table(("10× the layers", "From:", *costs), rows)
        yield ""
        largest = "MB at the largest:", "Eager's MB:", "Time ÷ that of a step traced there:"
        rows = (process.call(size_row, name) for name in LONG)
        yield from table(("10× the size", "From:", "Time:", "Memory:", *largest), rows)
        yield ""
        yield from table(("What", "Measured:"), [*process.call(_forked, steps_rows), *_others()])


def warm_up() -> None:
    """So that no measurement counts what is imported on first use."""
    torch.set_num_threads(1)
    job = DEEP["Residual CNN"]
    with tempfile.TemporaryDirectory() as os.environ["PULLBACK_CACHE_DIR"]:
        job.step(job.model(1), job.batch(1))
    gc.freeze()


def _forked(function: Callable[..., Any], *arguments: object) -> Any:
    """In a copy of this process, with an empty kernel cache."""
    with (
        tempfile.TemporaryDirectory() as os.environ["PULLBACK_CACHE_DIR"],
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as copy,
    ):
        return copy.submit(function, *arguments).result()


def _seconds(run: Run) -> float:
    run()
    return min(timeit.repeat(run, timer=time.process_time, number=1, repeat=3))


def _megabytes(run: Run) -> float:
    """What a step allocates on a new thread, which has no working memory yet."""
    tracemalloc.start()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def _ratios(small: list[float], large: list[float]) -> list[str]:
    return [f"{b / a:.1f}×" for a, b in zip(small, large, strict=True)]


def layers_row(name: str) -> list[object]:
    least = DEEP[name].least
    return [name, least, *_ratios(*(_forked(_at_depth, name, n * least) for n in (1, 10)))]


def _at_depth(name: str, depth: int) -> list[float]:
    job = DEEP[name]
    model, batch = job.model(depth), job.batch(depth)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before, start = resident_megabytes(), time.process_time()
    run = partial(job.step(model, batch), *batch)
    compiling = time.process_time() - start, resident_megabytes("VmHWM") - before
    return [*compiling, _seconds(run), _megabytes(run)]


def size_row(name: str) -> list[object]:
    return [name, f"{10 * LONG[name].least:,}", *_forked(_at_sizes, name)]


def _at_sizes(name: str) -> list[str]:
    """One step, traced at the least size, runs at 10 and at 100 times that."""
    job = LONG[name]
    model, (least, *batches) = job.model(1), (job.batch(n * job.least) for n in (1, 10, 100))
    step, (x, y) = job.step(model, least), batches[-1]
    runs = (partial(step, *batch) for batch in batches)
    small, large = ([_seconds(run), _megabytes(run)] for run in runs)
    fitted = _seconds(partial(job.step(model, (x, y)), x, y))
    eager = rise(lambda: job.loss(model(x), y).backward(), calls=1)
    return [*_ratios(small, large), f"{large[1]:.0f}", f"{eager:.0f}", f"{large[0] / fitted:.2f}"]


def steps_rows() -> list[tuple[str, str]]:
    """Private steps under a scheduler, on batches of changing sizes."""
    job = DEEP["Private MLP"]
    model, (x, y) = job.model(2), job.batch(2)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    build = partial(pb.train_step, model, job.loss, optimizer, (x, y), **job.options)
    step, (x, y) = build(), (torch.randn(400, 64) for _ in "xy")

    def train(count: int) -> list[float]:
        start = time.process_time()
        for size in torch.distributions.Binomial(25_600, 0.01).sample((count,)).int().tolist():
            step(x[:size], y[:size])
            scheduler.step()
        return [time.process_time() - start, _settled()]

    train(STEPS)
    (first, before), (second, after) = train(STEPS), train(10 * STEPS)
    rows = [
        (f"10× the steps, from {STEPS:,}", f"{second / first:.1f}× the time"),
        ("Growth of the resident set in those", f"{after - before:.1f} MB"),
    ]
    for _ in range(3):
        build()(x, y)
    before = _settled()
    for _ in range(10):
        build()(x, y)
    growth = (_settled() - before) / 10
    return [*rows, ("Its growth for each step that is built and dropped", f"{growth:.2f} MB")]


def _settled() -> float:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return resident_megabytes()


def _others() -> Iterator[tuple[str, str]]:
    yield "Python's part of step.mlp", f"{1e6 * _overhead():.0f} µs"
    listed = LISTED["tt.11M"]
    bags = {n: _warm(replace(listed, count=n * listed.count)) for n in (1, 10)}
    few, many = median_seconds(bags, 4).values()
    yield "tt.11M with 10× the look-ups", f"{many / few:.1f}× the time"


def _warm(shape: Shape) -> Run:
    run = shape.contest(Peers.NONE).ours["pullback"]
    run()
    return run


def _overhead() -> float:
    """The median of a call's time, less that of its native function."""
    step, launch, native = _warm(LISTED["step.mlp"]), threads.run_on_threads, []

    def timed(function: int, argument: int, count: int) -> None:
        start = time.perf_counter()
        launch(function, argument, count)
        native.append(time.perf_counter() - start)

    with mock.patch.object(threads, "run_on_threads", timed):
        whole = timeit.repeat(step, number=1, repeat=5000)
    return statistics.median(a - b for a, b in zip(whole, native, strict=True))
