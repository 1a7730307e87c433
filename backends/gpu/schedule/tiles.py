"""Matrices in shared memory, swizzled so that neither a row nor a column crowds into a few banks.

The 32 banks hold eight chunks of 16 bytes. Each row's chunks are rotated, in rows of 128 bytes by

    row       0 1 2 3 4 5 6 7
    rotation  0 2 4 6 1 3 5 7

So one chunk of eight rows covers all banks, as `ldmatrix` wants, and so do two chunks of four rows,
as a fragment of float32 wants. Shorter rows share the banks, and are rotated less.
"""

from __future__ import annotations

import copy
import math

from pullback.backends.gpu.threads import CHUNK, Shared
from pullback.ir import DType, Size
from pullback.ir.kernels import Load

_BANK_CHUNKS = 8


class Tile:
    """A row-major matrix, or several that take turns. Its rows are whole chunks."""

    def __init__(
        self, name: str, dtype: DType, rows: int, columns: int, stages: int = 1, phase: int = 0
    ) -> None:
        self.name, self.dtype, self.rows, self.columns = name, dtype, rows, columns
        self.buffer = Shared(name, dtype, stages * rows * columns, phase)
        self.stages, self.nbytes = stages, stages * rows * columns * dtype.itemsize
        self.is_transposed = False
        self._start: Size = 0

    def stage(self, number: Size) -> Tile:
        view = copy.copy(self)
        view._start = number * self.rows * self.columns
        return view

    @property
    def T(self) -> Tile:
        view = copy.copy(self)
        view.rows, view.columns = self.columns, self.rows
        view.is_transposed = not self.is_transposed
        return view

    def at(self, row: Size, column: Size) -> Load:
        if self.is_transposed:
            return self.T.at(column, row)
        length = CHUNK // self.dtype.itemsize
        period = math.gcd(self.columns // length, _BANK_CHUNKS)
        rotation = 2 * (row % 4 // (_BANK_CHUNKS // period)) + row // 4 % 2
        chunk = column // length
        shift = (chunk + rotation) % period - chunk % period
        return Load(self.buffer, self._start + row * self.columns + column + shift * length, ())
