"""Telling, in microseconds, whether the places that a trace read still hold what they did.

Each call checks with caches that its kernels have emptied, so the check touches little memory. Only
if it fails are the changes looked at. Some do not matter: an equal number, or a new list of the
same items. The guards then move on to the new objects.
"""

from __future__ import annotations

import dataclasses
import gc
import itertools
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from operator import attrgetter, call, eq, is_, not_
from typing import Any

import numpy as np

from pullback.compiler.jit.python.heap import ATOMS, is_record
from pullback.compiler.jit.python.places import (
    CONTAINERS,
    MISSING,
    Place,
    Whole,
    attributes_of,
    is_a,
    is_number,
    value_key,
)
from pullback.ir.types import kind

_owner, _key = attrgetter("owner"), attrgetter("key")
_DEFAULTS = itertools.repeat(MISSING)
_ENTRY, _EMPTY, _KEYS, _OTHER = range(4)

Moves = dict[int, tuple[Any, Any]]
"""Each object that has been replaced, and its successor, by the former's identity."""


def is_liftable(value: Any) -> bool:
    """Whether a trace can take it as an input: a number, or a table of them."""
    if type(value) is np.ndarray:
        return kind(value.dtype) in "fiu"
    if type(value) in (list, deque):
        return all(map(is_number, itertools.islice(value, 1)))
    return is_number(value)


def liftable(places: Iterable[Place]) -> list[Place]:
    """Those in which a trace can put a lifted value, each once."""
    found = {}
    for place in places:
        holder = place.parent if is_a(place.owner, tuple) else place
        if holder is None or type(holder.key) is Whole or is_a(holder.owner, tuple):
            continue
        if (holder is place or holder.read() is place.owner) and is_liftable(place.read()):
            found[id(place.owner), place.key] = place
    return list(found.values())


def _is_same_kind(new: Any, old: Any) -> bool:
    return is_number(new) if is_number(old) else type(new) is type(old)


class Guards:
    """They expect the values that the places have as they are added."""

    def __init__(self, read: Iterable[Place], lifted: Iterable[Place] = ()) -> None:
        self.places: list[Place] = []
        self._tests: list[Callable[[Any, Any], Any]] = []
        self._readers: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._owned: dict[int, list[int]] = defaultdict(list)
        self._holders: dict[int, list[int]] = defaultdict(list)
        self._written: list[Place] = []
        self.add(read)
        self.add(lifted, _is_same_kind)

    def add(self, places: Iterable[Place], test: Callable[[Any, Any], bool] = is_) -> None:
        for place in places:
            is_summary = place.key is Whole.LENGTH or place.key is Whole.CONTENTS
            value, reader = place.read(), place.reader()
            is_summary = is_summary or (place.key is Whole.RESULT and type(value) in (str, bytes))
            try:
                reader()
            except (AttributeError, IndexError, ValueError):
                reader = place.read
            if place.key is not Whole.ITSELF:
                self._owned[id(place.owner)].append(len(self.places))
            if type(value) not in ATOMS and not is_summary and test is is_:
                self._holders[id(value)].append(len(self.places))
            self.places.append(place)
            self._tests.append(eq if is_summary else test)
            self._readers.append(reader)
            self._values.append(value)
        self._kinds: tuple[list[int], ...] = [], [], [], []
        for i, place in enumerate(self.places):
            if place.key is not Whole.ITSELF:
                self._kinds[self._kind_of(i)].append(i)
        self._gather()

    def _kind_of(self, i: int) -> int:
        owner, key = self.places[i].owner, self.places[i].key
        if is_a(owner, (dict, type)) and type(key) is not Whole and self._tests[i] is is_:
            return _ENTRY
        if key is Whole.LENGTH and not self._values[i] and is_a(owner, CONTAINERS):
            return _EMPTY
        return _KEYS if key is Whole.CONTENTS and is_a(owner, dict) else _OTHER

    def _gather(self) -> None:
        """Most places are in dicts, or are empty containers, which have quicker checks."""

        def pick(column: list[Any], kind: int) -> list[Any]:
            return list(map(column.__getitem__, self._kinds[kind]))

        owners = list(map(_owner, self.places))
        dicts = [x if isinstance(x, dict) else _namespace(x) for x in pick(owners, _ENTRY)]
        self._entries = (
            dicts,
            list(map(_key, pick(self.places, _ENTRY))),
            pick(self._values, _ENTRY),
        )
        self._empty = pick(owners, _EMPTY)
        self._keys = pick(owners, _KEYS), pick(self._values, _KEYS)
        self._others = pick([*zip(self._tests, self._readers, self._values, strict=True)], _OTHER)

    def extend(self, other: Guards) -> None:
        """Guard what another trace of the same graph has read, too."""
        own = {(id(x.owner), x.key) for x in self.places}
        pairs = zip(other.places, other._tests, strict=True)
        self.add(
            x for x, test in pairs if test is not _is_same_kind and (id(x.owner), x.key) not in own
        )

    def carry(self, places: Iterable[Place]) -> None:
        """These are not guarded, but move along with their owners."""
        self._written += places

    def are_same(self) -> bool:
        (owners, keys, found), (dicts, lists) = self._entries, self._keys
        if not all(map(is_, map(dict.get, owners, keys, _DEFAULTS), found)) or any(self._empty):
            return False
        if dicts and list(map(list, dicts)) != lists:
            return False
        try:
            for test, read, value in self._others:
                if not test(read(), value):
                    return False
        except (AttributeError, IndexError, ValueError):
            return False
        return True

    def follow(self, may_replace: Callable[[Any, Any], bool] = is_) -> Moves | None:
        """Move on to the present objects, unless that would change the trace.

        `may_replace(old, new)` judges objects of other kinds than Python's own.
        """
        now, moves, broken = self._compare(may_replace)
        if broken:
            return None
        for position, (place, value) in now.items():
            self._values[position] = value
            if place is not (own := self.places[position]):
                own.owner = place.owner
                self._readers[position] = own.read
        for place in self._written:
            place.owner = moves.get(id(place.owner), (None, place.owner))[1]
        for index in (self._owned, self._holders):
            taken = [(id(new), index.pop(id(old), [])) for old, new in moves.values()]
            for identity, positions in taken:
                index[identity] += positions
        self._gather()
        return moves

    def varying(self) -> list[Place]:
        """The places that the next trace had better lift: these have changed, or are lifted."""
        now, _, broken = self._compare(is_)
        positions = {i for i, test in enumerate(self._tests) if test is _is_same_kind}
        for i in broken:
            if is_a(owner := self.places[i].owner, np.ndarray):
                positions.update(self._holders.get(id(owner)) or self._holders[id(owner.base)])
            elif is_a(owner, (list, deque)) and self.places[i].key is Whole.LENGTH:
                positions.update(self._holders.get(id(owner), ()))
            elif not is_a(self._values[i], (list, deque)) and is_liftable(self._values[i]):
                positions.add(i)
        found = [now[i][0] if i in now else self.places[i] for i in sorted(positions)]
        return liftable(found)

    def changed(self) -> list[str]:
        """The labels of the places for which a new trace is needed."""
        return [self.places[i].label for i in self._compare(_are_tensors)[2]]

    def _compare(
        self, may_replace: Callable[[Any, Any], bool]
    ) -> tuple[dict[int, tuple[Place, Any]], Moves, list[int]]:
        """Each changed place with its value, the moves, and the positions of broken guards."""
        try:
            values = list(map(call, self._readers))
        except (AttributeError, IndexError, ValueError):
            values = [place.read() for place in self.places]
        failed = map(not_, map(call, self._tests, values, self._values))
        now = {
            i: (self.places[i], values[i]) for i in itertools.compress(itertools.count(), failed)
        }
        moves: Moves = {}
        broken, waiting = [], set(now)
        while waiting:
            waiting.remove(i := min(waiting))  # An owner is found before its items are.
            old, new = self._values[i], now[i][1]
            if self._tests[i](new, old) or _is_equal(old, new):
                continue
            parts = _parts(old, new)
            if self._tests[i] is not is_ or not (parts or may_replace(old, new)):
                broken.append(i)
            elif id(old) not in moves:
                for before, after in parts or [(old, new)]:
                    moves[id(before)] = before, after
                    for j in self._owned.get(id(before), ()):
                        place = dataclasses.replace(self.places[j], owner=after)
                        now[j] = place, place.read()
                        waiting.add(j)
        for old, new in moves.values():
            # The trace took all places with one object for one, and those with two for two.
            holders = self._holders.get(id(old), [])
            broken += [i for i in holders if i not in now or now[i][1] is not new]
            if id(old) in self._owned and self._holders.get(id(new)) and id(new) not in moves:
                broken += holders
        return now, moves, broken


def _namespace(kind: type) -> Any:
    """The dict behind the proxy that `vars` gives."""
    return gc.get_referents(vars(kind))[0]


def _are_tensors(old: Any, new: Any) -> bool:
    return type(old) is type(new) and hasattr(type(old), "__torch_function__")


def _is_equal(old: Any, new: Any) -> bool:
    is_value = type(old) in ATOMS or is_number(old) or type(old) is types.MethodType
    return is_value and type(old) is type(new) and value_key(old) == value_key(new)


def _parts(old: Any, new: Any) -> list[tuple[Any, Any]]:
    """The owners that correspond, if the objects are nothing but their places."""
    if type(old) is not type(new) or callable(old) or not (is_record(old) or is_a(old, CONTAINERS)):
        return []
    before, after = attributes_of(old), attributes_of(new)
    return [(old, new)] if before is None else [(old, new), (before, after)]
