"""Running sums in linear time, with a number of kernels that does not depend on the length."""

from __future__ import annotations

from pullback.ir import Composite, Operand, Tensor, as_tensor, iota, sizes
from pullback.ops.movement import flip, in_blocks, moveaxis, pad
from pullback.ops.pointwise import where

# Within a block the work is quadratic. Three levels of blocks leave n / 2¹⁵ totals at the top,
# whose square stays below n up to a billion elements.
_BLOCK = 32
_LEVELS = 3


def cumsum(x: Operand, axis: int = -1) -> Tensor:
    """Each element plus all before it. Bools and small integers are summed as int64."""
    x = as_tensor(x)
    wide = x if x.type.is_float or x.dtype.itemsize == 8 else x.astype("int64")
    return moveaxis(running_sum(moveaxis(wide, axis, -1)), -1, axis)


@Composite
def running_sum(x: Tensor) -> Tensor:
    """Along the last axis, in x's own dtype."""
    return _scan(x, _LEVELS)


@running_sum.backward
def _from_the_end(grad: Tensor, x: Tensor) -> Tensor:
    return flip(running_sum(flip(grad, -1)), -1)


def _scan(x: Tensor, levels: int) -> Tensor:
    *lead, length = x.shape
    if not levels or sizes.at_most(length, 2 * _BLOCK):
        # A mask and not a triangular product, in which a later NaN would spoil earlier sums.
        is_reached = iota(length)[:, None] <= iota(length)
        return where(is_reached, x[..., None], 0).sum(-2).astype(x.dtype)
    local = _scan(in_blocks(x, _BLOCK), 0)
    before = pad(_scan(local[..., -1], levels - 1), [(1, -1)])
    joined = (local + before[..., None]).reshape(lead, local.shape[-2] * _BLOCK)
    return pad(joined, [(0, length - joined.shape[-1])])
