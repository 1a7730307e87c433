"""Running sums and products.

A sum takes linear time, and a number of kernels that does not depend on the length.
"""

from __future__ import annotations

from pullback.ir import Composite, Operand, Size, Tensor, as_tensor, full, iota, sizes
from pullback.ir import primitives as p
from pullback.ops.indexing import gather, scatter_add
from pullback.ops.movement import concat, flip, in_blocks, on_last_axis, pad
from pullback.ops.pointwise import where, widened

__all__ = ["cumsum"]

# Within a block the work is quadratic. Three levels of blocks leave n / 2¹⁵ totals at the top,
# whose square stays below n up to a billion elements.
_BLOCK = 32
_LEVELS = 3
# A tally has a total for each row and block, so its blocks are longer.
_TALLY_BLOCK = 128


def cumsum(x: Operand, axis: int = -1) -> Tensor:
    """Each element plus all before it. Bools and small integers are summed as int64."""
    x = as_tensor(x)
    wide = x if x.type.is_float or x.dtype.itemsize == 8 else x.astype("int64")
    return on_last_axis(running_sum, wide, axis)


@Composite
def running_sum(x: Tensor) -> Tensor:
    """Along the last axis, in x's own dtype."""
    # Floats are summed as a tree, which loses less.
    return _scan(x, _LEVELS) if x.type.is_float else x + x.apply(p.Tally(1), full(x.shape, 0))


@running_sum.backward
def _from_the_end(grad: Tensor, x: Tensor) -> Tensor:
    return flip(running_sum(flip(grad, -1)), -1)


def running_product(x: Tensor) -> Tensor:
    """Along the last axis, by doubling. It only multiplies, so its gradient is right at zeros."""
    rows = widened(x)
    for level in range((int(x.shape[-1]) - 1).bit_length()):
        rows = rows * pad(rows, [(1 << level, -1 << level)], 1)
    return rows.astype(x.dtype)


def whole_product(x: Tensor) -> Tensor:
    """Of the last axis, which stays with size 1. By halving, for the same reason."""
    rows = widened(x)
    while (length := int(rows.shape[-1])) != 1:
        half = max(-(-length // 2), 1)
        if length < 2 * half:
            rows = concat([rows, full((*rows.shape[:-1], 2 * half - length), 1, rows.dtype)], -1)
        rows = rows[..., :half] * rows[..., half:]
    return rows.astype(x.dtype)


def tally_in_blocks(values: Tensor, index: Tensor, rows: int) -> Tensor:
    """The keyed exclusive scan `Tally`, from primitives that compute all elements at once."""
    *lead, length = values.shape
    index = index.astype("int64")
    is_inside = (index >= 0) & (index < rows)
    if rows == 1:
        terms = where(is_inside, values, 0)
        return where(is_inside, _scan(terms, _LEVELS) - terms, 0)
    picks, terms = in_blocks(index, _TALLY_BLOCK), in_blocks(values, _TALLY_BLOCK)
    count, place = picks.shape[-2], iota(_TALLY_BLOCK)
    is_met = (picks[..., None] == picks[..., None, :]) & (place[:, None] < place)
    within = _joined(where(is_met, terms[..., None], 0).sum(-2).astype(values.dtype), length)
    buckets = where(is_inside, index * as_tensor(count) + iota(length) // _TALLY_BLOCK, -1)
    totals = scatter_add(values, buckets, rows * count, len(lead)).reshape(lead, rows, count)
    before = (_scan(totals, _LEVELS) - totals).reshape(lead, rows * count)
    return where(is_inside, gather(before, buckets, len(lead)) + within, 0)


def _scan(x: Tensor, levels: int) -> Tensor:
    length = x.shape[-1]
    if not levels or sizes.at_most(length, 2 * _BLOCK):
        # A mask and not a triangular product, in which a later NaN would spoil earlier sums.
        is_reached = iota(length)[:, None] <= iota(length)
        return where(is_reached, x[..., None], 0).sum(-2).astype(x.dtype)
    local = _scan(in_blocks(x, _BLOCK), 0)
    before = pad(_scan(local[..., -1], levels - 1), [(1, -1)])
    return _joined(local + before[..., None], length)


def _joined(blocks: Tensor, length: Size) -> Tensor:
    """The inverse of `in_blocks`."""
    *lead, count, size = blocks.shape
    return pad(blocks.reshape(lead, count * size), [(0, length - count * size)])
