"""The dtypes of the layers' results, for float16 and bfloat16 tensors and under autocast."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pullback.compiler.frontends.torch.metadata import is_half
from pullback.ir.errors import DTypeError


def are_among(tensors: Sequence[torch.Tensor]) -> bool:
    return any(map(is_half, tensors))


def product_dtype(user: str, *operands: torch.Tensor | None) -> torch.dtype | None:
    """Of the result, if it has 16 bits. Operands may differ in dtype only under autocast."""
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    if torch.is_autocast_enabled(device := tensors[0].device.type):
        is_cast = all(x.is_floating_point() and x.dtype != torch.float64 for x in tensors)
        if is_cast:
            return torch.get_autocast_dtype(device)
    if not are_among(tensors):
        return None
    if any(x.dtype != tensors[0].dtype for x in tensors):
        got = " and ".join(str(x.dtype) for x in tensors)
        raise DTypeError(f"{user}: expected operands of one dtype, or autocast; got {got}")
    return tensors[0].dtype
