"""Rows in blocks: a product that is far larger than its operands never exists whole.

    s = contract(q, k)                   for each example and head:
    p = softmax(mask(s))          ->         for each block of rows, and the columns that it sees:
    y = contract(p, v)                           s, p, y = the same, of that block

Attention in any form is such a chain, and so is a linear layer under cross-entropy.

1. `lowering.squares` says which products are worth it, and `exposing` clears the way for them.
2. `regions` finds the kernels that touch one, and gives them all the same coordinates.
3. `sweeps` groups those that can share a pass over the rows. A later pass, such as the backward
   one, computes the block again.
4. `masks` proves which columns contribute nothing, and `ranges` finds the others for each block.
   `magnitudes` bounds the scores, where the mask is a finite number.
5. `inlining` brings stored masks in, `loops` writes each sweep as nested strips, and `passes` trims
   the work within a block.
6. On a GPU, `operands` stores what every tile reads. `walks` writes a sweep as fused kernels where
   that is quicker than strips, `online` merges their passes, and `epilogues` joins maps to them.
"""

from __future__ import annotations

from dataclasses import replace

from pullback.compiler.lowering.blocks.epilogues import with_epilogues
from pullback.compiler.lowering.blocks.folding import folded
from pullback.compiler.lowering.blocks.inlining import with_leaves_inlined
from pullback.compiler.lowering.blocks.loops import loops_of
from pullback.compiler.lowering.blocks.operands import with_plain_operands
from pullback.compiler.lowering.blocks.ranges import Ranges
from pullback.compiler.lowering.blocks.sweeps import Sweep, with_sweeps
from pullback.compiler.lowering.blocks.walks import walks_of
from pullback.ir.kernels import Estimator, Plan, Step, Target
from pullback.ir.kernels.scalars import Rewriter


def in_blocks(plan: Plan, target: Target) -> Plan:
    """For a plan that is not yet fused, in which each temporary has one value."""
    if not target.takes_strips:
        return plan
    ranges = None if plan.options.precision == "exact" else Ranges()
    steps: list[Step] = []
    for step in with_leaves_inlined(with_sweeps(plan, target), plan, target):
        steps += _written(step, ranges, plan, target) if isinstance(step, Sweep) else [step]
    return with_epilogues(plan.with_steps(steps))


def _written(sweep: Sweep, ranges: Ranges | None, plan: Plan, target: Target) -> list[Step]:
    sweep = sweep.rewritten(Rewriter(on_scalar=folded))
    copies, sweep = with_plain_operands(sweep) if target.has_serial_strips else ([], sweep)
    estimate = Estimator(plan.typical_sizes)
    steps = walks_of(sweep, ranges, target, plan) or loops_of(sweep, ranges, target, estimate)
    phase = max(member.kernel.phase for member in sweep.members)
    return [*(replace(x, phase=phase) for x in copies), *(replace(x, phase=phase) for x in steps)]
