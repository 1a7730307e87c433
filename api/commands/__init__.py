"""One module for each command, named after it, and with its summary as its docstring.

Each has `configure(parser)` and `run(options)`, and imports what it needs only when it runs.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from pullback.backends.runtime.damage import reading_zip
from pullback.compiler.training.losses import Loss
from pullback.ir import Array
from pullback.ir.errors import ArgumentError, PullbackError, UnsupportedError


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise UnsupportedError(
            f"this needs {', '.join(missing)}, from the extra pullback[{extra}]; "
            f'in a checkout of pullback, run: pip install ".[{extra}]"'
        )


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Errors that name no file of their own are about this one."""
    try:
        yield
    except PullbackError as error:
        if isinstance(error, OSError) and error.filename:
            raise
        raise ArgumentError(f"{path}: {error}") from error


def require_apart(output: Path, others: Iterable[Path | None], role: str = "an input") -> None:
    """`output` may be none of the others, by any name or link."""
    for other in filter(None, others):
        if _are_one_file(output, other):
            raise ArgumentError(
                f"{output}: expected a file of its own, got {other}, which is {role}"
            )


def _are_one_file(a: Path, b: Path) -> bool:
    try:
        return a.samefile(b)
    except OSError:
        return os.path.realpath(a) == os.path.realpath(b)


def read_arrays(path: Path) -> dict[str, Array]:
    with (
        naming(path),
        reading_zip(path, "an .npz file of arrays") as file,
        np.lib.npyio.NpzFile(file) as archive,
    ):
        arrays = dict(archive)
        for name, x in arrays.items():
            if not isinstance(x, np.ndarray):
                raise ValueError(f"its member {name!r} is no array")
    return arrays


def add_class_axis_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--class-axis",
        type=int,
        metavar="N",
        help="of the output, for cross_entropy (default: that of a final softmax; otherwise 1, "
        "or the last if axis 1 is dynamic)",
    )


def loss_of(options: argparse.Namespace) -> Loss | None:
    if options.class_axis is not None and options.loss != "cross_entropy":
        raise ArgumentError(
            f"--class-axis: expected --loss cross_entropy, got {options.loss or 'none'}"
        )
    return None if options.loss is None else Loss(options.loss, options.class_axis)


def add_size_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--size",
        type=_size,
        action="append",
        default=[],
        metavar="AXIS=N",
        help="give a dynamic axis a fixed size",
    )


def _size(text: str) -> tuple[str, int]:
    axis, _, size = text.rpartition("=")
    if not axis or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"expected AXIS=N, such as sequence=32, got {text!r}")
    return axis, int(size)
