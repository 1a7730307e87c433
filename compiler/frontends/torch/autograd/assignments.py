"""Assigning to a tensor's `.data`: it gets other memory, and its earlier views keep the old.

x.data = v; f(x)   ->   y = v.detach(); f(y); and x is y once the call is over
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import get_proxy_slot, set_proxy_slot

from pullback.compiler.frontends.torch.autograd.marks import MARK, mark
from pullback.compiler.frontends.torch.autograd.recorder import Recorder
from pullback.compiler.frontends.torch.locations import current_place

WHAT = "assigning to a tensor's .data"
# Eager torch would differentiate at the new value what it has computed with the old.
_STALE = "changing the .data of a tensor that the backward pass reads; compute with its clone()"


class Assignments:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.present: dict[int, torch.Tensor] = {}
        """What stands for each tensor that was assigned to, by the latter's identity."""
        self._former: dict[int, tuple[torch.Tensor, str]] = {}
        """The tensors that no longer stand for one, and where that ended."""
        self._exposed: dict[int, tuple[torch.Tensor, str]] = {}
        """Those whose `.data` was taken. Eager torch does not notice a write through that."""

    def expose(self, x: torch.Tensor) -> None:
        self._exposed[id(x)] = x, current_place()
        if x.grad_fn is not None:
            mark("expose", 0, [x])

    def assign(self, x: torch.Tensor, detached: torch.Tensor) -> None:
        recorder, old = self._recorder, self.present.get(id(x), x)
        with recorder.off():
            is_trained = isinstance(x, nn.Parameter) or old.requires_grad
            expected, got = _type_of(x), _type_of(detached)
        if is_trained:
            recorder.refuse(f"{WHAT}, if it is a parameter or needs a gradient")
        elif expected != got:
            recorder.refuse(f"{WHAT}: expected {expected}, got {got}")
        elif recorder.backwards:
            recorder.refuse(f"{WHAT}, in a backward or a checkpoint")
        else:
            mark("assign", 0, [old], [detached])
            self._former[id(old)], self.present[id(x)] = (old, current_place()), detached
            # For what torch does with x out of any mode's sight, such as returning it.
            if (slot := get_proxy_slot(detached, recorder.tracer, None)) is not None:
                set_proxy_slot(x, recorder.tracer, slot)

    def use(self, x: Any) -> Any:
        """What an operator takes in its place."""
        if self._recorder.backwards:
            self._refuse_former([x])
        return self.present.get(id(x), x)

    def refuse_saved(self, step: Any) -> None:
        """Of a `grad_fn` that is to run."""
        for name in dir(step) if self._former or self._exposed else ():
            if name.startswith("_raw_saved_"):
                raw = getattr(step, name)
                saved = [x.data for x in (raw if type(raw) is tuple else [raw]) if x is not None]
                self._refuse_former(saved)
                for x in saved:
                    if id(x) in self._exposed and _is_overwritten(step, name):
                        self._recorder.refusals.add(_STALE, self._exposed[id(x)][1])

    def allow_writes(self, steps: Sequence[Any]) -> None:
        """Through an intermediate's `.data`, if none of those `grad_fn`s would notice them."""
        marks = self._recorder.tracer.graph.find_nodes(op="call_function", target=MARK)
        exposures = [node for node in marks if node.args[0] == "expose"]
        if exposures and not self._recorder.sites and not any(map(_may_be_stale, steps)):
            for node in exposures:
                node.graph.erase_node(node)

    def refuse_exposed(self) -> None:
        """Autograd has objected to a write, which it would have missed through a real `.data`."""
        for _, place in self._exposed.values():
            self._recorder.refusals.add("a write through the .data of a split's part", place)

    def _refuse_former(self, tensors: Iterable[Any]) -> None:
        for x in tensors:
            if id(x) in self._former:
                self._recorder.refusals.add(_STALE, self._former[id(x)][1])


def _may_be_stale(step: Any) -> bool:
    """A write to a view hides what it has saved."""
    saved = (name for name in dir(step) if name.startswith("_raw_saved_"))
    return "CopySlices" in step.name() or any(_is_overwritten(step, name) for name in saved)


def _is_overwritten(step: Any, name: str) -> bool:
    """In a trace `.data` is `detach`, so autograd compares versions as it unpacks the tensor."""
    try:
        getattr(step, name.removeprefix("_raw"))
    except RuntimeError:
        return True
    return False


def _type_of(x: torch.Tensor) -> str:
    shape = [n.node.hint if isinstance(n, torch.SymInt) else n for n in x.shape]
    return f"{str(x.dtype).removeprefix('torch.')}{shape} on {x.device}"
