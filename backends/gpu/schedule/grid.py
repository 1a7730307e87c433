"""Numbering the blocks and threads of a launch, and the points that they work on."""

from __future__ import annotations

from collections.abc import Sequence

from pullback.backends.common import axes as ax
from pullback.backends.gpu.hardware import Context
from pullback.backends.gpu.threads import BLOCK, THREAD, Define, digits
from pullback.ir import Size, sizes
from pullback.ir.kernels import MapReduce, Scalar, scalars
from pullback.ir.kernels.axes import refined
from pullback.ir.kernels.indexing import volume
from pullback.ir.sizes import Name


def thread_number(context: Context) -> Size:
    return Name(THREAD, context.threads).size


def block_digits(axes: Sequence[Name]) -> Define:
    """One block for each point of the axes."""
    return digits(axes, Name(BLOCK, volume(axes)).size)


def one_thread_each(points: Size, context: Context) -> tuple[Size, Size]:
    """How many blocks that takes, and this thread's point. It may lie past the last."""
    blocks = sizes.ceil_divide(points, context.threads)
    return blocks, Name(BLOCK, blocks).size * context.threads + thread_number(context)


def normalized(kernel: MapReduce, context: Context) -> MapReduce:
    """With few axes, since each costs a division, and the last one neighbouring in memory."""
    return ax.in_memory_order(ax.coalesced(refined(kernel), 1), context)


def weight(roots: Sequence[Scalar]) -> int:
    """Roughly the instructions, and so the registers, that the values take."""
    return len(scalars.subexpressions(roots))


def power_of_two(wanted: float, most: int) -> int:
    """The greatest that exceeds neither number, and at least 1."""
    return 1 << max(int(min(wanted, most)).bit_length() - 1, 0)
