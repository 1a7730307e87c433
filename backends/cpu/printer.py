"""The text forms of strips and of scheduled loops, for `PULLBACK_DUMP`."""

from __future__ import annotations

from collections.abc import Sequence

from pullback.backends.cpu.loops import Branch, Loop, Nest, Runs, ScheduledKernel, Statement
from pullback.ir.kernels import Step, Store
from pullback.ir.kernels.printer import (
    format_axes,
    format_block,
    format_conditions,
    format_size,
    format_step,
    format_stores,
)


def format_steps(steps: Sequence[Step]) -> str:
    return "\n".join(map(format_step, steps))


def format_scheduled(symbol: str, scheduled: ScheduledKernel) -> str:
    """In terms of its own buffers, which are numbered as in `Canonical`."""
    scratch = [f"scratch {x}: {x.dtype}[{x.count}]" for x in scheduled.scratch]
    tasks = format_block(f"parallel {format_axes(scheduled.grid)}", map(_statement, scheduled.body))
    return format_block(symbol, [f"// {scheduled.summary}", *scratch, tasks])


def _statement(statement: Statement) -> str:
    lines = []
    match statement:
        case Nest(kernel, tile, joins):
            joining = f", joined by {joins}" if joins else ""
            lines = [f"// {tile}{joining}", format_step(kernel)]
            if statement.finish:
                (store,) = kernel.stores
                finished = Store(store.buffer, store.index, statement.finish)
                lines.append(format_block("from the registers", [format_stores([finished])]))
            return "\n".join(lines)
        case Loop(axis, _, derived):
            header = f"for {format_axes([axis])}"
            lines = [f"{format_size(x.size)} = {format_size(at)}" for x, at in derived.items()]
        case Runs(start, stop):
            header = f"for each run of equal keys from {format_size(start)} to {format_size(stop)}"
        case Branch(when):
            header = f"if {format_conditions(when)}"
    return format_block(header, [*lines, *map(_statement, statement.body)])
