"""What a loss function returns beside the loss, as in `return loss, {"accuracy": accuracy}`."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from pullback.compiler.jit.arguments import Template, split
from pullback.compiler.jit.python.lifted import Lifted, value_of
from pullback.ir.errors import DTypeError, ShapeError, UnsupportedError

_NUMBERS = {
    torch.bool: (bool, torch.SymBool),
    torch.int64: (int, torch.SymInt),
    torch.float64: (float, torch.SymFloat),
}


class _Gap(enum.Enum):
    TENSOR = enum.auto()
    NUMBER = enum.auto()
    """It travels as a tensor."""


@dataclass(frozen=True)
class Extras:
    """All of a loss function's result but its tensors, of which the loss is the first."""

    spec: pytree.TreeSpec
    leaves: tuple[_Gap | str | None, ...]

    def build(self, tensors: Iterable[torch.Tensor]) -> Any:
        supply = iter(tensors)
        leaves: list[Any] = list(self.leaves)
        for i, leaf in enumerate(leaves):
            if isinstance(leaf, _Gap):
                leaves[i] = next(supply) if leaf is _Gap.TENSOR else next(supply).item()
        return pytree.tree_unflatten(leaves, self.spec)

    @property
    def count(self) -> int:
        """The length of the tuple."""
        return self.spec.num_children

    def for_file(self) -> tuple[list[str], Template]:
        """A name for each extra tensor, and the result as plain containers of tensors."""
        stand_ins = [torch.empty(0) if isinstance(x, _Gap) else x for x in self.leaves]
        loss, *rest = pytree.tree_unflatten(stand_ins, self.spec)
        names = split(rest[0] if len(rest) == 1 else rest, torch.is_tensor)[1].paths("extras")
        if len(names) != sum(isinstance(x, _Gap) for x in self.leaves[1:]):
            raise UnsupportedError(
                f"for a file, expected extra results in tuples, lists and dicts, got {self.spec}"
            )
        return names, split((loss, *rest), torch.is_tensor)[1]


def take_apart(result: Any) -> tuple[list[torch.Tensor], Extras | None]:
    """The loss, then the extra results, detached."""
    has_extras = isinstance(result, tuple | list) and len(result) > 1
    loss = result[0] if has_extras else result
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        got = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss)
        raise ShapeError(
            f"loss_fn: expected a tensor of one element, or a tuple of one and extras, got {got}"
        )
    if loss.is_complex():
        raise DTypeError(f"loss_fn: expected a real loss, got one of {loss.dtype}")
    if not has_extras:
        return [loss], None
    (_, *found), spec = pytree.tree_flatten_with_path(result)
    tensors = [loss]
    leaves: list[_Gap | str | None] = [_Gap.TENSOR]
    for path, leaf in found:
        if isinstance(leaf, str | None):
            leaves.append(leaf)
        elif isinstance(leaf, torch.Tensor):
            leaves.append(_Gap.TENSOR)
            tensors.append(leaf.detach())
        else:
            leaves.append(_Gap.NUMBER)
            tensors.append(torch.tensor(leaf, dtype=_dtype_of(leaf, pytree.keystr(path))))
    return tensors, Extras(spec, tuple(leaves))


def _dtype_of(number: Any, path: str) -> torch.dtype:
    value = value_of(number) if type(number) is Lifted else number
    for dtype, kinds in _NUMBERS.items():
        if isinstance(value, kinds):
            return dtype
    if type(number) is Lifted:
        return torch.float64
    raise DTypeError(
        f"loss_fn: expected its result{path} to be a tensor or a number, got {type(value).__name__}"
    )
