"""A batch as its caller has it, with keywords and nested inputs, and as the tensors in it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from pullback.compiler.frontends.torch.metadata import as_pairs, dtype_of
from pullback.compiler.jit.arguments import split
from pullback.ir import trees
from pullback.ir.errors import ArgumentError, DTypeError, ShapeError


@dataclass(frozen=True)
class Form:
    """All of a batch but its tensors."""

    structure: trees.Structure | None
    """None if it is nothing but tensors."""
    constants: Mapping[int, object]
    """The other leaves, by position."""
    variables: tuple[tuple[int, bool], ...] = ()
    """The position of each tensor that requires a gradient, and whether it is a leaf."""
    pairs: Mapping[int, bool] = field(default_factory=dict)
    """The positions of the complex ones, which travel as pairs, and whether those are a copy."""

    def build(self, tensors: Sequence[Any]) -> Sequence[Any]:
        tensors = list(tensors)
        for position, is_leaf in self.variables:
            x = tensors[position].requires_grad_()
            tensors[position] = x if is_leaf else x.clone()
        for position in self.pairs:
            tensors[position] = torch.view_as_complex(tensors[position])
        if self.structure is None:
            return tensors
        leaves = list(tensors)
        for position, constant in self.constants.items():
            leaves.insert(position, constant)
        return list(self.structure.build(leaves))


_PLAIN = Form(None, {})


def flatten_batch(
    batch: Sequence[Any], may_be_empty: bool = False
) -> tuple[Sequence[torch.Tensor], Form]:
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        got = f"{len(batch)} of them" if isinstance(batch, tuple | list) else type(batch).__name__
        raise ArgumentError(
            f"batch: expected a tuple of the model's inputs followed by the target, got {got}"
        )
    is_plain = all(isinstance(x, torch.Tensor) for x in batch)
    tensors, form = (batch, _PLAIN) if is_plain else _take_apart(batch)
    variables = tuple((i, x.is_leaf) for i, x in enumerate(tensors) if x.requires_grad)
    pairs = {i: x.is_conj() for i, x in enumerate(tensors) if x.is_complex()}
    for position, x in enumerate(tensors):
        dtype_of(as_pairs(x), f"batch[{position}]")
        if position in pairs and not x.ndim:
            raise ShapeError(f"batch[{position}]: expected a complex tensor to have an axis")
    if not tensors[0].ndim or not (may_be_empty or tensors[0].shape[0]):
        raise ShapeError(
            f"batch[0]: expected at least one example, got shape {[*tensors[0].shape]}"
        )
    if not (variables or pairs):
        return tensors, form
    return list(map(as_pairs, tensors)), Form(form.structure, form.constants, variables, pairs)


def named_arguments(batch: Sequence[Any]) -> tuple[list[str], dict[str, Any]]:
    """For a file: the names of those that come by position, and all by name.

    They are `input` or `input_0`, `input_1`, …, and `target`. A last dict holds keywords.
    """
    *inputs, target = [dict(x) if isinstance(x, Mapping) else x for x in batch]
    named = {"input" if len(inputs) == 1 else f"input_{i}": x for i, x in enumerate(inputs)}
    keywords = inputs[-1] if isinstance(inputs[-1], dict) else {}
    if keywords and not keywords.keys() & {*named, "target"}:
        named.popitem()
        return [*named, "target"], {**named, **keywords, "target": target}
    return [*named, "target"], {**named, "target": target}


def input_names(batch: Sequence[Any]) -> list[str]:
    """One for each tensor."""
    return split(named_arguments(batch)[1], torch.is_tensor)[1].paths()


def tiled(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """x's values, cut or repeated to that shape. Zeros if it has none to give."""
    if x.ndim != len(shape) or not x.numel():
        return x.new_zeros(shape)
    for axis, n in enumerate(shape):
        x = x.index_select(axis, torch.arange(n, device=x.device) % x.shape[axis])
    return x


def call_model(model: nn.Module, inputs: Sequence[Any]) -> Any:
    """A last input that is a dict of the forward pass's parameter names is passed as keywords."""
    *positional, last = inputs
    if isinstance(last, dict):
        try:
            inspect.signature(model.forward).bind(*positional, **last)
        except TypeError:
            return model(*inputs)
        return model(*positional, **last)
    return model(*inputs)


def _take_apart(batch: Sequence[Any]) -> tuple[list[torch.Tensor], Form]:
    # A tokenizer's result is a mapping, but no dict.
    items = [dict(x) if isinstance(x, Mapping) else x for x in batch]
    leaves, structure = trees.flatten(items)
    for path, leaf in zip(structure.paths("batch"), leaves, strict=True):
        if not isinstance(leaf, torch.Tensor | int | float | str | None):
            raise DTypeError(f"{path}: expected a torch tensor, got {type(leaf).__name__}")
    # Numbers in place of data would be compiled in, and compiled again for each batch.
    for position in (0,) if batch[-1] is None else (0, len(batch) - 1):
        if not any(map(torch.is_tensor, trees.flatten(items[position])[0])):
            got = type(batch[position]).__name__
            raise DTypeError(f"batch[{position}]: expected a torch tensor, got {got}")
    constants = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)}
    return [x for i, x in enumerate(leaves) if i not in constants], Form(structure, constants)
