"""How the table pauses for a call to a library, which calls.ll then makes."""

from __future__ import annotations

import string
from collections.abc import Sequence
from importlib import resources

from pullback.backends.cpu import frame
from pullback.backends.cpu.launches import LINKS, Launch, Launches, Step
from pullback.backends.cpu.loops import THREADS
from pullback.backends.runtime import linked
from pullback.ir import Size, sizes
from pullback.ir.kernels import Guard, LibraryCall

# The registers after the runner's own: where the table goes on, or 0 at its end; the most tasks of
# a launch before the next call; the callee; and from there its addresses.
RESUME, TASKS, CALLEE, ADDRESSES = range(4, 8)
MANY = 2


def most_tasks(steps: Sequence[Step], launches: Launches) -> Size:
    """Up to the first call. It only decides whether a team is worth starting."""
    most: Size = 1
    for step in steps:
        if isinstance(step, LibraryCall):
            return most
        if isinstance(step, Launch):
            most = sizes.maximum(most, step.code.scheduled.tasks)
        elif not isinstance(step, Guard):
            break
    else:
        if steps and steps[-1] is launches.steps[-1]:
            return most
    # A loop begins or ends.
    return MANY if launches.has_tasks else 1


def entry_source(
    symbol: str, launches: Launches, layout: frame.Frame, lengths: Sequence[int]
) -> str:
    """`lengths` are the runner's last arguments."""
    source = resources.files("pullback.backends.cpu").joinpath("calls.ll").read_text("utf-8")
    return string.Template(source).substitute(
        SYMBOL=symbol,
        LENGTHS=", ".join(f"i64 {length}" for length in lengths),
        REGISTER_BYTES=lengths[0],
        RESUME=RESUME,
        TASKS=TASKS,
        CALLEE=CALLEE,
        ADDRESSES=ADDRESSES,
        JOINED=frame.JOINED,
        FIRST_THREAD=frame.SCRATCH,
        THREADS=frame.SIZES + layout.size_names.index(str(THREADS)),
        LINKS=layout.first_address + launches.external.index(LINKS),
        FAILURE=linked.FAILURE,
        LATEST=linked.LATEST,
        PARALLEL=linked.PARALLEL,
        SCRATCH=linked.SCRATCH,
        CALLEES=linked.CALLEES,
    )
