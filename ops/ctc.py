"""Connectionist temporal classification: the likelihood of a transcript, over all alignments.

An alignment walks along `blank, label₁, blank, label₂, …, blank`. At each step it stays, moves on,
or skips a blank between two different labels. With eₜ(s) the score of state s's class:

    αₜ(s) = eₜ(s) + log(exp αₜ₋₁(s) + exp αₜ₋₁(s − 1) + exp αₜ₋₁(s − 2))

The backward recursion of the textbooks is this one's gradient.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from pullback.ir import Composite, Operand, Size, Tensor, as_tensor, iota
from pullback.ir.errors import ArgumentError, DTypeError, ShapeError
from pullback.ops.halves import in_float32
from pullback.ops.indexing import check, check_index, gather
from pullback.ops.loss import reduce_losses
from pullback.ops.movement import pad
from pullback.ops.pointwise import maximum, where
from pullback.ops.recurrent import check_lengths
from pullback.ops.running import log_of_sum
from pullback.ops.scan import cumsum, scan

__all__ = ["ctc_loss"]


@in_float32
def ctc_loss(
    log_probs: Operand,
    targets: Operand,
    input_lengths: Operand,
    target_lengths: Operand,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The CTC loss of `[time, batch, classes]`, for padded `[batch, labels]`.

    The mean is that of each loss over its target's length. A target that its input is too short for
    has an infinite loss, or with `zero_infinity` none.
    """
    scores, targets, steps, counts = map(
        as_tensor, (log_probs, targets, input_lengths, target_lengths)
    )
    _require_types(scores, targets, steps, counts, blank)
    time, batch, classes = scores.shape
    steps = check_lengths(steps, 0, time, "ctc_loss: input_lengths")
    counts = check_lengths(counts, 0, targets.shape[1], "ctc_loss: target_lengths")[:, None]
    state = iota(2 * targets.shape[1] + 1)
    labels = gather(targets.astype("int64"), where(state < 2 * counts, state >> 1, -1), 1)
    labels = where((state & 1 == 1) & (state < 2 * counts), labels, blank)
    labels = check_index(labels, classes, "ctc_loss: targets")
    may_skip = labels != pad(labels, [(2, -2)], blank)

    def step(alpha: Tensor, given: Sequence[Tensor]) -> tuple[Tensor, tuple[()]]:
        emission, is_live = given
        before, skipped = (pad(alpha, [(n, -n)], -math.inf) for n in (1, 2))
        paths = log_of_sum([alpha, before, where(may_skip, skipped, -math.inf)])
        return where(is_live, paths + emission, alpha), ()

    emissions = gather(scores.transpose(1, 2, 0), labels, 1).transpose(2, 0, 1)
    # Before the first step all is in the first state, from which it reaches the first two.
    start = where(state == 0, as_tensor(0, scores.dtype), -math.inf).broadcast_to(labels.shape)
    alpha, _ = scan(step, start, [emissions, (iota(time)[:, None] < steps)[..., None]])
    on_blank, on_label = (gather(alpha, 2 * counts - back, 1) for back in (0, 1))
    losses = -log_of_sum([on_blank, where(counts > 0, on_label, -math.inf)]).reshape(batch)
    if zero_infinity:
        losses = where(losses == math.inf, 0, losses)
    if reduction == "mean":
        losses = losses / maximum(counts.reshape(batch), 1).astype(scores.dtype)
    return reduce_losses(losses, reduction)


@Composite
def places_in_list(lengths: Tensor, total: Tensor, width: Size) -> Tensor:
    """`[sequences, width]`: where each element is, if they lie end to end in a list of `total`."""
    ends = cumsum(lengths)
    message = "ctc_loss: expected target_lengths that add up to the number of targets"
    ends = check(ends, (iota(ends.shape[0]) < ends.shape[0] - 1) | (ends == total), message)
    return (ends - lengths)[:, None] + iota(width)


def _require_types(
    scores: Tensor, targets: Tensor, steps: Tensor, counts: Tensor, blank: int
) -> None:
    given = ", ".join(str(x.type) for x in (scores, targets, steps, counts))
    batches = {scores.shape[1:2], targets.shape[:1], steps.shape, counts.shape}
    if (scores.ndim, targets.ndim, len(batches)) != (3, 2, 1):
        raise ShapeError(
            "ctc_loss: expected [time, batch, classes], [batch, labels] and two of [batch], "
            f"got {given}"
        )
    if not scores.type.is_float or {steps.dtype.kind, counts.dtype.kind} - {"i", "u"}:
        raise DTypeError(f"ctc_loss: expected float scores and integer lengths, got {given}")
    if blank < 0 or (isinstance(classes := scores.shape[2], int) and blank >= classes):
        raise ArgumentError(f"ctc_loss: expected a blank in [0, {scores.shape[2]}), got {blank}")
