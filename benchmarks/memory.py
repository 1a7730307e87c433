"""Peak memory, each contestant in a process of its own."""

from __future__ import annotations

import ctypes
import gc
import threading
from collections.abc import Iterator
from dataclasses import replace
from itertools import starmap
from pathlib import Path

import torch

from benchmarks import long_inputs
from benchmarks.contest import Peers, Run
from benchmarks.isolation import in_a_new_process, resident_megabytes
from benchmarks.tables import table
from benchmarks.workloads import LISTED

SHAPES = LISTED | {"deform.56, 10× the batch": replace(LISTED["deform.56"], batch=40)}
# The allocator hands large blocks back at once, so that what is resident is what is in use.
RETURNING = {"MALLOC_MMAP_THRESHOLD_": "65536"}
PLAIN = "eager, without privacy"
PEERS = [
    ("step.resnet18", "eager"),
    ("step.encoder", "eager"),
    ("private.resnet18", "Opacus ew"),
    ("private.resnet18", PLAIN),
    ("price.gpt2", PLAIN),
    ("deform.56", "eager"),
    ("deform.56, 10× the batch", "eager"),
]


def report() -> Iterator[str]:
    yield from table(("Workload", "pullback, MB:", "Peer", "MB:", "Ratio:"), starmap(_row, PEERS))
    yield ""
    rows = (
        [name, f"{in_a_new_process(_saved_megabytes, name, **RETURNING):.0f}"]
        for name in long_inputs.STEPS
    )
    yield from table(("A saved step", "MB:"), rows)


def _row(name: str, peer: str) -> list[str]:
    ours, theirs = (
        in_a_new_process(peak_megabytes, name, side, **RETURNING) for side in ("pullback", peer)
    )
    return [name, f"{ours:.0f}", peer, f"{theirs:.0f}", f"{ours / theirs:.2f}"]


def peak_megabytes(name: str, side: str) -> float:
    if side == PLAIN:
        run = SHAPES[name].plain_in_eager()
    else:
        contest = SHAPES[name].contest(Peers.EAGER)
        run = {**contest.ours, **contest.peers}[side]
    return rise(run, calls=3)


def _saved_megabytes(name: str) -> float:
    return rise(long_inputs.STEPS[name](), calls=1)


def rise(run: Run, calls: int) -> float:
    """How far the resident set rises, above weights, state and code."""
    # pullback keeps its working memory with the calling thread, and so frees it when that ends.
    warm_up = threading.Thread(target=run)
    warm_up.start()
    warm_up.join()
    gc.collect()
    for x in (x for x in gc.get_objects() if type(x) is torch.nn.Parameter):
        x.grad = x.grad_sample = x.summed_grad = None
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident_megabytes()
    for _ in range(calls):
        run()
    return resident_megabytes("VmHWM") - before
