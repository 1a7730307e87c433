"""The loop of a recurrent layer, over sequences that may differ in length."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from pullback.ir import Composite, Size, Tensor, iota
from pullback.ir.errors import OutOfRangeError
from pullback.ops.indexing import check
from pullback.ops.pointwise import where
from pullback.ops.product import linear
from pullback.ops.scan import scan

Cell: TypeAlias = Callable[..., list[Tensor]]
"""From the input's share of the gates and the state, to the next state with the output first."""


def recur(
    cell: Cell,
    state: Sequence[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    reverse: bool,
) -> list[Tensor]:
    """Every output, then the last state, for x of `[time, batch, features]`.

    Past its length a sequence yields zeros and its state rests, so in reverse it starts at its end.
    """

    def step(old: list[Tensor], given: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        new = cell(given[0], *old)
        if lengths is not None:
            new = list(map(given[1].select, new, old))
        return new, new[0]

    if lengths is None:
        last, outputs = scan(step, list(state), [linear(x, weight, bias)], reverse)
        return [outputs, *last]
    is_live = (iota(x.shape[0])[:, None] < lengths)[..., None]
    # The padding may hold NaN, which would reach the weights' gradients.
    fed = linear(where(is_live, x, 0), weight, bias)
    last, outputs = scan(step, list(state), [fed, is_live], reverse)
    return [where(is_live, outputs, 0), *last]


def gates(x: Tensor, count: int) -> list[Tensor]:
    """`[batch, count·width]` in as many parts. One wide product serves all gates."""
    width = x.shape[1] // count
    return [x[:, i * width : (i + 1) * width] for i in range(count)]


def check_lengths(lengths: Tensor, least: int, most: Size, user: str) -> Tensor:
    """As int64, and checked to lie between those two."""
    lengths = lengths.astype("int64")
    message = f"{user}: expected lengths from {least} to the padded length, {most}"
    return check(lengths, (lengths >= least) & (lengths <= most), message, OutOfRangeError)


@Composite
def longest(lengths: Tensor) -> Tensor:
    """The length to which a batch is padded. Examples that share it do not count as mixed."""
    return lengths.max()
