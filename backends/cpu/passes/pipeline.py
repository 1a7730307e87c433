"""The rewrites of a plan that come before strips and schedules, in order."""

from __future__ import annotations

from collections.abc import Sequence

from pullback.backends.cpu.passes.hoisting import frozen_buffers, hoist
from pullback.backends.cpu.passes.panels import in_panels
from pullback.backends.cpu.passes.winograd import with_winograd
from pullback.backends.cpu.printer import format_steps
from pullback.backends.cpu.schedule import Context
from pullback.ir import dump
from pullback.ir.kernels import Kernel, Plan, Step


def rewritten(plan: Plan, context: Context) -> tuple[Sequence[Kernel], Sequence[Step]]:
    """The kernels that prepare frozen weights, and the steps of every call."""
    steps: Sequence[Step] = plan.steps
    frozen = frozen_buffers(steps, plan) if plan.frozen or plan.constants else set()
    if plan.options.precision != "exact":
        steps = dump.run_pass("winograd", with_winograd, steps, frozen, context, show=format_steps)
    if not frozen:
        return [], steps
    steps = dump.run_pass("panels", in_panels, steps, frozen, context, show=format_steps)
    return dump.run_pass("hoist", hoist, steps, plan, show=_both_parts)


def _both_parts(parts: tuple[Sequence[Kernel], Sequence[Step]]) -> str:
    once, each_call = map(format_steps, parts)
    return f"// once\n{once}\n\n// each call\n{each_call}"
