"""One error for all that cannot be compiled, with the place of each thing in the user's model."""

from __future__ import annotations

import copy

from pullback.ir.errors import UnsupportedError


class Refusals:
    def __init__(self) -> None:
        self._places: dict[str, dict[str, None]] = {}

    def add(self, what: str, where: str) -> None:
        self._places.setdefault(what, {})[where] = None

    def copy(self) -> Refusals:
        return copy.deepcopy(self)

    def raise_if_any(self) -> None:
        lines = [
            line
            for what, places in self._places.items()
            for line in (f"  {what}", *(f"      in {place}" for place in places))
        ]
        if lines:
            raise UnsupportedError("\n".join(["cannot compile this model. Unsupported:", *lines]))
