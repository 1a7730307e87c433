"""Classes whose equal instances are one object, which is then compared and hashed by identity."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable, MutableMapping
from typing import Any, ClassVar


class Interned(type):
    """For frozen dataclasses with `eq=False`. Fields are given by position."""

    __match_args__: tuple[str, ...]
    _table: ClassVar[MutableMapping[Hashable, Any]] = weakref.WeakValueDictionary()
    _lock = threading.Lock()

    def __call__(cls, *fields: Hashable) -> Any:
        if defaults := cls.__match_args__[len(fields) :]:
            fields += tuple([getattr(cls, name) for name in defaults])
        key = (cls, *fields)
        found = cls._table.get(key)
        if found is None:
            with cls._lock:
                found = cls._table.setdefault(key, super().__call__(*fields))
        return found
