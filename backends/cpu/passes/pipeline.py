"""The rewrites of a plan that come before strips and schedules, in order."""

from __future__ import annotations

from collections.abc import Sequence

from pullback.backends.cpu.passes.winograd import with_winograd
from pullback.backends.cpu.printer import format_steps
from pullback.backends.cpu.schedule import Context
from pullback.ir import dump
from pullback.ir.kernels import Kernel, Plan, Step


def rewritten(plan: Plan, context: Context) -> tuple[Sequence[Kernel], Sequence[Step]]:
    """The kernels that prepare frozen weights, and the steps of every call."""
    steps: Sequence[Step] = plan.steps
    if plan.options.precision != "exact":
        steps = dump.run_pass("winograd", with_winograd, steps, context, show=format_steps)
    return [], steps
