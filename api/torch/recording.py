"""Calling compiled functions while `torch.compile` or `torch.export` records a model.

Importing this loads torch's compiler, which takes a second, so only recorded calls do.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard, TracingContext

from pullback.compiler.frontends.torch.metadata import dtype_of
from pullback.compiler.jit.arguments import Arguments
from pullback.compiler.jit.function import FUNCTIONS, Specialization, TracedFunction
from pullback.ir import Size, TensorType, named, trees
from pullback.ir.errors import ShapeError, TracingError


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_unseen(handle: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Hide pullback's own tracing from Dynamo."""
    run = torch.compiler.disable(FUNCTIONS[handle].run)  # type: ignore[no-untyped-call]
    return run(*trees.map_leaves(_guarded, (args, kwargs)))


def specialize(
    function: TracedFunction, given: Arguments, inputs: Sequence[torch.Tensor]
) -> Specialization:
    """Trace for tensors whose sizes may be torch's symbols.

    An export keeps those symbolic if the function allows it. `torch.compile` only guesses which
    sizes vary, so it compiles for each size of an axis that the function does not name.
    """
    symbols: dict[str, Size] = {}

    def size_of(size: int | torch.SymInt) -> Size:
        if isinstance(size, int):
            return size
        return symbols.setdefault(str(size), named(f"torch_size{len(symbols)}"))

    def type_of(x: torch.Tensor, label: str) -> TensorType:
        return TensorType(tuple(map(size_of, x.shape)), dtype_of(x, label))

    types = function.signature_of(given, inputs, type_of)
    if torch.compiler.is_exporting():
        with contextlib.suppress(TracingError, ShapeError):
            return function.trace(given, types)
    for label, x in zip(types, inputs, strict=True):
        # int() makes torch guard on the value.
        pairs = zip(types[label].shape, x.shape, strict=True)
        fixed = [int(actual) if size in symbols.values() else size for size, actual in pairs]
        types[label] = types[label].with_shape(fixed)
    found = function.trace(given, types)
    if found.guards is not None and (context := TracingContext.try_get()) is not None:
        # Dynamo does not see what the function reads from Python.
        def install(builder: Any, _: Guard) -> None:
            builder.add_python_lambda_leaf_guard_to_root(
                ["holds()"], [f"what {function.name} reads"], closure_vars={"holds": found.holds}
            )

        context.guards_context.dynamo_guards.add(Guard(GlobalStateSource(), install))
    return found


def _guarded(value: Any) -> Any:
    """What is not a tensor is static, so torch must guard on its value."""
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return int(value) if isinstance(value, torch.SymInt) else float(value)
    return value
