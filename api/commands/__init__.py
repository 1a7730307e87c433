"""One module for each command, named after it, and with its summary as its docstring.

Each has `configure(parser)` and `run(options)`, and imports what it needs only when it runs.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pullback.compiler.losses import Loss
from pullback.ir import Array
from pullback.ir.errors import ArgumentError, FileError, PullbackError, UnsupportedError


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


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except (ValueError, zipfile.BadZipFile) as error:
        raise FileError(f"{path}: expected an .npz file of arrays: {error}") from None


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
