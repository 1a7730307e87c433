"""A torch model and its loss, as a `Model` of the batch, the parameters and the buffers."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from pullback.compiler.driver import collector_paused
from pullback.compiler.frontends.torch.axes import FIRST_AXES, Axes
from pullback.compiler.frontends.torch.branches import Outcomes
from pullback.compiler.frontends.torch.capture import Objective, OwnError
from pullback.compiler.frontends.torch.metadata import as_pairs
from pullback.compiler.frontends.torch.trace import Trace
from pullback.compiler.frontends.torch.tracer import Tracer
from pullback.compiler.jit.python.guards import liftable
from pullback.compiler.jit.python.places import Place
from pullback.compiler.training.bags import NO_BAGS, Bags
from pullback.compiler.training.step import require_independent_examples
from pullback.compiler.transforms.per_example import PROOF_SIZE
from pullback.ir.errors import ArgumentError, PullbackError


@collector_paused()
def import_loss(
    objective: Objective,
    batch: Sequence[Any],
    by_example: bool = False,
    lifted: Sequence[Place] | None = None,
    axes: Axes = FIRST_AXES,
    outcomes: Outcomes | None = None,
) -> Trace:
    """`loss_fn(model(*batch[:-1]), batch[-1])`, in the model's present mode.

    With `by_example`, example i's loss is that of `[x[i:i+1] for x in batch]`, and any batch size
    fits, 0 too.

    The Python numbers in `lifted` are inputs if they can be, and so are those that the code changes
    itself. Without it the trace is for a file, which takes all that Python holds for constant.
    Branches on data go as `outcomes` says, and otherwise as the batch's values do.
    """
    if not isinstance(objective.model, nn.Module) or not callable(objective.loss_fn):
        raise ArgumentError(
            "expected a torch.nn.Module and a loss function, "
            f"got {type(objective.model).__name__} and {type(objective.loss_fn).__name__}"
        )
    bags = _examples_of(objective.model, batch) if by_example else NO_BAGS

    def traced(places: Sequence[Place]) -> Trace:
        return Tracer(objective, batch, by_example, places, axes, outcomes, bags).most_general()

    def lifting(places: Sequence[Place]) -> Trace | None:
        # Some code takes nothing but a real number.
        with contextlib.suppress(PullbackError):
            return traced(places)
        return None

    try:
        first = trace = (lifted and lifting(lifted)) or traced(())
    except OwnError as error:
        raise error.__cause__ or error from None
    while len(more := liftable([*trace.python.lifted, *trace.python.unlifted])) > len(
        trace.python.lifted
    ):
        if (wider := lifting(more)) is None:
            break
        trace = wider
    if lifted is None or by_example:
        trace.refuse_carried_state("a file" if lifted is None else "a private step")
    if lifted is not None and by_example:
        trace.refuse_kept_data()
    return first if lifted is None else trace


def _examples_of(model: nn.Module, batch: Sequence[Any]) -> Bags:
    """How the batch holds its examples, which the model must keep apart."""
    whole = Tracer(Objective(model, _sum_of_outputs), batch, by_example=True)
    is_even = len(set(whole.lengths)) == 1
    traced = whole.at(whole.resized(PROOF_SIZE) if is_even else whole.lengths).model
    whole.bags = Bags.of(traced)
    whole.bags.require_rows(whole.shapes)
    if not is_even:
        traced = whole.at(whole.resized(PROOF_SIZE, PROOF_SIZE)).model
    require_independent_examples(traced, whole.bags)
    return whole.bags


def _sum_of_outputs(output: Any, target: Any) -> torch.Tensor:
    """Stands in for the loss function, which is free to mix examples since it gets only one."""
    tensors = map(as_pairs, filter(torch.is_tensor, pytree.tree_leaves(output)))
    return sum((y.sum() for y in tensors if y.is_floating_point()), torch.zeros(()))
