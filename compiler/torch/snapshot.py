"""Telling, in microseconds, whether a model is still the one that was traced.

A trace depends on more than the tensors' values: on `training` flags, options such as `eps`,
submodules, hooks, and each tensor's shape, strides and `requires_grad`.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module

from pullback.compiler.torch.watch import containers_of, has_gradient_hook

_GLOBAL_HOOKS = (
    every_module._global_backward_hooks,
    every_module._global_backward_pre_hooks,
    every_module._global_forward_hooks,
    every_module._global_forward_pre_hooks,
)
_describe = operator.attrgetter("shape", "dtype", "requires_grad", "device")


class Snapshot:
    def __init__(self, root: nn.Module, read: Sequence[torch.Tensor]) -> None:
        """`read` holds the tensors that the trace takes as inputs."""
        # These views stay live, so that looking again runs no Python loop.
        self._views: list[Iterable[Any]] = [
            container.values() if isinstance(container, dict) else container
            for container in (*containers_of(root), *_GLOBAL_HOOKS)
        ]
        self._objects = list(chain.from_iterable(self._views))
        self._read = read
        self._descriptions = self._describe_tensors()

    def holds(self) -> bool:
        objects = list(chain.from_iterable(self._views))
        if len(objects) != len(self._objects):
            return False
        if not all(map(operator.is_, objects, self._objects)):
            if not all(map(self._is_alike, self._objects, objects)):
                return False
            self._objects = objects
        return self._describe_tensors() == self._descriptions and not any(
            map(has_gradient_hook, self._read)
        )

    def _describe_tensors(self) -> list[Any]:
        return [*map(_describe, self._read), *map(torch.Tensor.stride, self._read)]

    def _is_alike(self, old: object, new: object) -> bool:
        if old is new or type(old) is not type(new):
            return old is new
        if isinstance(old, torch.Tensor):
            # Such as an activation that an eager call has left behind.
            return not any(old is x for x in self._read)
        return isinstance(old, int | float | str) and old == new
