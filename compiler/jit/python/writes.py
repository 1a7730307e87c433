"""What a trace wrote to Python's places, for each call to write again with values of its own.

The values are pickled, with a gap for each part that a call supplies: a tensor, a lifted number, or
an object from before the trace. Each call thus gets new containers, which share what they shared.
"""

from __future__ import annotations

import io
import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any

from pullback.compiler.jit.python.places import Place, is_a

Supplier = Callable[[], Any]
_CODE = (types.FunctionType, types.ModuleType, type)


class Writes:
    def __init__(self, supplier_of: Callable[[Any], Supplier | None]) -> None:
        """`supplier_of` gives None for what is to be copied."""
        self.places: list[Place] = []
        self._supplier_of = supplier_of
        self._suppliers: list[Supplier] = []
        self._gaps: dict[int, tuple[int, Any]] = {}
        self._file = io.BytesIO()
        self._pickler = _Pickler(self._file)
        self._pickler.gap_of = self._gap_of

    @property
    def recipe(self) -> bytes:
        return self._file.getvalue()

    def record(self, place: Place, value: Any) -> bool:
        """False if the value cannot be made again."""
        try:
            self._pickler.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
            return False
        self.places.append(place)
        return True

    def replay(self) -> None:
        parts = [supply() for supply in self._suppliers]
        unpickler = _Unpickler(io.BytesIO(self.recipe))
        unpickler.parts = parts
        values = [unpickler.load() for _ in self.places]
        for place, value in zip(self.places, values, strict=True):
            place.write(value)

    def _gap_of(self, value: Any) -> int | None:
        if id(value) not in self._gaps:
            is_shared = type(value) is object or is_a(value, _CODE)
            supplier = self._supplier_of(value) or ((lambda: value) if is_shared else None)
            if supplier is None:
                return None
            self._gaps[id(value)] = len(self._suppliers), value
            self._suppliers.append(supplier)
        return self._gaps[id(value)][0]


class _Pickler(pickle.Pickler):
    gap_of: Callable[[Any], int | None]

    def persistent_id(self, value: Any) -> int | None:
        return self.gap_of(value)


class _Unpickler(pickle.Unpickler):
    parts: Sequence[Any]

    def persistent_load(self, gap: int) -> Any:
        return self.parts[gap]
