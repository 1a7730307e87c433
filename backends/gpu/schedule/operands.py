"""Rewriting a contraction's operands, so that tensor cores can take them, or take them sooner."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from pullback.backends.gpu.hardware import Context, Mma
from pullback.backends.gpu.schedule import grid, tensor_cores, tiling
from pullback.backends.gpu.schedule.products import exact_in, stored_as
from pullback.backends.gpu.threads import CHUNK
from pullback.ir.kernels import Contraction, MapReduce, Operand, Scalar, Store, scalars
from pullback.ir.kernels.indexing import extent
from pullback.ir.kernels.scalars import apply
from pullback.ir.sizes import Name
from pullback.ir.types import BFLOAT16, BOOL, FLOAT32, finfo

_SIDES = ("left", "right")
# A copy may exceed what it is read from by so much. A deformable convolution's columns do not pass.
_MOST_GROWTH = 3


def in_pieces(kernel: Contraction) -> Contraction | None:
    """bfloat16 times float32, as a sum over the three bfloat16 that have 8 bits of it each."""
    narrow, wide = sorted(_SIDES, key=lambda side: exact_in(getattr(kernel, side).value) is None)
    a, b = getattr(kernel, narrow), getattr(kernel, wide)
    if (half := exact_in(a.value)) is None or half.dtype != BFLOAT16 or exact_in(b.value):
        return None
    piece, most = Name("%piece", 3), float(finfo(BFLOAT16).max)
    low, high = scalars.literal(-most, FLOAT32), scalars.literal(most, FLOAT32)

    def from_piece(number: int, value: Scalar, otherwise: Scalar) -> Scalar:
        return apply("select", scalars.holds((piece.size - number,)), value, otherwise)

    # An infinity ends up in the last piece alone, so that no ∞ − ∞ arises.
    rest, pieces = b.value, []
    for _ in range(2):
        pieces.append(_rounded(apply("maximum", apply("minimum", rest, high), low)))
        rest = apply("subtract", rest, pieces[-1])
    split = from_piece(1, from_piece(2, _rounded(rest), pieces[1]), pieces[0])
    # Likewise an infinite factor meets only the first piece, since later ones may be zero.
    is_infinite = apply("less", high, apply("abs", a.value), dtype=BOOL)
    finite = apply("select", is_infinite, _rounded(apply("sign", a.value)), a.value)
    kernel = _with(kernel, narrow, Operand(from_piece(1, finite, a.value), a.positions))
    kernel = _with(kernel, wide, Operand(split, b.positions))
    return dataclasses.replace(kernel, summed=(piece, *kernel.summed))


def _rounded(value: Scalar) -> Scalar:
    return scalars.widened(apply("cast", value, dtype=BFLOAT16))


def packed(kernel: Contraction, mma: Mma, context: Context) -> tuple[list[MapReduce], Contraction]:
    """Copy an operand first, hook and all, where tiles would fetch it too often and too slowly.

        y[n, o, i] = Σ bfloat16(w[o, c, k]) · x[n, c, i + k]
    ->  w'[o, k, c] = bfloat16(w[o, c, k]);  x'[n, p, c] = x[n, c, p]
        y[n, o, i] = Σ w'[o, k, c] · x'[n, i + k, c]
    """

    def time(choice: tuple[list[MapReduce], Contraction]) -> float:
        copies, product = choice
        traffic = [_read_bytes(x, context) + _bytes(x.stores[0], context) for x in copies]
        own = tensor_cores.least_time(tiling.as_matrices(product, context), mma, context)
        return own + sum(tensor_cores.pass_time(n, context) for n in traffic)

    choices: list[tuple[list[MapReduce], Contraction]] = [([], kernel)]
    for side in _SIDES:
        choices += [
            ([*copies, copy], _with(product, side, operand))
            for copy, operand in _copies(kernel, side, mma, context)
            for copies, product in choices
        ]
    return min(choices, key=time)


def _copies(
    kernel: Contraction, side: str, mma: Mma, context: Context
) -> Iterator[tuple[MapReduce, Operand]]:
    """One for each axis that can be the innermost, with the operand that reads it."""
    operand: Operand = getattr(kernel, side)
    plain = [axis for axis in (*kernel.axes, *kernel.summed) if axis in operand.value.names]
    axes = [*plain, *(name for name, _ in operand.positions)]
    axes.sort(key=lambda axis: -tiling.read_stride(operand.value, axis, context))
    for inner in (axis for axis in plain if extent(axis) * mma.dtype.itemsize % CHUNK == 0):
        order = (*(axis for axis in axes if axis != inner), inner)
        load = grid.temporary(f"packed_{side}", mma.dtype, order)
        store = Store(load.buffer, load.index, stored_as(operand.value, mma.dtype))
        copy = MapReduce(order, (store,))
        if _bytes(store, context) <= _MOST_GROWTH * _read_bytes(copy, context):
            yield copy, Operand(stored_as(load, FLOAT32), operand.positions)


def _with(kernel: Contraction, side: str, operand: Operand) -> Contraction:
    if side == "left":
        return dataclasses.replace(kernel, left=operand)
    return dataclasses.replace(kernel, right=operand)


def _bytes(store: Store, context: Context) -> int:
    return context.size(store.buffer.count) * store.buffer.dtype.itemsize


def _read_bytes(copy: MapReduce, context: Context) -> int:
    points = context.volume(copy.axes)
    return sum(min(context.size(x.count), points) * x.dtype.itemsize for x in copy.reads)
