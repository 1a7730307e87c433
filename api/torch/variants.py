"""The traces of one model, and the search for the one that holds for a call."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch

from pullback.compiler.driver import collector_paused
from pullback.compiler.frontends.torch.axes import AxisHistory
from pullback.compiler.frontends.torch.batches import Form, flatten_batch, tiled
from pullback.compiler.frontends.torch.branches import Outcomes, corrected
from pullback.compiler.jit.python.guards import liftable
from pullback.ir.errors import BranchError, ShapeError, UnsupportedError
from pullback.torch.forward import Forward, Request
from pullback.torch.tensors import Likeness

MOST_VARIANTS = 32
MOST_TRACES_IN_A_ROW = 3
MOST_FOR_ONE_CAUSE = 4

Variant = TypeVar("Variant", bound=Forward)
Result = TypeVar("Result")
Tensors = Sequence[torch.Tensor]


class Variants(Generic[Variant]):
    """One for each state that the model was seen in, and each way through its branches.

    With a `witness`, no batch chooses its program: branches go as on that one, or the call raises.
    """

    def __init__(
        self,
        trace: Callable[[Request], Variant],
        history: AxisHistory,
        witness: Tensors | None = None,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        self._optimizer = optimizer
        self._trace, self.history, self._witness = trace, history, witness
        self.known: list[Variant] = []
        """The latest first."""
        self.latest_batch: Sequence[Any] = ()
        self._like_latest: Likeness | None = None
        self._traces_in_a_row = 0
        self._has_warned = False

    def run(
        self,
        batch: Sequence[Any],
        action: Callable[[Variant, Tensors], Result],
        outcomes: Outcomes | None = None,
        may_be_empty: bool = False,
    ) -> Result:
        """`action` with the variant whose assumptions hold. It first tries those in `outcomes`."""
        variant, tensors = self.prepare(batch, outcomes, may_be_empty)
        if not variant.outcomes or self._witness is not None:
            return action(variant, tensors)
        # A branch may be on a random number, which must be the same at the next try.
        generator = torch.get_rng_state()
        proved: Outcomes = {}
        while True:
            try:
                return action(variant, tensors)
            except BranchError as error:
                earlier, proved = proved, corrected(variant.outcomes, error)
                if not earlier.items() < proved.items():
                    raise  # It is within rounding of the threshold, and two programs disagree.
            torch.set_rng_state(generator)
            variant, tensors = self.prepare(batch, proved, may_be_empty)

    def prepare(
        self, batch: Sequence[Any], outcomes: Outcomes | None = None, may_be_empty: bool = False
    ) -> tuple[Variant, Tensors]:
        is_like_latest = self._like_latest is not None and self._like_latest.holds(batch)
        if is_like_latest and not outcomes and self.known[0].is_valid(batch):
            self.latest_batch, self._traces_in_a_row = batch, 0
            self.known[0].require_apart(batch)
            return self.known[0], batch
        tensors, form = flatten_batch(batch, may_be_empty or self._witness is not None)
        for position, is_leaf in form.variables:
            self._refuse_trained(position, tensors[position], is_leaf)
        if (variant := self._find(tensors, form, outcomes or {})) is None:
            self._count_trace()
            variant = self._new(batch, outcomes or {})
        else:
            self._traces_in_a_row = 0
        if self.known[:1] != [variant]:
            self.known = [variant, *(known for known in self.known if known is not variant)]
            self._evict()
        is_as_given = not (form.variables or form.pairs or variant.written or variant.replaced)
        self._like_latest = Likeness(batch) if is_as_given else None
        self.latest_batch = batch
        variant.require_apart(tensors)
        variant.receive(tensors)
        return variant, tensors

    def _refuse_trained(self, position: int, x: torch.Tensor, is_leaf: bool) -> None:
        if not is_leaf:
            raise UnsupportedError(
                f"batch[{position}] requires a gradient, which a step does not send back to "
                "where the tensor came from; detach it"
            )
        groups = [] if self._optimizer is None else self._optimizer.param_groups
        given = x._base if x._is_view() and x._base.is_complex() else x  # type: ignore[union-attr]
        if any(given is own for group in groups for own in group["params"]):
            raise UnsupportedError(
                f"batch[{position}] is one of the optimizer's parameters, but a step does not "
                "train its batch; let the model read that tensor itself"
            )

    def _find(self, tensors: Tensors, form: Form, outcomes: Outcomes) -> Variant | None:
        for known in self.known:
            if outcomes.items() <= known.outcomes.items() and known.suits(tensors, form):
                return known
        return None

    @collector_paused()
    def _new(self, batch: Sequence[Any], outcomes: Outcomes) -> Variant:
        tensors, form = flatten_batch(batch, may_be_empty=True)
        history, axes = self.history.after(batch)
        if self._witness is not None:
            batch = form.build([self._stand_in(i, x) for i, x in enumerate(tensors)])
        lifted = liftable([x for known in self.known for x in known.python.guards.varying()])
        try:
            variant = self._trace(Request(batch, lifted, axes, outcomes))
        except ShapeError as error:
            try:
                for known in self.known[:1]:
                    known.require_types(tensors, form)
            except ShapeError as plainer:
                raise ShapeError(f"{plainer}\n{error}") from error
            raise
        variant.python.load(tensors)
        if history.changed != self.history.changed:
            # A file that is saved later must not come from one that fixes such an axis.
            self.known = [x for x in self.known if set(axes.inner) <= set(x.axes.inner)]
        self.history = history
        for cause in variant.assumptions:
            if len({x.assumptions.get(cause) for x in (variant, *self.known)}) > MOST_FOR_ONE_CAUSE:
                self._warn(f"compiles again, which is slow, for each {cause}")
        return variant

    def _count_trace(self) -> None:
        changed = self.known[0].python.changed() if self.known else []
        self._traces_in_a_row = self._traces_in_a_row + 1 if changed else 0
        if self._traces_in_a_row > MOST_TRACES_IN_A_ROW:
            self._warn(
                "is traced again at every call, which is slow. Its code needs the very value of "
                f"{', '.join(changed[:3])}, which keeps changing"
            )

    def _stand_in(self, position: int, x: torch.Tensor) -> torch.Tensor:
        like = torch.zeros_like(x)
        given = (self._witness or ())[position : position + 1]
        return like.copy_(tiled(given[0], x.shape)) if given else like

    def _evict(self) -> None:
        is_full = len(self.known) > MOST_VARIANTS
        del self.known[MOST_VARIANTS:]
        if is_full:
            self._warn(
                f"has needed more than {MOST_VARIANTS} programs, and will keep compiling. The "
                "model takes many ways through branches on data, or depends on Python state that "
                "has many values"
            )

    def _warn(self, text: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"pullback: this step {text}", stacklevel=2)
