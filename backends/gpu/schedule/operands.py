"""Rewriting a contraction's operands, so that tensor cores can take them, or take them sooner."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from pullback.backends.gpu.hardware import Context, Mma
from pullback.backends.gpu.schedule import tensor_cores, tiling
from pullback.backends.gpu.schedule.products import exact_in, stored_as
from pullback.backends.gpu.threads import CHUNK
from pullback.ir import sizes
from pullback.ir.kernels import Contraction, MapReduce, Operand, Scalar, Store, scalars
from pullback.ir.kernels.axes import all_axes, replaced
from pullback.ir.kernels.indexing import extent, temporary
from pullback.ir.kernels.scalars import apply
from pullback.ir.sizes import Name
from pullback.ir.types import BFLOAT16, BOOL, FLOAT32, finfo

_SIDES = ("left", "right")
# How much larger a copy may be than what it is read from.
_MOST_GROWTH = 3

_Choice: TypeAlias = tuple[list[MapReduce], Contraction]
"""Some copies, and the product that reads them."""


def in_pieces(kernel: Contraction) -> Contraction | None:
    """bfloat16 times float32, as a sum over the three bfloat16 that have 8 bits of it each."""
    narrow, wide = sorted(_SIDES, key=lambda side: exact_in(getattr(kernel, side).value) is None)
    a, b = getattr(kernel, narrow), getattr(kernel, wide)
    # A mask of zeros and ones is exact too, but no reason to leave float32's own arithmetic.
    is_half = any(x.dtype == BFLOAT16 for x in scalars.subexpressions([a.value]))
    half = exact_in(a.value) if is_half and a.value.dtype == FLOAT32 else None
    if half is None or half.dtype != BFLOAT16 or exact_in(b.value):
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
    return replace(kernel, summed=(piece, *kernel.summed))


def _rounded(value: Scalar) -> Scalar:
    return scalars.widened(apply("cast", value, dtype=BFLOAT16))


def packed(kernel: Contraction, mma: Mma, context: Context) -> _Choice:
    """Copy an operand first, hook and all, where tiles would fetch it too often and too slowly.

        y[n, o, i] = Σ bfloat16(w[o, c, k]) · x[n, c, i + k]
    ->  w'[o, k, c] = bfloat16(w[o, c, k]);  x'[n, p, c] = x[n, c, p]
        y[n, o, i] = Σ w'[o, k, c] · x'[n, i + k, c]

    The innermost axis is padded to whole chunks, so that odd sizes get aligned rows too.
    """

    def time(choice: _Choice) -> float:
        copies, product = choice
        traffic = [(_read_bytes(x, context), context.size(x.writes[0].nbytes)) for x in copies]
        if any(written > _MOST_GROWTH * read for read, written in traffic):
            return math.inf
        own = tensor_cores.least_time(tiling.as_matrices(product, context), mma, context)
        return own + sum(tensor_cores.pass_time(sum(pair), context) for pair in traffic)

    options = ([None, *_innermost(kernel, getattr(kernel, x).value, context)] for x in _SIDES)
    choices = (_packed(kernel, inner, mma, context) for inner in itertools.product(*options))
    return min(choices, key=time)


def _innermost(kernel: Contraction, value: Scalar, context: Context) -> list[Name]:
    """The axes that a copy may have innermost. A named one may turn out to be mostly padding."""
    # Such as a deformable convolution's columns, which are never to be whole.
    if any(scalars.data_in(load.index) for load in scalars.loads_in([value])):
        return []
    return [
        axis
        for axis in all_axes(kernel)
        if axis in value.names and not any(axis in sizes.names_in(at) for _, at in kernel.positions)
        if isinstance(extent(axis), int) or tiling.read_stride(value, axis, context) == 1
    ]


def _packed(
    kernel: Contraction, innermost: Sequence[Name | None], mma: Mma, context: Context
) -> _Choice:
    length = CHUNK // mma.dtype.itemsize
    padded = {x: Name(x.text, extent(x) + -extent(x) % length) for x in innermost if x}
    for axis, longer in padded.items():
        kernel = kernel if axis == longer else _padded(kernel, axis, longer)
    copies = []
    for side, inner in zip(_SIDES, innermost, strict=True):
        if inner is None:
            continue
        operand: Operand = getattr(kernel, side)
        axes = [*all_axes(kernel), *(name for name, _ in operand.positions)]
        outer = [x for x in axes if x in operand.value.names and x != padded[inner]]
        outer.sort(key=functools.partial(tiling.read_stride, operand.value, context=context))
        order = *reversed(outer), padded[inner]
        load = temporary(f"packed_{side}", mma.dtype, order)
        store = Store(load.buffer, load.index, stored_as(operand.value, mma.dtype))
        copies.append(MapReduce(order, (store,)))
        kernel = _with(kernel, side, Operand(scalars.widened(load), operand.positions))
    return copies, kernel


def _padded(kernel: Contraction, axis: Name, longer: Name) -> Contraction:
    """The added terms are zeros, and the added results are not stored."""
    inside = scalars.conditions([extent(axis) - 1 - longer.size])
    masked = kernel.rewritten(scalars.MaskedSubstitution({axis: longer.size}, {axis: inside}))
    kernel = replaced(masked, axis, [longer], longer.size)
    if longer in kernel.axes:
        stores = (replace(x, when=scalars.conditions(x.when + inside)) for x in kernel.stores)
        return replace(kernel, stores=tuple(stores))
    for side in _SIDES:
        operand, zero = getattr(kernel, side), scalars.literal(0, FLOAT32)
        value = apply("select", scalars.holds(inside), operand.value, zero)
        kernel = _with(kernel, side, replace(operand, value=value))
    return kernel


def _with(kernel: Contraction, side: str, operand: Operand) -> Contraction:
    if side == "left":
        return replace(kernel, left=operand)
    return replace(kernel, right=operand)


def _read_bytes(copy: MapReduce, context: Context) -> int:
    points = context.volume(copy.axes)
    return sum(min(context.size(x.count), points) * x.dtype.itemsize for x in copy.reads)
