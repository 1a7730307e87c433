"""Layers with state of their own: counters, or parameters that they update themselves."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.compiler.jit.arguments import Arguments, is_tensor, split
from pullback.compiler.jit.derivatives import Trace
from pullback.compiler.jit.dispatcher import Routine
from pullback.compiler.jit.function import TracedFunction
from pullback.ir import Tensor
from pullback.torch import half_precision, tensors

_is_suspended = ContextVar("is_suspended", default=False)


@contextlib.contextmanager
def suspending_own_updates() -> Iterator[None]:
    """Meanwhile, layers return ordinary gradients, as they do in an exported graph."""
    token = _is_suspended.set(True)
    try:
        yield
    finally:
        _is_suspended.reset(token)


def is_one_graph() -> bool:
    """Whether a layer should be a pure function, and leave its updates to whoever calls it."""
    return torch.compiler.is_exporting() or (
        not torch.compiler.is_compiling() and _is_suspended.get()
    )


class SelfUpdating(nn.Module):
    """A layer that applies an optimizer of its own in the backward pass. A step does the same."""

    def updated_parameters(self) -> Sequence[torch.Tensor]:
        """No other optimizer sees a gradient for these."""
        raise NotImplementedError

    def own_updates(
        self, traced: Callable[[torch.Tensor], Tensor], grads: Mapping[torch.Tensor, Tensor]
    ) -> dict[torch.Tensor, Tensor]:
        """New values for its tensors, given the gradients of those parameters that have one."""
        raise NotImplementedError


class KeepingFunction(TracedFunction):
    """The last item that `function` returns holds tensors for a backward pass alone."""

    def routine_of(self, trace: Trace) -> Routine:
        routine = super().routine_of(trace)
        routine.kept = len(trace.results.last_item.paths())
        return routine


class UpdatingFunction(TracedFunction):
    """`function(state, …)` returns `(new state, results)`, and a call overwrites the state.

    The state is torch tensors, in lists. Nothing is differentiated, and a failed check changes
    nothing.
    """

    def routine_of(self, trace: Trace) -> Routine:
        state, _ = split(trace.results.fill(trace.outputs)[0], is_tensor)
        updates = {position: position for position in range(len(state))}
        return Routine(trace.graph, self.target, updates=updates, typical=self.typical_sizes)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = half_precision.widened((given := Arguments(args, kwargs)).tensors)
        found = self._specialize(given, inputs)
        routine, state = found.routine, inputs[: len(found.routine.updates)]
        layouts = (*map(tensors.layout_of, state), *routine.row_major_outputs[len(state) :])
        tensors.prepare(routine, inputs, layouts)  # Ctrl-C need not wait for the compiler.
        with Uninterrupted():
            results = tensors.run(routine, inputs, layouts)
            for old, new in zip(given.tensors, state, strict=False):
                if old is not new:
                    old.detach().copy_(new.detach())
        return found.results.last_item.fill(results)
