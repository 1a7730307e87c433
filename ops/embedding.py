"""Bags of look-ups, given as one list of indices and the offsets at which the bags start."""

from __future__ import annotations

from pullback.ir import Composite, Size, Tensor, as_tensor
from pullback.ir.errors import OutOfRangeError
from pullback.ops.indexing import check, gather, scatter_add, scatter_max
from pullback.ops.movement import arange, ones_like, pad
from pullback.ops.pointwise import where
from pullback.ops.scan import cumsum


@Composite
def bag_of_each(offsets: Tensor, count: Size, user: str, includes_last: bool = False) -> Tensor:
    """For each of `count` look-ups: the number of bags that start at or before it, less one."""
    offsets, position = offsets.astype("int64"), arange(offsets.shape[0])
    is_valid = (pad(offsets, [(1, -1)]) <= offsets) & (offsets <= as_tensor(count))
    is_valid &= where(position == 0, offsets == 0, True)
    if includes_last:
        is_valid &= where(position == offsets.shape[0] - 1, offsets == count, True)
    end = f"{count}" if includes_last else f"at most {count}"
    message = f"{user}: expected offsets that rise from 0 to {end}"
    starts = check(offsets, is_valid, message, OutOfRangeError)
    return cumsum(scatter_add(ones_like(starts), starts, count)) - 1


@Composite
def first_in_bag(wins: Tensor, bags: Tensor, count: Size) -> Tensor:
    """In each column of `[look-ups, columns]`, the first of each bag's look-ups that `wins`."""
    precedence = (wins.shape[0] - arange(wins.shape[0]))[:, None]
    return precedence == gather(scatter_max(where(wins, precedence, 0), bags, count), bags)
