"""Calls that torch's tracer gets wrong, or cannot follow, where a size depends on data."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from pullback.compiler.frontends.torch.items import truncated
from pullback.compiler.frontends.torch.recording import patched


def with_signed_bases() -> AbstractContextManager[None]:
    """torch asserts that the base of any power is not negative, which `item() ** 2` need not be."""
    own: Any = torch.SymFloat.__pow__

    def power(base: Any, exponent: Any) -> Any:
        is_whole = isinstance(exponent, int | float) and float(exponent).is_integer()
        return base.__float_pow__(exponent) if is_whole else own(base, exponent)

    return patched(torch.SymFloat, "__pow__", power)


def _squeeze(input: torch.Tensor, dim: Any = None) -> torch.Tensor:
    """The tracer assumes that no count is 1. Here Python asks, so that this is checked."""
    axes = range(input.ndim) if dim is None else dim if isinstance(dim, list | tuple) else [dim]
    if not input.ndim or not any(free_unbacked_symbols(input.shape[axis]) for axis in axes):
        return input.squeeze() if dim is None else input.squeeze(dim)
    for axis in sorted((axis % input.ndim for axis in axes), reverse=True):
        input = input.select(axis, 0) if input.shape[axis] == 1 else input
    return input


def _getitem(x: torch.Tensor, key: Any) -> torch.Tensor:
    """Beside another index, the tracer loses a mask's count."""

    def spelled(index: Any) -> tuple[Any, ...]:
        is_mask = torch.is_tensor(index) and index.dtype == torch.bool and index.ndim
        return tuple(index.nonzero(as_tuple=True)) if is_mask else (index,)

    if type(key) is tuple and sum(torch.is_tensor(y) and y.ndim > 0 for y in key) > 1:
        key = sum(map(spelled, key), ())
    return x[key]


def _setitem(x: torch.Tensor, key: Any, value: Any) -> None:
    """The tracer does not compare a mask's lengths with the tensor's, and so misses their tie."""
    if torch.is_tensor(key) and key.dtype == torch.bool:
        for pair in zip(key.shape, x.shape, strict=False):
            if not free_unbacked_symbols(pair) and pair[0] != pair[1]:
                raise IndexError(f"the mask {list(key.shape)} does not fit {list(x.shape)}")
    x[key] = value


def _unbind(input: torch.Tensor, dim: int = 0) -> tuple[torch.Tensor, ...]:
    """A loop over a tensor comes here. The tracer forgets the count that Python has asked for."""
    if not input.ndim or not free_unbacked_symbols(input.shape[dim]):
        return input.unbind(dim)
    return tuple(input.select(dim, i) for i in range(input.shape[dim]))


def _int(x: torch.Tensor) -> int:
    """An integer can be assumed, where the float before it cannot."""
    return int(truncated(x) if isinstance(x, FakeTensor) and x.is_floating_point() else x)


DATA_CALLS: dict[object, Callable[..., Any]] = {
    torch.Tensor.__int__: _int,
    torch.Tensor.squeeze: _squeeze,
    torch.squeeze: _squeeze,
    torch.Tensor.unbind: _unbind,
    torch.unbind: _unbind,
    torch.Tensor.__getitem__: _getitem,
    torch.Tensor.__setitem__: _setitem,
}
