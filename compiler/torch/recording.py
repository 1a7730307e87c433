"""Calling compiled functions while `torch.compile` or `torch.export` records a model.

Importing this loads torch's compiler, which takes a second, so only recorded calls do.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from pullback.compiler.function import FUNCTIONS
from pullback.compiler.torch.tensors import dtype_of
from pullback.ir import Size, TensorType, named, trees

Types = dict[str, TensorType]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_unseen(handle: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Hide pullback's own tracing from Dynamo, whose graphs can hold numbers but no functions."""
    run = torch.compiler.disable(FUNCTIONS[handle].run)  # type: ignore[no-untyped-call]
    return run(*trees.map_leaves(_specialized, (args, kwargs)))


def types_of(inputs: Mapping[str, torch.Tensor], generalize: Callable[[Types], Types]) -> Types:
    """The types to trace with, for tensors whose sizes may be torch's symbols.

    An export keeps every symbol, as its caller asked. `torch.compile` only guesses which sizes
    vary, so it gets one program for each size of an axis that `generalize` does not name.
    """
    names: dict[str, Size] = {}

    def size_of(size: int | torch.SymInt) -> Size:
        if isinstance(size, int):
            return size
        return names.setdefault(str(size), named(f"torch_size{len(names)}"))

    types = generalize(
        {
            label: TensorType(tuple(map(size_of, x.shape)), dtype_of(x, label))
            for label, x in inputs.items()
        }
    )
    guessed = [] if torch.compiler.is_exporting() else list(names.values())
    return {
        label: type.with_shape(
            int(actual) if size in guessed else size
            for size, actual in zip(type.shape, inputs[label].shape, strict=True)
        )
        for label, type in types.items()
    }


def _specialized(value: Any) -> Any:
    """What is not a tensor is static, so torch must guard on its value."""
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return int(value) if isinstance(value, torch.SymInt) else float(value)
    return value
