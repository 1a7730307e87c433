"""Calling compiled functions while `torch.compile` or `torch.export` records a model.

Importing this loads torch's compiler, which takes a second, so only recorded calls do.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pullback.compiler.jit.function import FUNCTIONS, Specialization
from pullback.ir import Size, TensorType, named, trees
from pullback.ir.errors import ShapeError, TracingError
from pullback.torch.tensors import dtype_of

Types = dict[str, TensorType]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_unseen(handle: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Hide pullback's own tracing from Dynamo, whose graphs can hold numbers but no functions."""
    run = torch.compiler.disable(FUNCTIONS[handle].run)  # type: ignore[no-untyped-call]
    return run(*trees.map_leaves(_guarded, (args, kwargs)))


def specialize(
    inputs: Mapping[str, torch.Tensor],
    generalize: Callable[[Types], Types],
    trace: Callable[[Types], Specialization],
) -> Specialization:
    """Trace for tensors whose sizes may be torch's symbols.

    An export keeps those symbolic if the function allows it. `torch.compile` only guesses which
    sizes vary, so it gets a program for each size of an axis that `generalize` does not name.
    """
    symbols: dict[str, Size] = {}

    def size_of(size: int | torch.SymInt) -> Size:
        if isinstance(size, int):
            return size
        return symbols.setdefault(str(size), named(f"torch_size{len(symbols)}"))

    types = generalize(
        {
            label: TensorType(tuple(map(size_of, x.shape)), dtype_of(x, label))
            for label, x in inputs.items()
        }
    )
    if torch.compiler.is_exporting():
        with contextlib.suppress(TracingError, ShapeError):
            return trace(types)
    for label, x in inputs.items():
        # int() makes torch guard on the value.
        pairs = zip(types[label].shape, x.shape, strict=True)
        fixed = [int(actual) if size in symbols.values() else size for size, actual in pairs]
        types[label] = types[label].with_shape(fixed)
    return trace(types)


def _guarded(value: Any) -> Any:
    """What is not a tensor is static, so torch must guard on its value."""
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return int(value) if isinstance(value, torch.SymInt) else float(value)
    return value
