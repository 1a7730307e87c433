"""The objects that existed before a trace, as far as the traced code has come to them.

An object is known once it is found in a place of a known object. Whatever the code makes itself is
never known, and so is neither guarded nor put back. A known container is copied at once, which
reveals every later change to it, whoever makes it.
"""

from __future__ import annotations

import array
import functools
import gc
import itertools
import operator
import sys
import threading
import types
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from pullback.compiler.jit.python import texts
from pullback.compiler.jit.python.opaque import IMMUTABLE_TYPE, is_hashed_by_identity, is_table
from pullback.compiler.jit.python.places import (
    ARRAYS,
    CONTAINERS,
    MISSING,
    SEQUENCES,
    VIEWS,
    Place,
    Whole,
    attributes_of,
    is_a,
    refill,
    value_key,
)

ATOMS = frozenset([int, float, bool, str, bytes, complex, type(None), object])
_LIBRARIES = {*sys.stdlib_module_names, "pullback", "torch", "numpy", "sympy", "mpmath", "tqdm"}
LARGE = 4096
_WRAPPED = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class OneOf(tuple[Any, ...]):
    """One of these objects, or one that the trace has made."""


def options(value: Any) -> Sequence[Any]:
    return value if type(value) is OneOf else (value,)


def is_key(value: Any) -> bool:
    """Whether it can be looked up without running any code."""
    return type(value) in ATOMS or is_hashed_by_identity(type(value))


def is_library(module: object) -> bool:
    """Whether the module of that name keeps its state to itself."""
    return str(module).partition(".")[0] in _LIBRARIES


def is_atom(value: object) -> bool:
    """Whether nothing can be learnt from where it goes."""
    return type(value) in ATOMS and not texts.is_marked(value)


def has_items(value: object) -> bool:
    return is_a(value, (*CONTAINERS, *ARRAYS)) or is_table(value)


def is_record(value: object) -> bool:
    return type(value) is types.SimpleNamespace or hasattr(type(value), "__dataclass_fields__")


def referent(value: Any) -> Any:
    """What a weak proxy stands for. Anything else is itself."""
    try:
        return value.__repr__.__self__ if type(value) in weakref.ProxyTypes else value
    except ReferenceError:
        return None


class Heap:
    def __init__(self) -> None:
        self.known: dict[int, tuple[Any, Place]] = {}
        """Each object, and the place where it was found first."""
        self.reads: dict[Place, Any] = {}
        """The places whose values from before the trace were read, and those values."""
        self.functions: dict[types.CodeType, list[Any]] = {}
        self.appended: Counter[int] = Counter()
        self._places: dict[tuple[int, Any], tuple[Place, Any]] = {}
        self.cleared: set[int] = set()
        """The containers that the code has emptied. What they held no longer matters."""
        self._stored: set[Place] = set()
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._spaces: dict[int, str] = {}
        """What precedes a name in the label of each namespace's places."""

    def pin(self, value: object, label: str) -> None:
        """Know an object that nothing can replace."""
        self.read_place(Place(value, Whole.ITSELF, label))

    def read_place(self, place: Place) -> None:
        self.reads[place] = value = place.read()
        self.know(value, place)

    def results_of(self, callee: Any) -> list[Any]:
        """What a weak reference or a function's cache may return without running any code."""
        found = []
        if type(callee) is weakref.ref:
            found = [callee()]
        elif type(callee) is functools._lru_cache_wrapper:
            parts = [x for x in gc.get_referents(callee) if x is not vars(callee)]
            found = [y for x in parts for y in (x.values() if type(x) is dict else [x])]
        found = [x for x in found if type(x) not in ATOMS and not is_a(x, (type, tuple))]
        for x in found if id(callee) in self.known else ():
            if id(x) not in self.known:
                self.pin(x, self.known[id(callee)][1].label + "()")
        return found

    def know(self, value: Any, place: Place) -> None:
        kind = type(value)
        if kind in ATOMS or id(value) in self.known:
            return
        self.known[id(value)] = value, place
        if is_a(value, (type, types.ModuleType)):
            return
        if is_a(value, CONTAINERS):
            self._copies[id(value)] = value, _copy(value)
        if kind is types.FunctionType:
            self.functions.setdefault(value.__code__, []).append(value)
        if (own := attributes_of(value)) is not None:
            self.name_entries(own, f"{place.label}.")
            self.know(own, place)
            if is_a(value, threading.local):  # Each thread has its own.
                self.read(value, "__dict__")
            if "__wrapped__" in own:
                self.read(own, "__wrapped__")
        for name in next((names for base, names in _WRAPPED.items() if is_a(value, base)), ()):
            self.pin(part := getattr(value, name), place.label)
            if name in ("args", "keywords"):
                self.items(part)
        if kind in weakref.ProxyTypes:
            self.pin(referent(value), place.label)
        if kind in VIEWS:
            self.pin(viewed := gc.get_referents(value)[0], place.label)
            self.escape([viewed])
        if callable(value) and kind is not types.FunctionType:
            self.class_attribute(kind, "__call__")

    def name_entries(self, owner: dict[str, Any], prefix: str) -> None:
        """They are spelled as attributes."""
        self._spaces[id(owner)] = prefix

    def read(self, owner: Any, key: Any, label: str | None = None) -> Any:
        """With a label, the owner counts as older than the trace even if it is not known."""
        if id(owner) in self.cleared or (found := self._place(owner, key, label)) is None:
            return Place(owner, key, "").read()
        place, before = found
        if place not in self._stored and place not in self.reads:
            self.reads[place] = before
            if type(key) is not Whole and not _is_library_namespace(owner):
                self.know(before, place)
        return place.read()

    def store(self, owner: Any, key: Any, label: str | None = None) -> None:
        """The code is about to assign to that place, whatever it holds."""
        if _is_library_namespace(owner) or id(owner) in self.cleared:
            return
        if (found := self._place(owner, key, label)) is not None:
            self._stored.add(found[0])

    def was_read(self, place: Place) -> bool:
        """Of a place that `changes` gives."""
        is_whole = place.key is Whole.CONTENTS and id(place.owner) not in self.cleared
        return is_whole or place in self.reads

    def items(self, container: Any) -> list[Any]:
        """Read which items it has, but nothing within them."""
        if is_table(container):
            self.read(container, Whole.CONTENTS)
            return []
        if is_a(container, ARRAYS):
            if id(container) in self.known:
                self._copies.setdefault(id(container), (container, _copy(container)))
                self.read(container, Whole.CONTENTS)
            return []
        if (found := self._copies.get(id(container))) is not None:
            is_listed = is_a(container, SEQUENCES) or not found[1]
            self.read(container, Whole.LENGTH if is_listed else Whole.CONTENTS)
            if not is_a(container, set):
                for key in range(len(found[1])) if is_listed else found[1]:
                    self.read(container, key)
        return list(dict.values(container) if is_a(container, dict) else container)

    def row(self, table: np.ndarray[Any, Any], index: int) -> None:
        """Of a large array, each call need compare no more than this."""
        if table.size < LARGE or table.base is not None or not -len(table) <= index < len(table):
            self.items(table)
        elif id(table) in self.known:
            if id(table) not in self._copies:
                self._copies[id(table)] = table, table.copy()
            self.read(table, Whole.LENGTH)
            label = self.known[id(table)][1].label
            self.reads[Place(table[index, ...], Whole.CONTENTS, label)] = None

    def item(self, sequence: Any, index: int) -> Any:
        old = self._copies.get(id(sequence), (None, sequence))[1]
        if len(sequence) != len(old) or self.appended[id(sequence)]:
            # Its items have shifted. The last is the code's own.
            if index != -1 or not self.appended[id(sequence)]:
                self.items(sequence)
            return Place(sequence, index, "").read()
        return self.read(sequence, index)

    def escape(self, values: Iterable[Any]) -> list[Any]:
        """Unseen code gets these, and may read all their items. Returns what it can reach."""
        reached: dict[int, Any] = {}
        waiting = list(values)
        while waiting:
            if not is_atom(value := waiting.pop()) and id(value) not in reached:
                reached[id(value)] = value
                if has_items(value):
                    waiting += self.items(value)
        return list(reached.values())

    def has_changed(self, value: Any) -> bool:
        """Whether the code has so far changed a known object, or one within it."""
        seen, waiting = set(), [value]
        while waiting:
            x = waiting.pop()
            if id(x) in seen or id(x) not in self.known or is_a(x, (type, types.ModuleType)):
                continue
            seen.add(id(x))
            if id(x) in self._copies and not _is_same(*self._copies[id(x)]):
                return True
            waiting.append(attributes_of(x))
            if is_a(x, CONTAINERS):
                waiting += dict.values(x) if is_a(x, dict) else x
        return False

    def class_attribute(self, kind: type, name: str) -> Any:
        for base in kind.__mro__:
            if base.__flags__ & IMMUTABLE_TYPE:
                found = vars(base).get(name, MISSING)
            elif name in vars(base) or not is_library(base.__module__):
                found = self.read(base, name, f"{base.__name__}.{name}")
            else:
                continue
            if found is not MISSING:
                return found
        return MISSING

    def changes(self) -> Iterator[tuple[Place, Any, Any]]:
        """Each place that the code wrote, with its old value and its new one."""
        for container, old in list(self._copies.values()):
            if id(container) in self.cleared:
                label = self.known[id(container)][1].label
                yield Place(container, Whole.CONTENTS, label), old, _copy(container)
            elif is_a(container, dict):
                for key in {**old, **(new := _copy(container))}:
                    if old.get(key, MISSING) is not new.get(key, MISSING):
                        self._note_unseen_store(container, key)
            elif is_a(container, list) and len(container) == len(old):
                for index in itertools.compress(
                    itertools.count(), map(operator.is_not, container, old)
                ):
                    self._note_unseen_store(container, index)
            elif not _is_same(container, old):
                yield self._change_of(container, old)
        for place, old in list(self._places.values()):
            new = place.read() if place in self._stored else None
            if place in self._stored and not (new is old and place in self.reads):
                yield place, old, new

    def undo(self) -> None:
        for place, old in self._places.values():
            if place in self._stored and id(place.owner) not in self._copies:
                place.write(old)
        for container, old in self._copies.values():
            if not _is_same(container, old):
                refill(container, old)

    def _note_unseen_store(self, owner: Any, key: Any) -> None:
        """Code that was not watched may have read the place first."""
        self.read(owner, key)
        self.store(owner, key)
        if (found := self._places.pop((id(owner), key), None)) is not None:
            self._places[id(owner), key] = found  # A dict gets new keys in the order that it did.

    def _change_of(self, container: Any, old: Any) -> tuple[Place, Any, Any]:
        label, new = self.known[id(container)][1].label, _copy(container)
        if is_a(container, SEQUENCES) and (id(container), Whole.LENGTH) not in self._places:
            # A full deque drops its oldest items.
            count = self.appended[id(container)] if is_a(container, deque) else len(new) - len(old)
            kept = new[: max(len(new) - count, 0)]
            if count > 0 and all(map(operator.is_, reversed(kept), reversed(old))):
                return Place(container, Whole.END, label), old, new[len(kept) :]
        self.items(container)
        return Place(container, Whole.CONTENTS, label), old, new

    def _place(self, owner: Any, key: Any, label: str | None) -> tuple[Place, Any] | None:
        if (found := self._places.get((id(owner), key))) is not None:
            return found
        parent = self.known[id(owner)][1] if id(owner) in self.known else None
        if label is None and type(owner) is dict and "__builtins__" in owner:
            label = str(key)  # a module's globals
        if label is None:
            if parent is None:
                return None
            if type(key) is Whole or is_a(owner, ContextVar):
                label = parent.label
            elif id(owner) in self._spaces or not is_a(owner, CONTAINERS):
                label = f"{self._spaces.get(id(owner), parent.label + '.')}{key}"
            else:
                label = f"{parent.label}[{repr(key) if type(key) in ATOMS else '…'}]"
        place = Place(owner, key, label, parent)
        original = self._copies.get(id(owner), (None, owner))[1]
        found = self._places[id(owner), key] = place, Place(original, key, label).read()
        return found


def _is_library_namespace(owner: Any) -> bool:
    return type(owner) is dict and "__spec__" in owner and is_library(owner.get("__name__"))


def _copy(container: Any) -> Any:
    if is_a(container, dict):
        return dict(container.items() if type(container) is dict else entries(container))
    if is_a(container, array.array):
        return container[:]
    return list(container) if is_a(container, SEQUENCES) else container.copy()


def entries(mapping: Any) -> Iterable[tuple[Any, Any]]:
    """In order, and past a subclass's own methods."""
    base: Any = next(kind for kind in type(mapping).__mro__ if kind.__flags__ & IMMUTABLE_TYPE)
    found: Iterable[tuple[Any, Any]] = base.items(mapping)
    return found


def _is_same(container: Any, old: Any) -> bool:
    if is_a(container, (*ARRAYS, set)):
        return value_key(container) == value_key(old)
    new = _copy(container)
    if is_a(container, dict):
        new, old = [*new, *new.values()], [*old, *old.values()]
    return len(new) == len(old) and all(map(operator.is_, new, old))
