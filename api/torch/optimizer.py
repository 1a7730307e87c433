"""The user's optimizer. SGD, Adam, AdamW and Adagrad have rules, and any other is traced."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import nn
from torch.optim import optimizer as every_optimizer

from pullback.compiler.driver import collector_paused
from pullback.compiler.frontends.torch.metadata import TORCH_DTYPES, as_pairs
from pullback.compiler.frontends.torch.optimizer.overlap import ForwardWrites, refuse_overlap
from pullback.compiler.frontends.torch.optimizer.roots import (
    groups_of,
    optimizers_in,
    steps_as_its_class,
)
from pullback.compiler.jit.python.places import Place
from pullback.compiler.training.model import Model
from pullback.compiler.training.optimizers import RULES, ByRules, Rule
from pullback.compiler.training.step import differentiated
from pullback.ir import Tensor
from pullback.ir.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from pullback.torch import loss_scale
from pullback.torch.guards import Contents
from pullback.torch.stateful import SelfUpdating
from pullback.torch.tensors import address_of
from pullback.torch.traced_optimizer import TracedOptimizer

# By exact class: a subclass may step in its own way.
_NAMES = {
    torch.optim.SGD: "sgd",
    torch.optim.Adam: "adam",
    torch.optim.AdamW: "adam",
    torch.optim.Adagrad: "adagrad",
}

AnyOptimizer: TypeAlias = "RuledOptimizer | TracedOptimizer"


def require_compilable(optimizer: Any) -> None:
    """As far as that can be told before the long work of tracing."""
    if not (hasattr(optimizer, "step") and hasattr(optimizer, "__dict__") and groups_of(optimizer)):
        raise ArgumentError(
            f"optimizer: expected a torch.optim.Optimizer, got a {type(optimizer).__name__}"
        )
    if any(hooks for x in optimizers_in(optimizer).values() for hooks in _hooks_of(x)):
        raise UnsupportedError("optimizer: expected no step hooks, since step() is never called")
    if any(group.get("differentiable") for group in groups_of(optimizer)):
        raise UnsupportedError("optimizer: expected differentiable=False, got True")


@collector_paused()
def optimizer_for(
    optimizer: Any,
    model: Model,
    written: Iterable[Place],
    excluded: Collection[str] = (),
    may_be_idle: bool = False,
) -> AnyOptimizer:
    """It updates those of its parameters that get a gradient, but for the `excluded`.

    The forward pass has `written` some of Python's places.
    """
    groups, live = groups_of(optimizer), model.values
    group_of = {id(x): i for i, group in enumerate(groups) for x in group["params"]}
    # A wrapper may have groups of its own for the parameters of what it wraps.
    for own in optimizers_in(optimizer).values():
        held = [id(x) for group in vars(own).get("param_groups", ()) for x in group["params"]]
        if len({*held}) != len(held):
            raise ArgumentError("optimizer: expected each parameter once, got one of them twice")
    weights = {
        name: x
        for name, x in model.trained.items()
        if id(live[name]) in group_of and name not in excluded
    }
    if not (weights or excluded or may_be_idle):
        raise ArgumentError(
            "optimizer: expected it to hold a parameter that the loss depends on and that "
            "requires a gradient, got none"
        )
    if (rules := _rules_of(optimizer)) is None:
        return TracedOptimizer(optimizer, model, weights, excluded, written)
    refuse_overlap(ForwardWrites(written).under_rules(optimizer, model))
    groups_by_name = {name: group_of[id(live[name])] for name in weights}
    return RuledOptimizer(optimizer, rules, weights, groups_by_name, live)


def _rules_of(optimizer: Any) -> list[Rule] | None:
    """One for each group, if there are rules for all that its `step` does."""
    if (name := _NAMES.get(type(optimizer))) is None or not steps_as_its_class(optimizer):
        return None
    if any(_hooks_of(optimizer)) or any(x["differentiable"] for x in optimizer.param_groups):
        return None
    return [_rule_of(name, group) for group in optimizer.param_groups]


def _rule_of(name: str, group: Mapping[str, Any]) -> Rule:
    name = "momentum" if name == "sgd" and group["momentum"] else name
    function, slots, defaults, *_ = RULES[name]
    keys, options = [key for key in defaults if key != "weight_decay"], {}
    if name == "momentum":
        keys.append("dampening")
        options["nesterov"] = group["nesterov"]
    elif name == "adam":
        options["decoupled"] = group["decoupled_weight_decay"]
        slots = (*slots, "max_exp_avg_sq") if group["amsgrad"] else slots
    # These two leave a table's untouched rows alone, as long as no decay is in the graph.
    if group["weight_decay"] or name not in ("sgd", "adagrad"):
        keys.append("weight_decay")
    settings = {key: _setting(group, key) for key in keys}
    is_wide = torch.get_default_dtype() == torch.float64 and not group.get("fused")
    counter = "float64" if is_wide else "float32"
    return Rule(function, slots, settings, {**options, "maximize": group["maximize"]}, counter)


def _setting(group: Mapping[str, Any], key: str) -> float:
    return float(group[key] if key in group else group["betas"][key == "beta2"])


def _is_scheduled(old: object, new: object) -> bool:
    """A rule depends on a number only by whether it is zero, and not on text such as a ledger."""
    return type(old) is type(new) and type(old) in (float, str) and bool(old) == bool(new)


def _counts_on_device(group: Mapping[str, Any]) -> bool:
    """Whether torch's kernels want the group's "step" beside its parameters."""
    return bool(group.get("fused") or group.get("capturable"))


def _hooks_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [
        vars(optimizer).get("_optimizer_step_pre_hooks"),
        vars(optimizer).get("_optimizer_step_post_hooks"),
        every_optimizer._global_optimizer_pre_hooks,
        every_optimizer._global_optimizer_post_hooks,
    ]


class Slot(NamedTuple):
    """One tensor of the optimizer's state, and a tensor that lies in memory as it must."""

    label: str
    owner: torch.Tensor
    key: str
    like: torch.Tensor
    initial: float = 0

    def filled(self, found: torch.Tensor | None) -> torch.Tensor:
        """`found`, if it lies in memory as the program expects. A loaded checkpoint may not."""
        shape, dtype, device = self.like.shape, self.like.dtype, self.like.device
        if found is not None:
            if found.shape != shape or (found.dtype != dtype and self.key != "step"):
                raise (ShapeError if found.shape != shape else DTypeError)(
                    f"the optimizer's {self.label}: expected {dtype}{list(shape)}, "
                    f"got {found.dtype}{list(found.shape)}"
                )
            is_in_place = found.stride() == self.like.stride() and found.device == device
            if is_in_place and found.dtype == dtype and not found.is_neg():
                return found
        with torch.inference_mode(False):
            new = torch.empty_strided(shape, self.like.stride(), dtype=dtype, device=device)
            as_pairs(new).fill_(self.initial)
            return new if found is None else new.copy_(found.detach())


class RuledOptimizer(ByRules):
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        rules: list[Rule],
        weights: Mapping[str, Tensor],
        groups: Mapping[str, int],
        live: Mapping[str, torch.Tensor],
    ) -> None:
        super().__init__(rules, weights, groups)
        self.original = optimizer
        self.slots = [
            self._slot(f"{name}.{key}", live[name], key, groups[name])
            for name in weights
            for key in rules[groups[name]].slots
        ]
        self.tensors: list[torch.Tensor] = []
        """What each of `slots` holds, as of `load`."""
        self._structure = self._structure_of(rules)
        self._settings = np.array([x for rule in rules for x in rule.settings.values()])
        self._is_first = np.zeros(len(self._flags), np.bool_)
        self.scalar_addresses = [
            x.ctypes.data + offset
            for x in (self._settings, self._is_first)
            for offset in range(0, x.nbytes, x.itemsize)
        ]
        """Of the rest of `state`."""
        self._addresses: list[int] = []
        self._is_installed = False
        self.has_writes = True
        """Whether `commit` would change anything, as of `load`."""
        self._groups_seen: Contents | None = None
        self._states_seen = Contents(())

    @property
    def values(self) -> dict[str, torch.Tensor]:
        """Of `state`, as of `load`."""
        scalars = (torch.from_numpy(np.array(x)) for x in (*self._settings, *self._is_first))
        return dict(zip(self.state, [*self.tensors, *scalars], strict=True))

    @property
    def is_first(self) -> bool:
        return bool(self._is_first.any())

    def is_valid(self) -> bool:
        """Whether `updates` is still what the optimizer does. If so, its settings are now read."""
        seen = self._groups_seen
        if seen is not None and seen.are_same():
            return True
        if seen is None or not seen.follow(_is_scheduled):
            rules = _rules_of(self.original)
            if rules is None or self._structure_of(rules) != self._structure:
                return False
            self._groups_seen = self._group_contents()
        groups = zip(self.original.param_groups, self._rules, strict=True)
        self._settings[:] = [
            _setting(group, key) for group, rule in groups for key in rule.settings
        ]
        return True

    def load(self) -> None:
        """Find `tensors`, leaving the optimizer as it is."""
        is_same = self._is_installed and self._states_seen.are_same()
        if is_same and list(map(address_of, self.tensors)) == self._addresses:
            return
        state, self._is_installed = self.original.state, False
        found = [state.get(slot.owner, {}).get(slot.key) for slot in self.slots]
        self.tensors = list(map(Slot.filled, self.slots, found))
        self._addresses = list(map(address_of, self.tensors))
        if self._is_first.size:
            self._is_first[:] = [velocity is None for velocity in found]
        self._is_installed = all(map(operator.is_, found, self.tensors))
        self.has_writes = not (self._is_installed and "_opt_called" in vars(self.original))
        entries = [entry for entry in state.values() if isinstance(entry, dict)]
        self._states_seen = Contents([vars(self.original), state, *entries])

    def commit(self) -> None:
        """After a step that succeeded, leave what `optimizer.step()` would have."""
        if not self._is_installed:
            for slot, x in zip(self.slots, self.tensors, strict=True):
                self.original.state[slot.owner][slot.key] = x
        # Schedulers warn unless they find this mark of a step.
        self.original._opt_called = True  # type: ignore[attr-defined]

    def _slot(self, label: str, owner: torch.Tensor, key: str, group: int) -> Slot:
        if key != "step":
            initial = self.original.defaults.get("initial_accumulator_value", 0)
            return Slot(label, owner, key, owner, initial)
        device = owner.device if _counts_on_device(self.original.param_groups[group]) else "cpu"
        dtype = TORCH_DTYPES[np.dtype(self._rules[group].counter)]
        return Slot(label, owner, key, torch.empty((), dtype=dtype, device=device))

    def _structure_of(self, rules: list[Rule]) -> list[Any]:
        """All that the compiled step depends on."""
        groups = self.original.param_groups
        return [
            (list(map(id, group["params"])), _counts_on_device(group), slots, [*settings], rest)
            for group, (_, slots, settings, *rest) in zip(groups, rules, strict=True)
        ]

    def _group_contents(self) -> Contents | None:
        """None if a setting is a tensor, which can change and remain the same object."""
        optimizer, groups = self.original, self.original.param_groups
        settings = [x for group in groups for key, x in group.items() if key not in loss_scale.KEYS]
        settings += [x for group in groups for x in group.get("betas", ())]
        if any(isinstance(x, (torch.Tensor, np.ndarray)) for x in settings):
            return None
        lists = [x for group in groups for x in group.values() if isinstance(x, list)]
        return Contents([vars(optimizer), groups, *groups, *lists, *_hooks_of(optimizer)])


def own_updates(root: nn.Module, model: Model) -> dict[str, Tensor]:
    """The new value of each parameter and buffer that a layer updates itself."""
    layers = [layer for layer in root.modules() if isinstance(layer, SelfUpdating)]
    if not layers:
        return {}
    name_of = {live: name for name, live in model.values.items()}
    trained = model.trained
    owned = {x for layer in layers for x in layer.updated_parameters()}
    variables = {name: x for name, x in trained.items() if model.state[name].value in owned}
    _, *grads = differentiated(model, variables).outputs.values()
    by_parameter = {model.state[n].value: grad for n, grad in zip(variables, grads, strict=True)}
    return {
        name_of[live]: new
        for layer in layers
        for live, new in layer.own_updates(
            lambda x: model.state[name_of[x]].tensor, by_parameter
        ).items()
    }


def refuse_own_updates(root: nn.Module, user: str) -> None:
    for path, layer in root.named_modules():
        owned = layer.updated_parameters() if isinstance(layer, SelfUpdating) else ()
        if any(parameter.requires_grad for parameter in owned):
            raise UnsupportedError(
                f"{user} cannot hold {path} ({type(layer).__name__}), which updates itself in the "
                "backward pass; build it with sparse=False"
            )
