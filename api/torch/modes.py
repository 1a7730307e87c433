"""Putting a model in training mode or in eval mode for a while, as saving it must."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, TypeAlias

import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from pullback.compiler.frontends.torch.capture_checks import restoring_attributes
from pullback.ir.errors import UnsupportedError

Modes: TypeAlias = Mapping[nn.Module, bool]
"""Whether each module is training. A parent comes before its children."""


def as_trained(model: nn.Module, latest: Modes) -> contextlib.AbstractContextManager[None]:
    """Validation leaves all layers in eval mode. A checkpoint that follows must train as before."""
    layers = (x for x in model.modules() if not any(True for _ in x.children()))
    if any(x.training for x in layers) or all(x.training or not latest[x] for x in latest):
        return contextlib.nullcontext()
    return in_modes(model, latest)


@contextlib.contextmanager
def in_modes(model: nn.Module, modes: Modes) -> Iterator[None]:
    """A module's own `train` may do more than set a flag. All of that is undone."""
    tensors = _tensors(model)
    saved = {name: (x.requires_grad, x.detach()) for name, x in tensors.items()}
    untouched = _Untouched(tensors, any(modes.values()))
    try:
        with restoring_attributes(model):
            with untouched:
                for module, training in modes.items():
                    if module is model or module.training != training:
                        (module.train if training else module.eval)()
            now = _tensors(model)
            for name, (_, memory) in saved.items():
                if now.get(name) is not tensors[name] or _memory(now[name]) != _memory(memory):
                    untouched.refuse(name)
            yield
    finally:
        for name, (requires_grad, memory) in saved.items():
            if _memory(x := tensors[name]) != _memory(memory):
                x.data = memory
            if x.requires_grad != requires_grad:
                x.requires_grad = requires_grad


class _Untouched(TorchDispatchMode):
    """All entry points share the weights, and what is computed from them once would go stale."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], training: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names = {_memory(x): name for name, x in tensors.items()}
        self._training = training

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in filter(torch.is_tensor, pytree.tree_leaves((args, kwargs))):
            if (memory := _memory(x)) and memory in self._names:
                self.refuse(self._names[memory])
        return func(*args, **(kwargs or {}))

    def refuse(self, name: str) -> NoReturn:
        if self._training:
            method, advice = "train", "call it before saving"
        else:
            method, advice = "eval", "do that in the forward pass"
        raise UnsupportedError(f"the model's {method}() changes or computes with {name}; {advice}")


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


def _memory(x: torch.Tensor) -> int:
    """0 if it has none."""
    return x.untyped_storage().data_ptr() if x.layout == torch.strided else 0
