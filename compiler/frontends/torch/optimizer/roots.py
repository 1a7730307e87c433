"""Where a step's state lies in Python.

A *root* is a place that holds a nest of it: an entry of a group, a parameter's state, a counter on
the optimizer. `load_state_dict` replaces the dicts of most, so these *holders* go by their labels.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from pullback.compiler.frontends.torch.optimizer.forms import Form, Reading
from pullback.compiler.jit.python.places import Place, refill
from pullback.compiler.training.ways import Scope

Holders = Mapping[str, dict[Any, Any]]


@dataclass(eq=False)
class Root:
    holder: Any
    """A holder's label, or any other owner itself."""
    key: Any
    label: str
    scope: Scope
    first: Form = field(init=False)
    """Its form when the step was traced."""
    later: list[Form] = field(default_factory=list)
    """Those that steps may leave it in."""

    def place(self, holders: Holders) -> Place:
        owner = holders[self.holder] if type(self.holder) is str else self.holder
        return Place(owner, self.key, self.label)


def optimizers_in(optimizer: Any) -> dict[str, Any]:
    """Itself and all that it wraps, each with what precedes the labels of its attributes."""
    found = {"": optimizer}
    for prefix, outer in (waiting := list(found.items())):
        for key, value in vars(outer).items():
            many = value if type(value) in (list, tuple) else ()
            for name, x in [(key, value), *((f"{key}.{i}", x) for i, x in enumerate(many))]:
                if isinstance(x, torch.optim.Optimizer) and id(x) not in map(id, found.values()):
                    found[f"{prefix}{name}."] = x
                    waiting.append((f"{prefix}{name}.", x))
    return found


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    owners = optimizers_in(optimizer).values()
    return list({id(x): x for own in owners for x in vars(own).get("param_groups", ())}.values())


def steps_as_its_class(optimizer: Any) -> bool:
    """Whether its `step` is not replaced, unless by a scheduler's wrapper."""
    step = vars(optimizer).get("step")
    return step is None or getattr(step, "__wrapped__", None) is type(optimizer).step


class Roots:
    def __init__(
        self, optimizer: Any, names: Mapping[int, str], ignored: Collection[str] = ()
    ) -> None:
        """`names` has the model's tensors. The `ignored` keys of groups are none of the step's."""
        self.optimizer, self._names, self._ignored = optimizer, names, ignored
        self.all: list[Root] = []
        self.fixed: set[object] = set()
        """As in `Reading`."""
        self._keys: set[tuple[object, object]] = set()
        # Where a wrapper's group has a parameter too, that of the innermost optimizer counts.
        scopes: dict[int, tuple[Scope, torch.Tensor]] = {}
        for i, group in enumerate(groups_of(optimizer)):
            for j, x in enumerate(group["params"]):
                scopes[id(x)] = (f"group_{i}", names.get(id(x), f"group_{i}.params.{j}")), x
        self.parameters = dict(scopes.values())
        for prefix, own in optimizers_in(optimizer).items():
            for key in ("param_groups", "state", "defaults"):
                self.add(vars(own), key, prefix + key)
        for label in self.holders():
            for scope, x in self.parameters.items() if label.endswith("state") else ():
                self.add(label, x, scope[-1], scope)
        self.add_entries()

    def holders(self) -> Holders:
        found = [(f"group_{i}", group) for i, group in enumerate(groups_of(self.optimizer))]
        for prefix, own in optimizers_in(self.optimizer).items():
            found += [(prefix + key, vars(own).get(key)) for key in ("state", "defaults")]
        first = {id(x): (label, x) for label, x in reversed(found) if isinstance(x, dict)}
        return dict(reversed(first.values()))

    def has(self, holder: Any, key: Any) -> bool:
        return _identity(holder, key) in self._keys

    def add(self, holder: Any, key: Any, label: str, scope: Scope = ()) -> None:
        if not self.has(holder, key):
            self._keys.add(_identity(holder, key))
            self.all.append(Root(holder, key, label, scope))

    def new_entries(self, holders: Holders) -> list[tuple[str, Any]]:
        entries = ((label, key) for label, holder in holders.items() for key in holder)
        return [x for x in entries if not self.has(*x) and x[1] not in self._ignored]

    def add_entries(self) -> None:
        for label, key in self.new_entries(self.holders()):
            self.add(label, key, f"{label}.{key}", (label,) if label.startswith("group_") else ())

    def drop_inner(self) -> int:
        """Those within another's nests are part of that one. Returns the nests' `repeats`."""
        reading = self.reading(holders := self.holders())
        for root in self.all:
            reading.form_of(root.place(holders))
        nests = set(map(id, reading.nests))
        inner = [root for root in self.all if id(root.holder) in nests]
        self.all = [root for root in self.all if root not in inner]
        return self.drop_inner() if inner else reading.repeats

    def reading(self, holders: Holders) -> Reading:
        return Reading({id(x): label for label, x in holders.items()}, self.fixed, self._names)

    @contextlib.contextmanager
    def restored(self) -> Iterator[Holders]:
        """After the block, all are as they were before."""
        reading = self.reading(holders := self.holders())
        places = [(place := root.place(holders), place.read()) for root in self.all]
        for place, _ in places:
            reading.form_of(place)
        nests = [x for x in (*holders.values(), *reading.nests) if type(x) is not tuple]
        copies = list(map(copy.copy, nests))
        try:
            yield holders
        finally:
            for place, value in places:
                place.write(value)
            for nest, contents in zip(nests, copies, strict=True):
                refill(nest, contents)


def _identity(holder: Any, key: Any) -> tuple[object, object]:
    own_key = (id(key),) if torch.is_tensor(key) else key
    return holder if type(holder) is str else id(holder), own_key
