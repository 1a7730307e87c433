"""Values whose equal instances are one object, which is then compared and hashed by identity."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_REMEMBERED = 1 << 13


def memoized(function: Function) -> Function:
    """Remember the latest results of a pure function. Passes ask the same questions many times."""
    return cast(Function, functools.lru_cache(_REMEMBERED, typed=True)(function))


def interning(make: Function) -> Function:
    """Equal arguments give one object, for as long as anything refers to it."""
    # Sweeping now and then costs much less than the callbacks of a WeakValueDictionary.
    table: dict[Hashable, weakref.ref[Any]] = {}
    lock, limit = threading.RLock(), _REMEMBERED

    def find(*key: Hashable) -> Any:
        nonlocal limit
        with lock:
            if (reference := table.get(key)) is None or (found := reference()) is None:
                table[key] = weakref.ref(found := make(*key))
            if len(table) > limit:
                _sweep(table)
                limit = 2 * len(table) + 4 * _REMEMBERED
        return found

    # The latest objects stay alive, along with all that has been computed about them.
    return cast(Function, memoized(find))


def _sweep(table: dict[Hashable, weakref.ref[Any]]) -> None:
    """The newest first, since a key holds older objects."""
    keys = list(table)
    while keys:
        if table[key := keys.pop()]() is None:
            del table[key]


class Interned(type):
    """For frozen dataclasses with `eq=False`. Fields are given by position."""

    __match_args__: tuple[str, ...]

    @interning
    def __call__(cls, *fields: Hashable) -> Any:
        if omitted := cls.__match_args__[len(fields) :]:
            return cls(*fields, *(getattr(cls, name) for name in omitted))
        return super().__call__(*fields)
