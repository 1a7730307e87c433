"""The dtypes of the layers' results, for float16 and bfloat16 tensors and under autocast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pullback.ir.errors import DTypeError

_HALF_PRECISION = frozenset([torch.float16, torch.bfloat16])


def are_among(tensors: Sequence[torch.Tensor]) -> bool:
    return any(x.dtype in _HALF_PRECISION for x in tensors)


def widened(x: Any) -> Any:
    return x.float() if x is not None and x.dtype in _HALF_PRECISION else x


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
