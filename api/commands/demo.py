"""Train a CNN on handwritten digits with a compiled step, and export its gradients."""

from __future__ import annotations

import argparse
from pathlib import Path

from pullback.backends import backend_for
from pullback.backends.runtime.files import require_writable
from pullback.commands import require_extra


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="keep the ONNX gradient graph here"
    )


def run(options: argparse.Namespace) -> None:
    require_extra("demo", "torch", "onnx", "onnxruntime", "rich", "sklearn")
    if options.output is not None:
        require_writable(options.output)
    backend_for("cpu")
    from pullback import demo

    demo.run(options.output)
