"""Check a .pbk file and describe it, without loading its native code."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

from pullback.backends.runtime.bundle import Bundle, read_bundle
from pullback.backends.runtime.interface import ENTRY_POINTS, PRIVATE_STEPS, Role


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", type=Path, help="the .pbk file")
    parser.add_argument("--all", action="store_true", help="list each stored tensor and kernel")


def run(options: argparse.Namespace) -> None:
    for line in _lines(read_bundle(options.program), options.all):
        # Names come from the file, and must not steer the terminal.
        print("".join(c if c.isprintable() else repr(c)[1:-1] for c in line))


def _lines(bundle: Bundle, is_full: bool) -> Iterator[str]:
    interface, state = bundle.interface, bundle.state
    kind = "training step" if interface.kind == "step" else "function"
    yield f"a {'private ' if interface.privacy else ''}{kind} for {bundle.code.target}"
    for role in (Role.INPUT, Role.OUTPUT):
        yield f"{role}s:"
        yield from (f"  {port.name}: {port.type}" for port in interface.having(role))
    yield from (f"size {name}: {span}" for name, span in interface.sizes.items())
    for name in ENTRY_POINTS[1:]:
        if name in bundle.absent:
            yield f"no {name}: {bundle.absent[name]}"
        elif name in bundle.stages:
            own = bundle.stages[name].interface
            inputs, outputs = (own.having(role) for role in (Role.INPUT, Role.OUTPUT))
            results = ", ".join(f"{port.name}: {port.type}" for port in outputs)
            yield f"{name}({', '.join(port.name for port in inputs)}) -> {results}"
    for i, group in enumerate(interface.hyperparameters):
        yield f"optimizer group {i}: " + ", ".join(f"{k}={state[n]}" for k, n in group.items())
    if interface.privacy:
        settings = ", ".join(f"{k}={x}" for k, x in interface.privacy.items() if k != "ledger")
        yield f"privacy: {settings}; {state[PRIVATE_STEPS]} steps so far"
        if ledger := interface.privacy.get("ledger"):
            yield f"ledger: {ledger}"
    yield f"state: {len(state)} tensors in {sum(x.nbytes for x in state.values()):,} bytes"
    yield from (f"  {port.name}: {port.type}" for port in interface.stored if is_full)
    contents = {stage.code.content for stage in bundle.stages.values()}
    yield f"code: {sum(map(len, contents)):,} bytes"
    for line in bundle.report.splitlines():
        if is_full or not line.startswith((" ", "kernels:")):
            yield line
