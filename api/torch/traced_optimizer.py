"""An optimizer that has no rule, as a part of a step: its traced update, and its variables."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pullback.backends.runtime.interface import Role
from pullback.compiler.driver import compile_graph
from pullback.compiler.frontends.torch.optimizer.forms import outline
from pullback.compiler.frontends.torch.optimizer.knowledge import Knowledge
from pullback.compiler.frontends.torch.optimizer.roots import groups_of
from pullback.compiler.frontends.torch.optimizer.trace import trace_step
from pullback.compiler.jit.python.guards import Guards
from pullback.compiler.jit.python.places import Place
from pullback.compiler.training.model import Model, Variable
from pullback.compiler.training.optimizers import Optimizer
from pullback.ir import Array, Graph, Tensor
from pullback.ir.errors import UnsupportedError
from pullback.ir.graph import ancestry, attributed_to, replace
from pullback.torch import loss_scale
from pullback.torch.account import LEDGER
from pullback.torch.optimizer_state import BoundState

_KEY, _IS_FIRST = "optimizer/random_key", "optimizer/is_first_step"
# `load_state_dict` adds the second to any optimizer's defaults.
_IGNORED = LEDGER, "differentiable", *loss_scale.KEYS


class TracedOptimizer(Optimizer):
    """Its `state` is `tensors`, which a step may write, and then the scalars that it only reads."""

    has_writes = True
    """Whether `commit` may change anything."""

    def __init__(
        self,
        optimizer: Any,
        model: Model,
        weights: Mapping[str, Tensor],
        excluded: Collection[str],
        written: Iterable[Place],
    ) -> None:
        self.original, self.weights = optimizer, weights
        self._known = known = Knowledge(optimizer, model, weights, _IGNORED, written)
        self._updates = updates = trace_step(known)
        nodes = {*ancestry([*(y.node for y in updates.values()), *known.conditions])}
        used = [x for x in known.variables.all if x.tensor.node in nodes or x in updates]
        self.others = [x.name for x in used if x.name in model.state and x.name not in weights]
        if shared := {*self.others} & {*model.updates, *excluded}:
            raise UnsupportedError(
                f"optimizer: cannot compile using {min(shared)}, which the model itself changes"
            )
        self._own = [x for x in used if x.name not in model.state]
        slots = [x for x in self._own if x.leaf.kind is torch.Tensor]
        counters = [x for x in self._own if x.leaf.kind is float and x in updates]
        settings = [x for x in self._own if x.leaf.kind is float and x not in updates]
        self._bound = bound = BoundState(known, slots, [*counters, *settings], updates)
        self.state = {x.name: Variable(x.tensor, None) for x in (*slots, *counters)}
        numbers: list[Array] = [bound.numbers[i, ...] for i in range(len(bound.numbers))]
        cells, self._scalars = numbers[: len(counters)], numbers[len(counters) :]
        if known.key.node in nodes:
            self.state[_KEY] = Variable(known.key, None)
            cells.append(np.array(0))
        self.state |= {x.name: Variable(x.tensor, None) for x in settings}
        if known.is_first.node in nodes:
            self.state[_IS_FIRST] = Variable(known.is_first, None, Role.FIRST)
            self._scalars.append(bound.is_first)
        with torch.inference_mode(False):
            self._cells = list(map(torch.from_numpy, cells))
        self.scalar_addresses = [x.ctypes.data for x in self._scalars]
        self.hyperparameters = [
            {x.name.removeprefix(prefix): x.name for x in settings if x.name.startswith(prefix)}
            for prefix in (f"optimizer/group_{i}." for i in range(len(groups_of(optimizer))))
        ]

        self._guards: Guards | None = Guards(known.read.values())
        tested = known.inputs_of(known.conditions)
        test = Graph(tuple(x.tensor.node for x in tested), tuple(known.conditions))
        self._test = compile_graph(test, "reference")
        self._tested = np.array([bound.positions[x] for x in tested], int)
        self._passed: list[float] | None = None
        bound.find()
        # A file would part them.
        owners = {x.data_ptr(): name for name, x in model.values.items()}
        for x, own in zip(slots, bound.tensors, strict=True):
            other = owners.setdefault(own.data_ptr(), x.label)
            if own.numel() and other != x.label and (x in updates or other in weights):
                raise UnsupportedError(f"optimizer: {x.label} shares memory with {other}")

    def updates(self, grads: Sequence[Tensor]) -> dict[str, Tensor]:
        known = self._known
        pairs = zip(known.gradients.values(), grads, strict=True)
        given = {x.node: y.astype(x.dtype).node for x, y in pairs}
        with attributed_to("the optimizer's step"):
            nodes = replace([y.node for y in self._updates.values()], given)
        updates = {x.name: Tensor(node) for x, node in zip(self._updates, nodes, strict=True)}
        return updates | ({_KEY: known.key + 1} if _KEY in self.state else {})

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [*self._bound.tensors, *self._cells]

    @property
    def is_first(self) -> bool:
        return _IS_FIRST in self.state and bool(self._bound.is_first)

    @property
    def held(self) -> dict[str, torch.Tensor]:
        """Its parameters, and the other tensors that it reaches beyond its state."""
        return {x.label: x.value for x in self._known.variables.held.values()}

    @property
    def values(self) -> dict[str, torch.Tensor]:
        """Of `state`, as of `load`."""
        scalars = (torch.from_numpy(x.copy()) for x in self._scalars)
        return dict(zip(self.state, [*self.tensors, *scalars], strict=True))

    def is_valid(self) -> bool:
        """Whether `updates` is still what the optimizer does. If so, its state is now found."""
        if self._guards and not self._guards.are_same() and self._guards.follow() != {}:
            self._guards = None  # They may have moved on to other objects than the roots'.
        if not (self._guards and self._bound.find()):
            return False
        if (tested := self._bound.numbers[self._tested].tolist()) != self._passed:
            if self._test(*map(np.array, tested)) != list(self._known.conditions.values()):
                return False
            self._passed = tested
        return True

    def load(self) -> None:
        """Take the key that torch's generator gives next, without drawing it."""
        if _KEY in self.state:
            self._cells[-1].random_(generator=torch.Generator().set_state(torch.get_rng_state()))

    def commit(self) -> None:
        """After a step that succeeded, leave what `optimizer.step()` would have."""
        if _KEY in self.state:
            self._cells[-1].random_()
        self._bound.commit()

    def step_eagerly(self, values: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The optimizer's own step, from and to `state` by its labels. Python stays as it is."""
        roots, variables, given = self._known.roots, self._known.variables, dict(self._bound.found)
        for x in self._own:
            given[x] = values[x.label] if x.leaf.kind is torch.Tensor else values[x.label].item()
        results: dict[str, Any] = {}
        with roots.restored() as holders:
            self._bound.put(given, holders, bool(self._bound.is_first))
            self.original.step()
            for root in roots.all:
                reading = roots.reading(holders)
                form = outline(reading.form_of(root.place(holders)))
                number = list(map(outline, root.later)).index(form)
                for x, place in zip(
                    variables.of(root, root.later[number]), reading.leaves, strict=True
                ):
                    results[x.label] = place.read()
                if len(root.later) > 1:
                    results[variables.selector(root).label] = number
        with torch._C.DisableTorchFunction():
            return {
                label: x if torch.is_tensor(x) else torch.tensor(x, dtype=torch.float64)
                for label, x in results.items()
            }
