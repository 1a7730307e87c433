"""The rewrites of a plan that come before strips and schedules, in order."""

from __future__ import annotations

from collections.abc import Sequence

from pullback.backends.cpu.passes.winograd import with_winograd
from pullback.backends.cpu.printer import format_steps
from pullback.backends.cpu.schedule import Context
from pullback.ir import dump
from pullback.ir.kernels import Guard, Kernel, Plan


def rewritten(plan: Plan, context: Context) -> tuple[Sequence[Kernel], Sequence[Kernel | Guard]]:
    """The kernels that prepare frozen weights, and the steps of every call."""
    steps: Sequence[Kernel | Guard] = plan.steps
    if plan.options.precision != "exact":
        steps = dump.run_pass("winograd", with_winograd, steps, context, show=format_steps)
    return [], steps
