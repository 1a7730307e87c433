"""Turn an ONNX model into the ONNX graph of its gradients."""

from __future__ import annotations

import argparse
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pullback.commands import require_extra
from pullback.ir.errors import ArgumentError, FileError, PullbackError

if TYPE_CHECKING:
    from pullback.ir import Array


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="the ONNX file to differentiate")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    parser.add_argument(
        "--wrt",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="inputs or initializers to differentiate by (default: every weight)",
    )
    parser.add_argument(
        "--loss",
        choices=("cross_entropy", "mse"),
        help="of the first float output and a new input `target` "
        "(default: a new input `<output>_grad` for each float output)",
    )
    parser.add_argument(
        "--size",
        type=_size,
        action="append",
        default=[],
        metavar="AXIS=N",
        help="give a dynamic axis a fixed size",
    )
    parser.add_argument("--opset", type=int, default=20, help="of the result (default: 20)")
    checking = parser.add_mutually_exclusive_group()
    checking.add_argument(
        "--example", type=Path, metavar="NPZ", help="inputs for the self-check (default: made up)"
    )
    checking.add_argument("--no-check", action="store_true", help="skip the self-check")


def run(options: argparse.Namespace) -> None:
    require_extra("onnx", "onnx", *([] if options.no_check else ["onnxruntime"]))
    from pullback.compiler.onnx.gradient import differentiate, export_gradient_model
    from pullback.compiler.onnx.reading import read

    example = _arrays(options.example) if options.example else None
    try:
        model = differentiate(read(options.model), options.wrt, options.loss, dict(options.size))
        passed = export_gradient_model(
            model, options.output, check=not options.no_check, example=example, opset=options.opset
        )
    except PullbackError as error:
        if isinstance(error, OSError) and error.filename:
            raise
        raise ArgumentError(f"{options.model}: {error}") from error
    fed = [name for name in model.inputs if name not in model.forward.initializers]
    print(f"Wrote {options.output}")
    print(f"  inputs:  {_listed(fed)}")
    print(f"  outputs: {_listed([*model.forward.outputs, *model.results])}")
    if model.unreached:
        print(f"  always zero: the gradients of {_listed(model.unreached)}")
    for comparison in passed:
        print(f"  checked: {comparison}")


def _size(text: str) -> tuple[str, int]:
    axis, _, size = text.rpartition("=")
    if not axis or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"expected AXIS=N, such as sequence=32, got {text!r}")
    return axis, int(size)


def _arrays(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except (ValueError, zipfile.BadZipFile) as error:
        raise FileError(f"{path}: expected an .npz file of arrays: {error}") from None


def _listed(names: list[str], most: int = 6) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
