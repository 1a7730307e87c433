"""Python arguments and results, taken apart into tensors and a template that holds the rest."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.ir import Tensor, trees

_TENSOR: Any = object()
_KEYED_BY_TEXT = (float, complex, slice)


@dataclass(frozen=True, eq=False)
class Template:
    """Nested tuples, lists and dicts with their static leaves, and a gap for each tensor."""

    structure: trees.Structure
    leaves: tuple[Any, ...]

    def fill(self, tensors: Iterable[Any]) -> Any:
        supply = iter(tensors)
        return self.structure.build([next(supply) if x is _TENSOR else x for x in self.leaves])

    def paths(self, root: str = "") -> list[str]:
        """A name for each tensor, such as `root.0.weight`."""
        pairs = zip(self.structure.paths(root), self.leaves, strict=True)
        return [path for path, leaf in pairs if leaf is _TENSOR]

    @property
    def key(self) -> Hashable:
        """Equal for templates that trace alike. `==` alone mixes up 1, 1.0 and True, and ±0.0."""
        values = [repr(x) if isinstance(x, _KEYED_BY_TEXT) else x for x in self.leaves]
        return self.structure, *map(type, self.leaves), *values


def split(tree: Any, is_tensor: Callable[[Any], bool]) -> tuple[list[Any], Template]:
    leaves, structure = trees.flatten(tree)
    tensors = []
    for position, leaf in enumerate(leaves):
        if is_tensor(leaf):
            tensors.append(leaf)
            leaves[position] = _TENSOR
    return tensors, Template(structure, tuple(leaves))


def is_tensor(value: object) -> bool:
    """Whether the value is an input of a compiled function, rather than a part of its code."""
    kind: type = type(value)
    return _is_tensor_type(kind)


@functools.lru_cache(maxsize=256)
def _is_tensor_type(kind: type) -> bool:
    torch = [sys.modules["torch"].Tensor] if "torch" in sys.modules else []
    return issubclass(kind, (np.ndarray, np.generic, Tensor, *torch))


def is_torch(value: object) -> bool:
    # Whoever holds a torch tensor has imported torch.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_present(value: object) -> bool:
    return value is not None
