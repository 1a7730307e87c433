"""Cut axes into blocks, and deal the blocks out to tasks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from pullback.backends.common import axes as ax
from pullback.backends.cpu.loops import Loop, Statement
from pullback.ir import Size, sizes
from pullback.ir.kernels import scalars
from pullback.ir.kernels.indexing import extent, unflatten, volume
from pullback.ir.sizes import Name


def cut(axis: Name, length: int) -> ax.Block:
    """A short last block is seen to be a multiple of what both lengths are, which spares masks."""
    block, whole = ax.cut(axis, length), extent(axis)
    if block.inner is None or block.outer is None or isinstance(block.length, int):
        return block
    unit = math.gcd(length, *sizes.terms_of(whole).values())
    actual = unit * sizes.minimum(length // unit, (whole - block.origin) // unit)
    return dataclasses.replace(block, inner=Name(block.inner.text, actual), length=actual)


class Share:
    """The run of blocks that one task gets, of all those that `axes` count.

    Its loop runs once even if there are none.
    """

    def __init__(self, name: str, axes: Sequence[Name], task: Name) -> None:
        self.axes = axes
        blocks, tasks = volume(axes), extent(task)
        number = task.size if tasks != 1 else 0
        self._first, stop = (blocks * n // tasks for n in (number, number + 1))
        count = stop - self._first
        self._counter = Name(name, sizes.maximum(count, 1))
        self.number: Size = self._counter.size if count != 1 else 0
        self.is_real: Size = 1 if sizes.at_most(tasks, blocks) else sizes.minimum(count, 1)
        """0 if there are none, and else 1."""
        self.is_last = scalars.conditions([self.number + 1 - count])

    def loop(self, *body: Statement) -> tuple[Statement, ...]:
        if not self.axes:
            return body
        digits = unflatten(self._first + self.number, list(map(extent, self.axes)))
        return (Loop(self._counter, body, dict(zip(self.axes, digits, strict=True))),)
