"""float16 and bfloat16 tensors. Kernels get them as float32, and results are rounded once."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from pullback.ir import trees
from pullback.ir.errors import DTypeError

_HALF_PRECISION = frozenset([torch.float16, torch.bfloat16])
_dtype = operator.attrgetter("dtype")


def are_among(tensors: Sequence[torch.Tensor]) -> bool:
    return not _HALF_PRECISION.isdisjoint(map(_dtype, tensors))


def widened(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [x.float() if x.dtype in _HALF_PRECISION else x for x in tensors]


def narrowed(results: Any, inputs: Sequence[torch.Tensor]) -> Any:
    """As torch promotes: results have half precision only if all float inputs have the same."""
    dtype, *others = {x.dtype for x in inputs if x.is_floating_point()}

    def narrow(y: Any) -> Any:
        return y.to(dtype) if isinstance(y, torch.Tensor) and y.dtype == torch.float32 else y

    return results if others else trees.map_leaves(narrow, results)


def as_a_product(user: str, result: torch.Tensor, *operands: torch.Tensor | None) -> torch.Tensor:
    """The result as torch types a convolution's: operands differ in dtype only under autocast."""
    device = result.device.type
    if torch.is_autocast_enabled(device) and result.dtype != torch.float64:
        return result.to(torch.get_autocast_dtype(device))
    for x in operands:
        if x is not None and x.dtype != result.dtype:
            got = " and ".join(str(x.dtype) for x in operands if x is not None)
            raise DTypeError(f"{user}: expected operands of one dtype, or autocast; got {got}")
    return result
