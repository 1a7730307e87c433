"""Telling, in microseconds, whether a model is still the one that was traced.

A trace depends on more than the tensors' values: on `training` flags, options such as `eps`,
submodules, hooks, and each tensor's shape, strides and `requires_grad`.

Each step checks with caches that its kernels have emptied, so no check runs a Python loop.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module

from pullback.compiler.frontends.torch.capture_checks import containers_of
from pullback.torch.tensors import metadata_of

_GLOBAL_HOOKS = (
    every_module._global_backward_hooks,
    every_module._global_backward_pre_hooks,
    every_module._global_forward_hooks,
    every_module._global_forward_pre_hooks,
)
_gradient_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_END = (object(),)


class Contents:
    """The very objects that some dicts and lists hold."""

    def __init__(self, containers: Iterable[Any]) -> None:
        self._empty: list[Any] = []
        self._views: list[Iterable[Any]] = []
        for container in containers:
            if container:
                self._views.append(container.values() if isinstance(container, dict) else container)
            else:
                self._empty.append(container)
        self._views.append(_END)
        self._objects = list(chain.from_iterable(self._views))

    def are_same(self) -> bool:
        now = chain.from_iterable(self._views)
        return not any(self._empty) and all(map(operator.is_, now, self._objects))

    def follow(self, is_harmless: Callable[[Any, Any], bool]) -> bool:
        """Take the present objects, if each is the old one or has harmlessly replaced it."""
        now = list(chain.from_iterable(self._views))
        if any(self._empty) or len(now) != len(self._objects):
            return False
        is_new = list(map(operator.is_not, self._objects, now))
        if not all(map(is_harmless, compress(self._objects, is_new), compress(now, is_new))):
            return False
        self._objects = now
        return True


class ModuleGuards:
    def __init__(self, root: nn.Module, read: Sequence[torch.Tensor]) -> None:
        """`read` holds the tensors that the trace takes as inputs."""
        self._contents = Contents([*containers_of(root), *_GLOBAL_HOOKS])
        self._read = read
        self._metadata = metadata_of(read)

    def hold(self) -> bool:
        if not (self._contents.are_same() or self._contents.follow(self._is_alike)):
            return False
        hooks = chain.from_iterable(map(_gradient_hooks, self._read))
        return metadata_of(self._read) == self._metadata and not any(hooks)

    def _is_alike(self, old: object, new: object) -> bool:
        if type(old) is not type(new):
            return False
        if isinstance(old, torch.Tensor):
            # Such as an activation that an eager call has left behind.
            return not any(old is x for x in self._read)
        return isinstance(old, int | float | str) and old == new
