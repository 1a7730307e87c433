"""Numbering the blocks and threads of a launch, and the points that they work on."""

from __future__ import annotations

from collections.abc import Sequence

from pullback.backends.common import axes as ax
from pullback.backends.gpu.hardware import Context
from pullback.backends.gpu.threads import BLOCK, Statement, ThreadProgram, at, digits, unrolled
from pullback.ir import sizes
from pullback.ir.kernels import MapReduce, Scalar, scalars
from pullback.ir.kernels.axes import refined
from pullback.ir.kernels.indexing import volume
from pullback.ir.sizes import Name


def over_blocks(family: str, summary: str, axes: Sequence[Name], *body: Statement) -> ThreadProgram:
    """One block for each point of the axes."""
    blocks = volume(axes)
    return ThreadProgram(family, blocks, (digits(axes, Name(BLOCK, blocks).size), *body), summary)


def over_threads(
    family: str,
    summary: str,
    axes: Sequence[Name],
    context: Context,
    *body: Statement,
    each: int = 1,
) -> ThreadProgram:
    """Neighbouring threads take neighbouring points of the axes, `each` times over."""
    block = Name("%stretch", sizes.ceil_divide(volume(axes), each * context.threads))
    turn = Name("%turn", each)
    point = (block.size * each + turn.size) * context.threads + context.thread
    return over_blocks(family, summary, [block], unrolled(turn, at(axes, point, *body)))


def normalized(kernel: MapReduce, context: Context) -> MapReduce:
    """With few axes, since each costs a division, and the last one neighbouring in memory."""
    return ax.in_memory_order(ax.coalesced(refined(kernel), 1), context)


def weight(roots: Sequence[Scalar]) -> int:
    """Roughly the instructions, and so the registers, that the values take."""
    return len(scalars.subexpressions(roots))


def power_of_two(*limits: float) -> int:
    """The greatest that exceeds none of the limits, and at least 1."""
    return 1 << max(int(min(limits)).bit_length() - 1, 0)
