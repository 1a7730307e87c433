"""Checking the types in JSON that comes from a file, against a form that looks like it.

| Form | Admits |
|---|---|
| `str`, `bool`, `float`, `list`, `dict` | A value of that very type |
| `int` | A whole number from 0 that fits an int64 |
| `"step"`, `None` | Itself |
| `(a, b)` | Either |
| `[a]`, `[a, b]` | A list of any length, and a list of just these |
| `{str: a}` | An object with any keys |
| `{"key": a, "other?": b}` | An object with `key`. It may have `other`, and further keys |
"""

from __future__ import annotations

import itertools
import reprlib
from typing import Any

_WORDS = {
    str: "a string",
    bool: "true or false",
    int: "a whole number from 0",
    float: "a number",
    list: "a list",
    dict: "an object",
}


def require_form(data: Any, form: Any, place: str) -> None:
    choices = form if isinstance(form, tuple) else (form,)
    fitting = [choice for choice in choices if _admits(choice, data)]
    if not fitting:
        expected = " or ".join(map(_described, choices))
        raise ValueError(f"{place}: expected {expected}, got {reprlib.repr(data)}")
    match fitting[0]:
        case list(items):
            for i, (x, item) in enumerate(zip(data, itertools.cycle(items))):
                require_form(x, item, f"{place}[{i}]")
        case dict(fields) if str in fields:
            for key, x in data.items():
                require_form(x, fields[str], f"{place}[{key!r}]")
        case dict(fields):
            for key, field in fields.items():
                if (name := key.removesuffix("?")) in data:
                    require_form(data[name], field, f"{place}.{name}")
                elif name == key:
                    raise ValueError(f"{place}: expected the key {key}, got none")


def _admits(form: Any, data: Any) -> bool:
    """Whatever is inside it."""
    if isinstance(form, type):
        return type(data) is form and (not isinstance(data, int) or 0 <= data < 1 << 63)
    if isinstance(form, list):
        return isinstance(data, list) and len(form) in (1, len(data))
    return isinstance(data, dict) if isinstance(form, dict) else bool(data == form)


def _described(form: Any) -> str:
    if isinstance(form, list) and len(form) > 1:
        return f"a list of {len(form)}"
    return _WORDS[type(form)] if isinstance(form, list | dict) else _WORDS.get(form, repr(form))
