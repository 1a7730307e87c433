"""The user's `torch.optim` optimizer, as the update phase of a step and the memory behind it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.optim import optimizer as every_optimizer

from pullback import ops
from pullback.compiler.training import Phase
from pullback.ir import Node, Tensor, placeholder
from pullback.ir.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError

_HYPERPARAMETERS = ("lr", "weight_decay", "momentum", "dampening")
_read_hyperparameters = operator.itemgetter(*_HYPERPARAMETERS)


def structure_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    """All about the optimizer that the graph depends on. Raises if it cannot be compiled."""
    if type(optimizer) is not torch.optim.SGD:
        raise UnsupportedError(
            f"optimizer: expected a torch.optim.SGD, got {type(optimizer).__qualname__}"
        )
    if (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or every_optimizer._global_optimizer_pre_hooks
        or every_optimizer._global_optimizer_post_hooks
    ):
        raise UnsupportedError("optimizer: expected no step hooks, since step() is never called")
    if any(group["differentiable"] for group in optimizer.param_groups):
        raise UnsupportedError("optimizer: expected differentiable=False, got True")
    return [
        (list(map(id, g["params"])), bool(g["momentum"]), g["nesterov"], g["maximize"])
        for g in optimizer.param_groups
    ]


class SgdUpdate:
    """Updates those of the optimizer's parameters that get a gradient, and no others."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, trained: dict[str, tuple[Tensor, torch.Tensor]]
    ) -> None:
        self._optimizer = optimizer
        groups = optimizer.param_groups
        group_of = {id(live): i for i, group in enumerate(groups) for live in group["params"]}
        if len(group_of) != sum(len(group["params"]) for group in groups):
            raise ArgumentError("optimizer: expected each parameter once, got one of them twice")
        owned = {name: pair for name, pair in trained.items() if id(pair[1]) in group_of}
        if not owned:
            raise ArgumentError(
                "optimizer: expected it to hold a parameter that the loss depends on and that "
                "requires a gradient, got none"
            )
        settings = [
            {key: placeholder(f"group_{i}.{key}", (), "float64") for key in _HYPERPARAMETERS}
            for i in range(len(groups))
        ]
        grads, velocities, firsts = [], [], []
        writes: dict[Node, Node] = {}
        self._with_momentum: dict[str, torch.Tensor] = {}
        for name, (x, live) in owned.items():
            group, velocity = groups[group_of[id(live)]], None
            options: dict[str, Any] = {key: group[key] for key in ("nesterov", "maximize")}
            grads.append(placeholder(f"{name}.grad", x.shape, x.dtype))
            if group["momentum"]:
                velocity = placeholder(f"{name}.momentum_buffer", x.shape, x.dtype)
                options["is_first"] = placeholder(f"{name}.is_first", (), bool)
                velocities.append(velocity)
                firsts.append(options["is_first"])
                self._with_momentum[name] = live
            options |= settings[group_of[id(live)]]
            stepped, accelerated = ops.sgd(x, grads[-1], velocity, **options)
            writes[x.node] = stepped.node
            if velocity is not None and accelerated is not None:
                writes[velocity.node] = accelerated.node

        self.parameters = [x for x, _ in owned.values()]
        scalars = [*(x for group in settings for x in group.values()), *firsts]
        inputs = [*grads, *self.parameters, *velocities, *scalars]
        self.phase = Phase([x.node for x in inputs], [], writes)
        """Takes the gradients of `parameters`, those parameters, `state`, and then scalars."""

        self._settings = np.zeros((len(groups), len(_HYPERPARAMETERS)), np.float64)
        self._is_first = np.zeros(len(firsts), np.bool_)
        self.scalar_addresses = [*_addresses(self._settings), *_addresses(self._is_first)]
        self.state: list[torch.Tensor] = []
        self._is_installed = False

    @property
    def state_owners(self) -> Sequence[torch.Tensor]:
        """For each tensor of `state`, the parameter whose shape and strides it has."""
        return list(self._with_momentum.values())

    def load(self) -> None:
        """Read the hyperparameters and find `state`, leaving the optimizer as it is."""
        for row, group in zip(self._settings, self._optimizer.param_groups, strict=True):
            row[:] = tuple(map(float, _read_hyperparameters(group)))
        state = self._optimizer.state
        found = [state.get(x, {}).get("momentum_buffer") for x in self._with_momentum.values()]
        self.state = list(map(_velocity, self._with_momentum.items(), found))
        self._is_first[:] = [velocity is None for velocity in found]
        self._is_installed = all(map(operator.is_, found, self.state))

    def commit(self) -> None:
        """After a step that succeeded, leave what `optimizer.step()` would have."""
        if not self._is_installed:
            for x, velocity in zip(self._with_momentum.values(), self.state, strict=True):
                self._optimizer.state[x]["momentum_buffer"] = velocity
        # Schedulers warn unless they find this mark of a step.
        self._optimizer._opt_called = True  # type: ignore[attr-defined]


def _velocity(owner: tuple[str, torch.Tensor], found: torch.Tensor | None) -> torch.Tensor:
    """`found`, if it lies in memory as its parameter does. A loaded checkpoint may not."""
    name, x = owner
    if found is not None:
        if found.shape != x.shape or found.dtype != x.dtype:
            raise (ShapeError if found.shape != x.shape else DTypeError)(
                f"the momentum of {name}: expected {x.dtype}{list(x.shape)}, "
                f"got {found.dtype}{list(found.shape)}"
            )
        if found.stride() == x.stride() and found.is_cpu and not found.is_neg():
            return found
    with torch.inference_mode(False):
        velocity = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")
        return velocity.zero_() if found is None else velocity.copy_(found.detach())


def _addresses(array: np.ndarray[Any, Any]) -> range:
    return range(array.ctypes.data, array.ctypes.data + array.nbytes, array.itemsize)
