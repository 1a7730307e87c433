"""A private step's model follows neither how a draw is cut into micro-batches, nor its padding.

One example more shifts others into a later micro-batch. Were the model another there, their
gradients would change too, and the sum would move by more than the bound.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pullback.compiler.frontends.torch.batches import Form
from pullback.compiler.frontends.torch.trace import Trace
from pullback.compiler.training.carried import is_same_update
from pullback.compiler.training.model import Model
from pullback.ir.errors import ArgumentError, UnsupportedError
from pullback.torch.guards import StepGuards


class Snapshot:
    """All that one micro-batch found, besides its examples."""

    def __init__(
        self, trace: Trace, guards: StepGuards, form: Form, batch: Sequence[torch.Tensor]
    ) -> None:
        self._trace, self._guards, self._form, self._batch = trace, guards, form, batch
        lifted = {id(x) for x, *_ in trace.python.inputs}
        self._copies: dict[str, torch.Tensor] = {}
        self._versions: dict[str, tuple[torch.Tensor, int]] = {}
        for name, x in trace.model.values.items():
            if x.numel() == 1 or id(x) in lifted:
                self._copies[name] = x.detach().clone()
            elif not x.is_inference():
                self._versions[name] = x, x._version

    def require_same(self, later: Snapshot) -> None:
        if changed := self._changes(later):
            raise ArgumentError(
                "expected all micro-batches of a private step to find the same model and loss, "
                f"but {changed[0]} has changed since accumulate() was called; change it between "
                "steps"
            )

    def _changes(self, later: Snapshot) -> list[str]:
        python = self._trace.python
        if later._form != self._form:
            return ["a part of the batch that is no tensor"]
        if later._guards is not self._guards and not self._guards.hold(self._batch):
            labels = python.changed() or ["the model"]
            # The model may fill a cache of its own.
            if others := [x for x in labels if x not in python.started]:
                return others
            python.load(self._batch)
        now = self._trace.model.values
        numbers = {id(x) for x, *_ in python.inputs}
        names = [n for n, (x, at) in self._versions.items() if now[n] is not x or x._version != at]
        names += [n for n, x in self._copies.items() if not x.allclose(now[n], 0, 0, True)]
        return ["a number in Python" if id(now[n]) in numbers else n for n in names]


def require_same_updates(model: Model, other: Model) -> None:
    """Of two traces at different lengths, each of which may have taken its own for a constant."""
    for name in sorted(model.updates.keys() | other.updates.keys()):
        if not is_same_update(name, model, other):
            raise UnsupportedError(
                f"the buffer {name} would reveal the lengths of a batch: for a private step, "
                "expected the same update at every length, got another than the example batch's"
            )
