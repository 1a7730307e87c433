"""The inputs of a step's graph: the leaves of its roots, and the tensors that it reaches itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from pullback.compiler.frontends.torch.metadata import as_pairs, dtype_of
from pullback.compiler.frontends.torch.optimizer.forms import Form, Leaf, Path, built, leaves_of
from pullback.compiler.frontends.torch.optimizer.roots import Holders, Root, Roots
from pullback.compiler.training.model import Model
from pullback.compiler.training.ways import Scope
from pullback.ir import Node, Tensor, placeholder


@dataclass(eq=False)
class Input:
    name: str
    tensor: Tensor
    leaf: Leaf
    scope: Scope
    key: object = None
    """The innermost string among the keys that lead to it."""
    value: Any = None
    """Of a number, when the step was traced; of a held tensor, itself."""

    @property
    def label(self) -> str:
        return self.name.removeprefix("optimizer/")


class Variables:
    def __init__(self, roots: Roots, model: Model) -> None:
        self.by_node: dict[Node, Input] = {}
        self.held: dict[int, Input] = {}
        """Those that are one tensor for good, by its identity."""
        self._found: dict[object, Input] = {}
        self._of_model = {id(x.value): (name, x.tensor) for name, x in model.state.items()}
        self._labels = {x.label for x in model.state.values()} | model.inputs.keys()
        for scope, x in roots.parameters.items():
            self.hold(x, scope)

    @property
    def all(self) -> Iterable[Input]:
        return self.by_node.values()

    def hold(self, x: torch.Tensor, scope: Scope = ()) -> Input:
        if id(x) not in self.held:
            if id(x) in self._of_model:
                own = Input(*self._of_model[id(x)], Leaf.of(x), scope)
                self.by_node[own.tensor.node] = own
            else:
                own = self._new(f"tensor_{len(self.held)}", Leaf.of(x), scope)
            own.value, self.held[id(x)] = x, own
        return self.held[id(x)]

    def of(self, root: Root, form: Form) -> list[Input]:
        """One for each leaf. Forms share those of one type in one place."""
        found = []
        for path, leaf in leaves_of(form):
            leaf = leaf if leaf.kind is torch.Tensor else Leaf(float)
            if (root, path, leaf) not in self._found:
                own = self._new(_label(root, path), leaf, root.scope)
                self._found[root, path, leaf] = own
                own.key = _last_string([root.key, *(key.value for key in path)])
            found.append(self._found[root, path, leaf])
        return found

    def put(
        self, root: Root, form: Form, holders: Holders, leaf: Callable[[Input, type], Any]
    ) -> None:
        """Give it that form, with the `leaf` for each variable and its type in Python."""
        kinds = (own.kind for _, own in leaves_of(form))
        place, leaves = root.place(holders), map(leaf, self.of(root, form), kinds)
        place.write(built(form, leaves, holders, place.read()))

    def selector(self, root: Root) -> Input:
        """Which of its later forms it has."""
        if root not in self._found:
            self._found[root] = self._new(f"{root.label}.form", Leaf(float), root.scope)
        return self._found[root]

    def _new(self, wanted: str, leaf: Leaf, scope: Scope) -> Input:
        label, count = wanted, 1
        while label in self._labels:
            label = f"{wanted}_{(count := count + 1)}"
        self._labels.add(label)
        none = as_pairs(torch.empty(0, dtype=leaf.dtype, device="cpu"))
        shape, dtype = (*leaf.shape, *none.shape[1:]), dtype_of(none, f"the optimizer's {label}")
        own = Input(f"optimizer/{label}", placeholder(label, shape, dtype), leaf, scope)
        self.by_node[own.tensor.node] = own
        return own


def _label(root: Root, path: Path) -> str:
    """A group's `betas` are `beta1` and `beta2`, as under the rule for Adam."""
    keys = [key.value for key in path]
    if len(root.scope) == 1 and len(keys) == 1 and type(keys[0]) is int:
        return f"{root.label.removesuffix('s' * (root.key != 'eps'))}{keys[0] + 1}"
    return ".".join([root.label, *(str(x) if type(x) in (str, int) else "item" for x in keys)])


def _last_string(keys: Iterable[object]) -> object:
    return [None, *(key for key in keys if type(key) is str)][-1]
