"""From a graph to a kernel plan.

1. `storage` decides which nodes get a buffer. The rest is computed where it is used.
2. `kernels` writes one kernel for each of those, with `layout` choosing the buffer's axis order
   and `expressions` folding all movement into indices. `rows` lays out gathers and scatters.
3. `fusion` merges kernels that walk the same memory, and drops stores that nobody reads.
"""

from __future__ import annotations

import dataclasses

from pullback.compiler.lowering.fusion import fuse
from pullback.compiler.lowering.kernels import write_kernels
from pullback.ir import Stage
from pullback.ir.kernels import Plan


def plan_kernels(stage: Stage) -> Plan:
    plan = write_kernels(stage)
    return dataclasses.replace(plan, steps=fuse(plan))
