"""Loops, and running sums and products.

A sum takes linear time, and a number of kernels that does not depend on the length.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pullback.ir import (
    Composite,
    Operand,
    Size,
    Tensor,
    as_tensor,
    full,
    iota,
    loops,
    sizes,
    trees,
    types,
)
from pullback.ir import primitives as p
from pullback.ir.errors import ArgumentError, DTypeError, ShapeError
from pullback.ir.tensor import promote
from pullback.ir.tracing import one_level_deeper
from pullback.ir.unstacking import step_of
from pullback.ops.halves import in_float32
from pullback.ops.indexing import gather, scatter_add
from pullback.ops.movement import concat, flip, in_blocks, on_last_axis, pad
from pullback.ops.pointwise import as_float64, where

__all__ = ["cumsum", "scan"]

# Within a block the work is quadratic. Three levels of blocks leave n / 2¹⁵ totals at the top,
# whose square stays below n up to a billion elements.
_BLOCK = 32
_LEVELS = 3
# A tally has a total for each row and block, so its blocks are longer.
_TALLY_BLOCK = 128


def scan(
    body: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    reverse: bool = False,
    length: Size | None = None,
) -> tuple[Any, Any]:
    """Loop over the first axis of `xs` with `carry, y = body(carry, x)`: (last carry, stacked ys).

    Each may be a nest of tensors, or None. Without `xs`, `length` gives the number of steps. With
    `reverse` the last x comes first, and each y still stands where its x does.
    """
    if not callable(body):
        raise ArgumentError(f"scan: expected a function as the body, got {body!r}")
    if not isinstance(reverse, bool):
        raise ArgumentError(f"scan: expected True or False for reverse, got {reverse!r}")
    first, sliced = _leaves(init, "carry"), _leaves(xs, "xs")
    steps = _length({path: as_tensor(x) for path, x in sliced.items()}, length)
    loop = loops.OpenLoop(steps, reverse, {}, {})
    x = _filled(xs, [Tensor(step_of(as_tensor(whole).node, loop)) for whole in sliced.values()])

    def step() -> tuple[dict[str, Any], Any]:
        loop.init = {}
        carry = _filled(init, [Tensor(loop.carry(as_tensor(own).node)) for own in first.values()])
        with one_level_deeper("scan"):
            returned = body(carry, x)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise ArgumentError(f"scan: expected the body to return (carry, y), got {returned!r}")
        if (nexts := _leaves(returned[0], "carry")).keys() != first.keys():
            expected, got = (", ".join(side) or None for side in (first, nexts))
            raise ShapeError(f"scan: expected the body to return {expected}; got {got}")
        return nexts, returned[1]

    nexts, y = step()
    # A Python number takes the dtype that the body gives it, which then needs another trace.
    while numbers := {
        path: promote(own, nexts[path])[0]
        for path, own in first.items()
        if isinstance(own, int | float)
        and promote(own, nexts[path])[0].dtype != as_tensor(own).dtype
    }:
        first |= numbers
        nexts, y = step()
    loop.nexts = [
        _next_carry(path, as_tensor(own), nexts[path]).node for path, own in first.items()
    ]
    results = list(map(Tensor, loop.results([as_tensor(z).node for z in _leaves(y, "y").values()])))
    return _filled(init, results[: len(first)]), _filled(y, results[len(first) :])


def _leaves(tree: Any, root: str) -> dict[str, Any]:
    leaves, structure = trees.flatten(tree)
    paths = structure.paths(root)
    if len(set(paths)) < len(paths):
        raise ArgumentError(f"scan: expected keys that print differently, got {', '.join(paths)}")
    return {path: leaf for path, leaf in zip(paths, leaves, strict=True) if leaf is not None}


def _filled(tree: Any, tensors: list[Tensor]) -> Any:
    supply = iter(tensors)
    return trees.map_leaves(lambda leaf: None if leaf is None else next(supply), tree)


def _length(xs: dict[str, Tensor], given: Size | None) -> Size:
    lengths = {x.shape[:1] for x in xs.values()}
    lengths |= set() if given is None else {(types.as_size(given),)}
    if len(lengths) == 1 and (first := lengths.pop()) and not sizes.at_most(first[0], -1):
        return first[0]
    got = [f"{path}: {x.type}" for path, x in xs.items()]
    got += [] if given is None else [f"length={given}"]
    raise ShapeError(
        "scan: expected one number of steps, as the first axis of all xs or as `length`; "
        f"got {', '.join(got) or 'neither'}"
    )


def _next_carry(path: str, first: Tensor, value: Operand) -> Tensor:
    found = promote(value, first)[0] if isinstance(value, int | float) else as_tensor(value)
    if found.type != first.type:
        error = DTypeError if found.shape == first.shape else ShapeError
        raise error(f"scan: expected the body to keep {path} a {first.type}, got {found.type}")
    return found


@in_float32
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


def whole_product(x: Tensor) -> Tensor:
    """Of the last axis, which stays with size 1. By halving: no division spoils it at zeros."""
    rows = as_float64(x)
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
