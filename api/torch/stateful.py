"""Layers with state of their own: counters, or parameters that they update themselves."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar

import torch
from torch import nn

from pullback.ir import Tensor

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
