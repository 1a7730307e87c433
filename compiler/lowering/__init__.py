"""From a graph to a kernel plan.

1. `storage` decides which nodes get a buffer. The rest is computed where it is used.
2. `kernels` writes one kernel for each of those, with `layout` choosing the buffer's axis order
   and `expressions` folding all movement into indices. `rows` lays out gathers and scatters.
3. `fusion` merges kernels that walk the same memory, and drops stores that nobody reads.
4. `memory` orders the kernels, and repeats a few, to lower the peak of memory.
"""

from __future__ import annotations

import dataclasses

from pullback.compiler.lowering.fusion import fuse, without_dead_stores
from pullback.compiler.lowering.kernels import write_kernels
from pullback.compiler.lowering.memory import Footprint, freeing_early, recomputing
from pullback.ir import Stage
from pullback.ir.kernels import Estimator, Plan


def plan_kernels(stage: Stage) -> Plan:
    plan = write_kernels(stage)
    footprint = Footprint([*plan.arguments, *plan.constants], Estimator(plan.typical_sizes))
    steps = recomputing(freeing_early(fuse(plan), footprint), footprint)
    return dataclasses.replace(plan, steps=without_dead_stores(steps, plan.arguments))
