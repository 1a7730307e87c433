"""List the backends, or run the conformance suite on one."""

from __future__ import annotations

import argparse
from collections.abc import Iterable

from pullback.backends import backend_for, targets
from pullback.ir.errors import ArgumentError, PullbackError, VerificationError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", metavar="NAME", help="the target to compare with reference")
    parser.add_argument("--only", metavar="TEXT", default="", help="the checks whose names hold it")


def run(options: argparse.Namespace) -> None:
    if options.check is None:
        _list(targets())
    else:
        _check(options.check, options.only)


def _list(names: Iterable[str]) -> None:
    width = max(map(len, names))
    for name in names:
        try:
            backend_for(name)
            status = "ready"
        except PullbackError as error:
            status = f"unavailable ({error})"
        print(f"{name:{width}}  {status}")


def _check(target: str, only: str) -> None:
    from pullback.conformance import checks_for

    checks = checks_for(target)
    chosen = {name: check for name, check in checks.items() if only in name}
    if not chosen:
        raise ArgumentError(f"--only: expected part of a name such as {min(checks)}, got {only!r}")
    failures = 0
    for name, check in chosen.items():
        try:
            check(target)
        except Exception as error:  # a backend under development may raise anything
            failures += 1
            print(f"FAILED {name}: {type(error).__name__}: {error}", flush=True)
    if failures:
        raise VerificationError(f"{target} failed {failures} of {len(chosen)} checks")
    print(f"{target} passed all {len(chosen)} checks")
