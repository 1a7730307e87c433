"""Nested tuples, lists and dicts, taken apart into leaves and put together again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pullback.ir import limits

_CONTAINERS = (dict, tuple, list)


@dataclass(frozen=True)
class Structure:
    """The containers around some leaves. A `container` of None stands for a leaf."""

    container: Any
    keys: tuple[Hashable, ...] = ()
    children: tuple[Structure, ...] = ()

    def build(self, leaves: Iterable[Any]) -> Any:
        return self._build(iter(leaves))

    def paths(self, root: str) -> list[str]:
        """A name for each leaf, such as `root.0.weight`."""
        if self.container is None:
            return [root]
        pairs = zip(self.keys, self.children, strict=True)
        return [path for key, child in pairs for path in child.paths(f"{root}.{key}".lstrip("."))]

    def _build(self, leaves: Iterator[Any]) -> Any:
        if self.container is None:
            return next(leaves)
        items = [child._build(leaves) for child in self.children]
        if issubclass(self.container, dict):
            return dict(zip(self.keys, items, strict=True))
        is_named_tuple = hasattr(self.container, "_fields")
        return self.container(*items) if is_named_tuple else self.container(items)


LEAF = Structure(None)


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []

    def visit(item: Any, depth: int) -> Structure:
        if not isinstance(item, _CONTAINERS):
            leaves.append(item)
            return LEAF
        limits.NESTING.require(depth, "tuples, lists and dicts")
        if isinstance(item, dict):
            return Structure(dict, tuple(item), tuple([visit(x, depth + 1) for x in item.values()]))
        children = tuple([visit(x, depth + 1) for x in item])
        return Structure(type(item), tuple(range(len(item))), children)

    return leaves, visit(tree, 1)


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return structure.build(map(change, leaves))
