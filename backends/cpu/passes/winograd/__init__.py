"""3×3 convolutions by Winograd's algorithm, with up to four times fewer multiplications.

`geometry` finds them among the contractions, `matrices` derives the transforms, and `kernels`
replaces one contraction by ordinary kernels, which then run in strips like any others.
`spoilage` tells which of their results must be computed again.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from pullback.backends.cpu.passes.winograd.geometry import best_tiling
from pullback.backends.cpu.passes.winograd.kernels import winograd_kernels
from pullback.backends.cpu.schedule import Context
from pullback.ir.kernels import Buffer, Contraction, Step


def with_winograd(
    steps: Sequence[Step], frozen: Collection[Buffer], context: Context
) -> list[Step]:
    rewritten: list[Step] = []
    for step in steps:
        tiling = best_tiling(step, frozen, context) if isinstance(step, Contraction) else None
        rewritten += [step] if tiling is None else winograd_kernels(tiling, context)
    return rewritten
