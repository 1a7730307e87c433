"""A process that runs the cases that its supervisor sends."""

from __future__ import annotations

import functools
import resource
import sys
import traceback
from dataclasses import dataclass
from enum import StrEnum
from multiprocessing.connection import Connection
from typing import Any


class Status(StrEnum):
    PASSED = "passed"
    WRONG = "wrong"
    """An assertion failed. Any other failure is an error, and may have spoiled the process."""
    ERROR = "error"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Outcome:
    status: Status
    value: Any
    """What the case returned, or why it did not."""


class Skip(Exception):
    """This machine cannot run the case."""


def wait_for_turn() -> None:
    """From then until its end, the case has the machine to itself."""
    _supervisor().send(None)
    _supervisor().recv()


def serve() -> None:
    # A crash leaves a traceback, and no file of gigabytes.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    supervisor = _supervisor()
    while True:
        try:
            outcome = Outcome(Status.PASSED, supervisor.recv()())
        except Skip as reason:
            outcome = Outcome(Status.SKIPPED, str(reason))
        except Exception as error:
            traceback.print_exc()
            status = Status.WRONG if isinstance(error, AssertionError) else Status.ERROR
            outcome = Outcome(status, f"{type(error).__name__}: {error}")
        supervisor.send(outcome)


@functools.cache
def _supervisor() -> Connection:
    return Connection(int(sys.argv[1]))
