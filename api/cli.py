"""The command line. Each command imports what it needs only when it runs."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

from pullback.ir.errors import PullbackError, UnsupportedError

_DEMO_MODULES = ("torch", "onnx", "onnxruntime", "rich", "sklearn")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except (PullbackError, OSError) as error:
        print(f"pullback {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pullback", description="A compiler for backward passes.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "train a CNN on handwritten digits with a compiled step, and export its gradients"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="keep the ONNX gradient graph here"
    )
    demo.set_defaults(run=_demo)
    return parser


def _demo(options: argparse.Namespace) -> None:
    if missing := [name for name in _DEMO_MODULES if importlib.util.find_spec(name) is None]:
        raise UnsupportedError(
            f"this needs {', '.join(missing)}, from the extra pullback[demo]; "
            'in a checkout of pullback, run: pip install ".[demo]"'
        )
    if options.output is not None and not options.output.parent.is_dir():
        raise NotADirectoryError(f"cannot write {options.output}: its directory does not exist")
    from pullback import demo

    demo.run(options.output)
