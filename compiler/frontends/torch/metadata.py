"""The element type and the layout of a live torch tensor, in the IR's terms."""

from __future__ import annotations

from typing import Any

import torch

from pullback.backends.runtime import strides
from pullback.ir import Array, DType, Layout, types
from pullback.ir.errors import DTypeError, UnsupportedError
from pullback.ir.stage import row_major

TORCH_DTYPES: dict[DType, torch.dtype] = {d: getattr(torch, d.name) for d in types.DTYPES}
_DTYPES: dict[torch.dtype, DType] = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
HALVES = torch.float16, torch.bfloat16


def dtype_of(tensor: torch.Tensor, label: str) -> DType:
    """The element type. Raises for a tensor that no kernel can read."""
    if tensor.is_meta:
        raise UnsupportedError(f"{label}: expected a tensor with data, got one on meta")
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise UnsupportedError(f"{label}: expected a strided tensor, got a {kind} one")
    if tensor.dtype not in _DTYPES:
        expected = ", ".join(map(str, types.DTYPES))
        raise DTypeError(f"{label}: expected a dtype among {expected}; got {tensor.dtype}")
    return _DTYPES[tensor.dtype]


def is_half(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype in HALVES


def widened(x: Any) -> Any:
    """A 16-bit tensor in float32, and anything else as it is."""
    return x.float() if is_half(x) else x


def as_pairs(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor as kernels and files have it: real, with a last axis of two."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def array_of(tensor: torch.Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:  # torch does not know numpy's.
        return (
            tensor.detach().resolve_neg().view(torch.int16).numpy(force=True).view(types.BFLOAT16)
        )
    return as_pairs(tensor).numpy(force=True)


def tensor_of(array: Array) -> torch.Tensor:
    """On the array's memory."""
    if array.dtype == types.BFLOAT16:
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def layout_of(tensor: torch.Tensor) -> Layout:
    # torch calls every empty tensor contiguous, whatever its strides.
    if tensor.is_contiguous() and tensor.numel():
        return row_major(tensor.ndim)
    return strides.layout_of(tensor.shape, tensor.stride())
