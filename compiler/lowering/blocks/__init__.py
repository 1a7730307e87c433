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
6. On a GPU, `walks` writes a sweep as fused kernels instead, where that is quicker, with the sums
   that `online` can take before their row's maximum is known. `epilogues` joins maps to them.
"""

from __future__ import annotations

from pullback.compiler.lowering.blocks.epilogues import with_epilogues
from pullback.compiler.lowering.blocks.folding import folded
from pullback.compiler.lowering.blocks.inlining import with_leaves_inlined
from pullback.compiler.lowering.blocks.loops import loops_of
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
        if isinstance(step, Sweep):
            sweep = step.rewritten(Rewriter(on_scalar=folded))
            walks = walks_of(sweep, ranges, target, plan)
            steps += walks or loops_of(sweep, ranges, target, Estimator(plan.typical_sizes))
        else:
            steps.append(step)
    return with_epilogues(plan.with_steps(steps))
