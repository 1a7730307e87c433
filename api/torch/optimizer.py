"""The user's `torch.optim` optimizer, as the update phase of a step and the memory behind it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.optim import optimizer as every_optimizer

from pullback import ops
from pullback.compiler.frontends.torch.metadata import TORCH_DTYPES
from pullback.compiler.training.step import Phase
from pullback.ir import Array, Node, Tensor, placeholder
from pullback.ir.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from pullback.ir.graph import attributed_to
from pullback.torch.guards import Contents
from pullback.torch.tensors import address_of

Group: TypeAlias = Mapping[str, Any]

_ARRAYS = (torch.Tensor, np.ndarray)


class _Method(NamedTuple):
    """What one group asks for."""

    update: Callable[..., tuple[Tensor | None, ...]]
    """(parameter, gradient, *state, **options, **hyperparameters) to (parameter, *state)."""
    state: tuple[str, ...]
    """torch's keys. All but "step" are shaped like the parameter."""
    options: Mapping[str, bool]
    hyperparameters: tuple[str, ...]


def _sgd(group: Group) -> _Method:
    options = {"nesterov": group["nesterov"], "maximize": group["maximize"]}
    state = ("momentum_buffer",) * bool(group["momentum"])
    hyperparameters = ("weight_decay", "momentum", "dampening") if state else _decay(group)
    return _Method(ops.sgd, state, options, ("lr", *hyperparameters))


def _adam(group: Group) -> _Method:
    options = {"decoupled": group["decoupled_weight_decay"], "maximize": group["maximize"]}
    state = ("step", "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"])
    return _Method(ops.adam, state, options, ("lr", "beta1", "beta2", "eps", "weight_decay"))


def _adagrad(group: Group) -> _Method:
    hyperparameters = ("lr", "lr_decay", "eps", *_decay(group))
    return _Method(ops.adagrad, ("step", "sum"), {"maximize": group["maximize"]}, hyperparameters)


def _decay(group: Group) -> tuple[str, ...]:
    """Left out of the graph while it is zero, so that a table's untouched rows are left alone."""
    return ("weight_decay",) * bool(group["weight_decay"])


# By exact class: a subclass may step in its own way.
_METHODS: dict[type, Callable[[Group], _Method]] = {
    torch.optim.SGD: _sgd,
    torch.optim.Adam: _adam,
    torch.optim.AdamW: _adam,
    torch.optim.Adagrad: _adagrad,
}


def structure_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    """All about the optimizer that the graph depends on. Raises if it cannot be compiled."""
    if (method_of := _METHODS.get(type(optimizer))) is None:
        raise UnsupportedError(
            "optimizer: expected SGD, Adam, AdamW or Adagrad from torch.optim, "
            f"got {type(optimizer).__module__}.{type(optimizer).__qualname__}"
        )
    if any(_hooks_of(optimizer)):
        raise UnsupportedError("optimizer: expected no step hooks, since step() is never called")
    if any(group["differentiable"] for group in optimizer.param_groups):
        raise UnsupportedError("optimizer: expected differentiable=False, got True")
    return [
        (list(map(id, group["params"])), method_of(group), _counter_of(group))
        for group in optimizer.param_groups
    ]


class _Counter(NamedTuple):
    """How torch keeps the "step" of a group's parameters, as its kernels require."""

    dtype: str
    is_on_device: bool


def _counter_of(group: Group) -> _Counter:
    is_fused = bool(group.get("fused"))
    is_wide = torch.get_default_dtype() == torch.float64 and not is_fused
    return _Counter("float64" if is_wide else "float32", is_fused or bool(group.get("capturable")))


def _hooks_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [
        optimizer._optimizer_step_pre_hooks,
        optimizer._optimizer_step_post_hooks,
        every_optimizer._global_optimizer_pre_hooks,
        every_optimizer._global_optimizer_post_hooks,
    ]


@dataclass(frozen=True)
class Slot:
    """One tensor of the optimizer's state."""

    label: str
    owner: torch.Tensor
    key: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    initial: float

    def filled(self, found: torch.Tensor | None) -> torch.Tensor:
        """`found`, if it lies in memory as the program expects. A loaded checkpoint may not."""
        if found is not None:
            if found.shape != self.shape or (found.dtype != self.dtype and self.key != "step"):
                raise (ShapeError if found.shape != self.shape else DTypeError)(
                    f"the optimizer's {self.label}: expected {self.dtype}{list(self.shape)}, "
                    f"got {found.dtype}{list(found.shape)}"
                )
            is_in_place = found.stride() == self.strides and found.device == self.device
            if is_in_place and found.dtype == self.dtype and not found.is_neg():
                return found
        with torch.inference_mode(False):
            new = torch.empty_strided(
                self.shape, self.strides, dtype=self.dtype, device=self.device
            )
            return new.fill_(self.initial) if found is None else new.copy_(found.detach())


class Update:
    """Updates those of the optimizer's parameters that get a gradient, and no others."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        trained: dict[str, tuple[Tensor, torch.Tensor]],
        may_be_idle: bool = False,
    ) -> None:
        self._optimizer = optimizer
        self._structure = structure_of(optimizer)
        self.methods = [method for _, method, _ in self._structure]
        group_of = _group_of_each_parameter(optimizer)
        self.parameters = {name: x for name, (x, live) in trained.items() if id(live) in group_of}
        if not self.parameters and not may_be_idle:
            raise ArgumentError(
                "optimizer: expected it to hold a parameter that the loss depends on and that "
                "requires a gradient, got none"
            )
        settings = [
            {key: placeholder(f"group_{i}.{key}", (), "float64") for key in method.hyperparameters}
            for i, method in enumerate(self.methods)
        ]
        self.slots: list[Slot] = []
        grads, states, firsts = [], [], []
        writes: dict[Node, Node] = {}
        for name, x in self.parameters.items():
            live = trained[name][1]
            _, method, counter = self._structure[group_of[id(live)]]
            options: dict[str, Any] = {**method.options, **settings[group_of[id(live)]]}
            if "momentum_buffer" in method.state:
                options["is_first"] = placeholder(f"{name}.is_first", (), bool)
                firsts.append(options["is_first"])
            grads.append(placeholder(f"{name}.grad", x.shape, x.dtype))
            state = [self._add_slot(f"{name}.{key}", x, live, key, counter) for key in method.state]
            states += state
            with attributed_to(f"update of {name}"):
                new = method.update(x, grads[-1], *state, **options)
            writes |= {
                old.node: y.node for old, y in zip((x, *state), new, strict=False) if y is not None
            }

        hyperparameters = [x for group in settings for x in group.values()]
        inputs = [*grads, *self.parameters.values(), *states, *hyperparameters, *firsts]
        self.phase = Phase([x.node for x in inputs], [], writes)
        """Takes the gradients of `parameters`, those parameters, `state`, and then scalars."""

        self._settings = np.zeros(len(hyperparameters), np.float64)
        self._is_first = np.zeros(len(firsts), np.bool_)
        self.scalar_addresses = [*_addresses(self._settings), *_addresses(self._is_first)]
        self.state: list[torch.Tensor] = []
        """What each of `slots` holds, as of `load`."""
        self._state_addresses: list[int] = []
        self._is_installed = False
        self._groups: Contents | None = None
        self._are_settings_read = False
        self._states = Contents(())

    @property
    def scalars(self) -> list[np.generic]:
        """The values of the phase's last inputs, as of `load`."""
        return [*self._settings, *self._is_first]

    def holds(self) -> bool:
        """Whether `phase` is still what the optimizer does. Ask before each `load`."""
        if self._groups is None or not self._groups.are_same():
            if structure_of(self._optimizer) != self._structure:
                return False
            self._groups, self._are_settings_read = self._group_contents(), False
        return True

    def load(self) -> None:
        """Read the hyperparameters and find `state`, leaving the optimizer as it is."""
        if not self._are_settings_read:
            self._read_settings()
        is_same = self._is_installed and self._states.are_same()
        if not is_same or list(map(address_of, self.state)) != self._state_addresses:
            self._find_state()

    def _read_settings(self) -> None:
        self._settings[:] = [
            float(group[key] if key in group else group["betas"][key == "beta2"])
            for group, method in zip(self._optimizer.param_groups, self.methods, strict=True)
            for key in method.hyperparameters
        ]
        self._are_settings_read = True

    def _group_contents(self) -> Contents | None:
        """None if a setting is a tensor, which can change and remain the same object."""
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        settings = [x for group in groups for x in (*group.values(), *group.get("betas", ()))]
        if any(isinstance(x, _ARRAYS) for x in settings):
            return None
        lists = [x for group in groups for x in group.values() if isinstance(x, list)]
        return Contents([vars(optimizer), groups, *groups, *lists, *_hooks_of(optimizer)])

    def _find_state(self) -> None:
        state, self._is_installed = self._optimizer.state, False
        found = [state.get(slot.owner, {}).get(slot.key) for slot in self.slots]
        self.state = list(map(Slot.filled, self.slots, found))
        self._state_addresses = list(map(address_of, self.state))
        if self._is_first.size:
            self._is_first[:] = [velocity is None for velocity in found]
        self._is_installed = all(map(operator.is_, found, self.state))
        entries = [entry for entry in state.values() if isinstance(entry, dict)]
        self._states = Contents([vars(self._optimizer), state, *entries])

    def commit(self) -> None:
        """After a step that succeeded, leave what `optimizer.step()` would have."""
        if not self._is_installed:
            for slot, x in zip(self.slots, self.state, strict=True):
                self._optimizer.state[slot.owner][slot.key] = x
        # Schedulers warn unless they find this mark of a step.
        self._optimizer._opt_called = True  # type: ignore[attr-defined]

    def _add_slot(
        self, label: str, parameter: Tensor, live: torch.Tensor, key: str, counter: _Counter
    ) -> Tensor:
        if key == "step":
            x = placeholder(label, (), counter.dtype)
            device = live.device if counter.is_on_device else torch.device("cpu")
            self.slots.append(Slot(label, live, key, (), (), TORCH_DTYPES[x.dtype], device, 0))
            return x
        initial = self._optimizer.defaults.get("initial_accumulator_value", 0)
        like = live.shape, live.stride(), live.dtype, live.device
        self.slots.append(Slot(label, live, key, *like, initial))
        return placeholder(label, parameter.shape, parameter.dtype)


def _group_of_each_parameter(optimizer: torch.optim.Optimizer) -> dict[int, int]:
    groups = optimizer.param_groups
    group_of = {id(live): i for i, group in enumerate(groups) for live in group["params"]}
    if len(group_of) != sum(len(group["params"]) for group in groups):
        raise ArgumentError("optimizer: expected each parameter once, got one of them twice")
    return group_of


def _addresses(array: Array) -> range:
    return range(array.ctypes.data, array.ctypes.data + array.nbytes, array.itemsize)
