"""Run a .pbk file once. This runs the native code in it."""

from __future__ import annotations

import argparse
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pullback.backends.runtime.files import all_or_nothing, drafting, require_writable
from pullback.backends.runtime.interface import READ_ONLY
from pullback.commands import naming, read_arrays, require_apart
from pullback.ir import Array
from pullback.ir.errors import ArgumentError
from pullback.loading import EntryPoint, LoadedFunction, LoadedStep, load


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", type=Path, help="the .pbk file")
    parser.add_argument("inputs", type=Path, help="an .npz file with each input under its name")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="NPZ")
    parser.add_argument(
        "--entry-point",
        choices=("run", *READ_ONLY),
        default="run",
        help="of a step (default: run, which trains)",
    )
    parser.add_argument(
        "--save", type=Path, metavar="PBK", help="keep a step's new state; it may be the same file"
    )


def run(options: argparse.Namespace) -> None:
    require_apart(options.output, [options.program, options.inputs])
    require_writable(options.output)
    if options.save:
        require_apart(options.save, [options.inputs])
        require_apart(options.save, [options.output], "for the outputs")
        require_writable(options.save)
    program, inputs = load(options.program), read_arrays(options.inputs)
    with naming(options.program):
        entry = _entry_point(program, options.entry_point)
    with naming(options.inputs):
        outputs = entry.run(inputs)
    with all_or_nothing():
        with drafting(options.output) as draft:
            _write_arrays(draft, outputs)
        if options.save:
            program.save(options.save)
    print("Wrote", " and ".join(str(path) for path in (options.output, options.save) if path))


def _entry_point(program: LoadedFunction, name: str) -> EntryPoint:
    if isinstance(program, LoadedStep):
        return program.entry_point(name)
    if name != "run":
        raise ArgumentError(f"--entry-point {name}: expected a training step, got a function")
    return program


def _write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """`np.savez` takes the names as keywords, and so cannot write one called `file`."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, x in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, x)
