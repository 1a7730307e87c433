"""Nested tuples, lists and dicts, taken apart into leaves and put together again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from pullback.ir import limits

CONTAINERS = (dict, tuple, list)


class Structure(NamedTuple):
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
        items = [next(leaves) if x is LEAF else x._build(leaves) for x in self.children]
        if issubclass(self.container, dict):
            return dict(zip(self.keys, items, strict=True))
        is_named_tuple = hasattr(self.container, "_fields")
        return self.container(*items) if is_named_tuple else self.container(items)


LEAF = Structure(None)


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    if not isinstance(tree, CONTAINERS):
        return [tree], LEAF
    leaves: list[Any] = []
    return leaves, _structure_of(tree, leaves, 1)


def _structure_of(container: Any, leaves: list[Any], depth: int) -> Structure:
    limits.NESTING.require(depth, "tuples, lists and dicts")
    is_dict, children = isinstance(container, dict), []
    for item in container.values() if is_dict else container:
        if isinstance(item, CONTAINERS):
            children.append(_structure_of(item, leaves, depth + 1))
        else:
            children.append(LEAF)
            leaves.append(item)
    if is_dict:
        return Structure(dict, tuple(container), tuple(children))
    return Structure(type(container), tuple(range(len(children))), tuple(children))


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return structure.build(map(change, leaves))
