"""The memory behind a traced optimizer's state.

Its tensors are updated where they lie. Python's numbers are copied into an array when they have
changed, and those that a step changes are copied back.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch

from pullback.compiler.frontends.torch.optimizer.forms import Leaf, leaves_of
from pullback.compiler.frontends.torch.optimizer.knowledge import Knowledge
from pullback.compiler.frontends.torch.optimizer.roots import Holders, Root
from pullback.compiler.frontends.torch.optimizer.variables import Input
from pullback.compiler.jit.python.places import Place
from pullback.torch.guards import Contents
from pullback.torch.tensors import address_of


class BoundState:
    def __init__(
        self,
        known: Knowledge,
        slots: Sequence[Input],
        numbers: Sequence[Input],
        updated: Collection[Input],
    ) -> None:
        self._roots, self._variables, self._updated = known.roots, known.variables, updated
        self._slots, self._repeats = slots, known.repeats
        self.positions = {x: i for i, x in enumerate(numbers)}
        self.numbers, self.is_first = np.zeros(len(numbers)), np.zeros((), np.bool_)
        self.tensors: list[torch.Tensor] = []
        """Of `slots`. Those that the optimizer has yet to make are zeros."""
        self.found: dict[Input, Any] = {}
        self._is_bound = self._was_first = False

    def find(self) -> bool:
        """False if the graph is not for the state's present form."""
        self._is_bound = (self._is_bound and self._follow()) or self._bind()
        self.is_first[...] = self._was_first  # Under a loss scale, even a dry run clears it.
        return self._is_bound

    def commit(self) -> None:
        numbers = self.numbers.tolist()
        if self._was_first or any(numbers[i] != form for i, form in self._selected):
            changed = {x: numbers[i] for x, i in self.positions.items() if x in self._updated}
            self.put(self.found | changed, self._holders, is_first=False)
            self._is_bound = False
        elif self._written:
            for write, kind, i in self._written:
                write(kind(numbers[i]))
            self._nests.follow(lambda *_: True)
            self._objects = list(map(operator.call, self._readers))

    def put(self, values: Mapping[Input, Any], holders: Holders, is_first: bool) -> None:
        def leaf(x: Input, kind: type) -> Any:
            return round(values[x]) if kind is int else values[x]

        for root in self._roots.all:
            form = root.first if is_first else root.later[0]
            if not is_first and len(root.later) > 1:
                form = root.later[leaf(self._variables.selector(root), int)]
            self._variables.put(root, form, holders, leaf)

    def _follow(self) -> bool:
        """Take the numbers that have changed, as a scheduler's do. False if anything else has."""
        if not self._nests.are_same() or list(map(len, self._holders.values())) != self._lengths:
            return False
        now = list(map(operator.call, self._readers))
        changed = compress(self._roots.all, map(operator.is_not, now, self._objects))
        if not all(map(self._follow_root, changed)):
            return False
        self._objects = now
        return list(map(address_of, self.tensors)) == self._addresses

    def _follow_root(self, root: Root) -> bool:
        reading = self._roots.reading(self._holders)
        form = reading.form_of(root.place(self._holders))
        if form != self._forms[root] or any(type(x) is not tuple for x in reading.nests):
            return False
        inputs = self._variables.of(root, form)
        for x, place in zip(inputs, reading.leaves, strict=True):
            self._take(x, place.read())
        return all(x.leaf.kind is float for x in inputs)

    def _bind(self) -> bool:
        roots, variables = self._roots, self._variables
        holders, held = roots.holders(), variables.held.values()
        labels = {x.holder for x in roots.all if type(x.holder) is str}
        if labels - holders.keys() or roots.new_entries(holders):
            return False
        reading, places = roots.reading(holders), [root.place(holders) for root in roots.all]
        forms = dict(zip(roots.all, map(reading.form_of, places), strict=True))
        is_later = all(form in root.later for root, form in forms.items())
        is_first = not is_later and all(form == root.first for root, form in forms.items())
        if not (is_first or is_later) or reading.repeats != self._repeats:
            return False
        if any(Leaf.of(x.value) != x.leaf for x in held):
            return False
        self._holders, self._forms, self._was_first = holders, forms, is_first
        self.found, leaves = {x: x.value for x in held}, iter(reading.leaves)
        self._written: list[tuple[Callable[[Any], None], type, int]] = []
        self._selected: list[tuple[int, int]] = []
        for root, form in forms.items():
            for x, (_, leaf) in zip(variables.of(root, form), leaves_of(form), strict=True):
                self._take(x, (place := next(leaves)).read())
                if x in self._updated and x in self.positions:
                    self._written.append((_writer(place), leaf.kind, self.positions[x]))
            if len(root.later) > 1:
                self._take(x := variables.selector(root), 0 if is_first else root.later.index(form))
                self._selected.append((self.positions[x], self.found[x]))
        with torch.inference_mode(False):
            absent = (x for x in self._slots if x not in self.found)
            self.found |= {x: x.leaf.empty(x.leaf.device).zero_() for x in absent}
        self.tensors = [self.found[x] for x in self._slots]
        self._addresses = list(map(address_of, self.tensors))
        self._nests = Contents(x for x in reading.nests if type(x) is not tuple)
        self._lengths = list(map(len, holders.values()))
        self._readers = [x.reader() if isinstance(x.owner, dict) else x.read for x in places]
        self._objects = list(map(operator.call, self._readers))
        return True

    def _take(self, x: Input, value: Any) -> None:
        self.found[x] = value
        if x in self.positions:
            self.numbers[self.positions[x]] = value


def _writer(place: Place) -> Callable[[Any], None]:
    """For a count in each parameter's state, one that runs no Python."""
    return (
        partial(operator.setitem, place.owner, place.key)
        if type(place.owner) is dict
        else place.write
    )
