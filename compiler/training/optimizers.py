"""An optimizer's state and its update, whether torch or the command line has asked for it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pullback import ops
from pullback.backends.runtime.interface import Role
from pullback.compiler.training.model import Variable
from pullback.ir import Tensor
from pullback.ir.graph import attributed_to
from pullback.ir.types import is_half


class Rule(NamedTuple):
    """How one group of weights is updated."""

    function: str
    """In `ops`: from a weight, its gradient and its slots, to the weight and the slots."""
    slots: tuple[str, ...]
    """Under torch's keys. All but "step" are shaped like the weight."""
    settings: Mapping[str, float]
    """These are inputs of the graph, so that a schedule may change them."""
    options: Mapping[str, bool] = {}
    counter: str | None = None
    """The dtype of "step". By default the weight's, but at least float32."""
    widens_slots: bool = False
    """Whether a 16-bit weight has float32 slots. In float16, a gradient's square underflows.

    One more slot then keeps what rounding took from the weight, so that small updates add up.
    """


_ADAM_SLOTS = "step", "exp_avg", "exp_avg_sq"
_ADAM = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
RULES = {
    "sgd": Rule("sgd", (), {"lr": 1e-3, "weight_decay": 0}),
    "momentum": Rule("sgd", ("momentum_buffer",), {"lr": 1e-3, "momentum": 0.9, "weight_decay": 0}),
    "adam": Rule("adam", _ADAM_SLOTS, _ADAM | {"weight_decay": 0}),
    "adamw": Rule("adam", _ADAM_SLOTS, _ADAM | {"weight_decay": 0.01}, {"decoupled": True}),
    "adagrad": Rule("adagrad", ("step", "sum"), {"lr": 1e-3, "lr_decay": 0, "eps": 1e-10}),
}


class Optimizer(ABC):
    weights: Mapping[str, Tensor]
    """Those whose gradients it takes."""
    others: Sequence[str] = ()
    """What else it reads or writes of the model's state."""
    state: dict[str, Variable]
    hyperparameters: Sequence[Mapping[str, str]]
    """For each group, the variable of each setting."""

    @abstractmethod
    def updates(self, grads: Sequence[Tensor]) -> dict[str, Tensor]:
        """The next values of the weights and of its state. No gradient has 16 bits."""


class ByRules(Optimizer):
    """`groups` has the index in `rules` of each of `weights`."""

    def __init__(
        self, rules: Sequence[Rule], weights: Mapping[str, Tensor], groups: Mapping[str, int]
    ) -> None:
        self.weights, self._rules, self._groups = weights, rules, groups
        self.state = {}
        """All slots, then all settings, then the flags of a momentum's first step."""
        self._slots = {
            name: [self._add_slot(name, key) for key in rules[groups[name]].slots]
            for name in weights
        }
        self._residuals = {
            name: self._add_slot(name, "residual")
            for name, x in weights.items()
            if rules[groups[name]].widens_slots and is_half(x.dtype)
        }
        self.hyperparameters = [
            {key: self._add(f"group_{i}.{key}", np.float64(x)) for key, x in rule.settings.items()}
            for i, rule in enumerate(rules)
        ]
        # Without dampening, a first step is like any other from a velocity of zero.
        self._flags = {
            name: {"is_first": self._add(f"{name}.is_first", np.True_, Role.FIRST)}
            for name in weights
            if "dampening" in rules[groups[name]].settings
        }

    def updates(self, grads: Sequence[Tensor]) -> dict[str, Tensor]:
        updates: dict[str, Tensor] = {}
        for (name, x), grad in zip(self.weights.items(), grads, strict=True):
            rule, slots = self._rules[self._groups[name]], self._slots[name]
            scalars = {**self.hyperparameters[self._groups[name]], **self._flags.get(name, {})}
            keywords = {key: self.state[scalar].tensor for key, scalar in scalars.items()}
            state = [self.state[slot].tensor for slot in slots]
            with attributed_to(f"update of {name}"):
                residual = self._residuals.get(name)
                exact = x if residual is None else x.widened() + self.state[residual].tensor
                new = getattr(ops, rule.function)(exact, grad, *state, **keywords, **rule.options)
                updates |= zip([name, *slots], [new[0].astype(x.dtype), *new[1:]], strict=False)
                if residual is not None:
                    updates[residual] = new[0] - updates[name].widened()
        return updates

    def _add_slot(self, name: str, key: str) -> str:
        x, rule = self.weights[name], self._rules[self._groups[name]]
        if key == "step":
            return self._add(f"{name}.step", np.zeros((), rule.counter or x.widened().dtype))
        dtype = (x.widened() if rule.widens_slots else x).dtype
        zeros = np.broadcast_to(np.zeros((), dtype), list(map(int, x.shape)))  # takes no memory
        return self._add(f"{name}.{key}", zeros)

    def _add(self, label: str, value: np.typing.ArrayLike, role: Role = Role.STATE) -> str:
        self.state[name := f"optimizer/{label}"] = Variable.of(label, np.asarray(value), role)
        return name
