"""Switching torch's tracer off for autograd's engine, and on again for the user's code in it."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode
from torch.overrides import TorchFunctionMode

from pullback.compiler.frontends.refusals import Refusals
from pullback.compiler.frontends.torch.autograd.marks import Tensors
from pullback.compiler.frontends.torch.locations import current_place
from pullback.compiler.frontends.torch.recording import unwatched

_present_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack


class Recorder:
    """The modes and the observer as they stand now, with `checks` on top."""

    def __init__(self, checks: TorchFunctionMode, refusals: Refusals) -> None:
        self.refusals = refusals
        self.undo = contextlib.ExitStack()
        self.sites = 0
        """How many custom functions, hooks and checkpoints a backward pass may have to run."""
        self.backwards = self.vmaps = 0
        """How many are running. The body of a scan counts as a vmap."""
        self._checks, self._modes = checks, _present_modes()
        self._observer = sys.gettrace()
        proxies = get_proxy_mode()
        assert proxies is not None
        self._proxies = proxies
        self.tracer: Any = proxies.tracer
        self._numbers = itertools.count(1)

    @property
    def is_on(self) -> bool:
        """False in other threads, and within one of torch's operators."""
        return any(mode is self._checks for mode in _present_modes())

    def refuse(self, what: str) -> None:
        self.refusals.add(what, current_place())

    def next_number(self, what: str) -> int:
        if self.vmaps:
            self.refuse(f"{what} under vmap or in a scan")
        return next(self._numbers)

    def patch(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.undo.callback(delattr, owner, name)
        setattr(owner, name, value)

    def divert(self, owner: Any, name: str, function: Any) -> None:
        """Patch a function, for the recorded code alone."""
        original = getattr(owner, name)
        self.patch(owner, name, lambda *x, **k: (function if self.is_on else original)(*x, **k))

    @contextlib.contextmanager
    def off(self) -> Iterator[None]:
        with unwatched(), _function_modes([]), disable_proxy_modes_tracing():
            yield

    @contextlib.contextmanager
    def in_backward(self, step: str | None) -> Iterator[None]:
        """On again. `step` is that of the refusals at the time of the forward pass."""
        self.refusals.step = step
        self.backwards += 1
        with self.off(), self._proxies, _function_modes(self._modes):
            sys.settrace(self._observer)
            try:
                yield
            finally:
                sys.settrace(None)
                self.backwards -= 1

    def blanks(self, likes: Tensors, given: Tensors) -> list[Any]:
        """Recorded tensors for the engine's own, to which a mark then gives their values."""
        blanks: list[Any] = []
        for like, x in zip(likes, given, strict=True):
            blanks.append(None)
            if like is not None and x is not None:
                with unwatched(), torch._C.DisableTorchFunction():
                    blanks[-1] = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
                self.link(blanks[-1], x)
        return blanks

    def link(self, y: torch.Tensor, source: torch.Tensor) -> None:
        """In torch's graph alone, let y follow from `source`, which must broadcast to it."""
        with self.off(), torch.enable_grad():
            y.detach_().copy_(source)


@contextlib.contextmanager
def _function_modes(modes: Sequence[Any]) -> Iterator[None]:
    """Those in the place of the present ones."""

    def swap(new: Sequence[Any]) -> list[Any]:
        old = [torch._C._pop_torch_function_stack() for _ in _present_modes()]
        for mode in new:
            torch._C._push_on_torch_function_stack(mode)
        return old[::-1]

    outer = swap(modes)
    try:
        yield
    finally:
        swap(outer)
