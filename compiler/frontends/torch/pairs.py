"""A complex tensor is held as it lies in memory: as real numbers, with a last axis of two.

    complex64[4, 5]   ->   float32[4, 5, 2]

Views, writes, autograd and optimizers thus treat it like any other. Only torch's fake tensors tell
which are complex, and by those an operator's arguments are taken apart and its results joined.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from pullback.compiler.frontends.torch.rules.complex import alone
from pullback.compiler.frontends.torch.rules.table import Rule
from pullback.ir import Tensor, TensorType
from pullback.ops.complex import Complex


def has_complex(examples: Any) -> bool:
    if isinstance(examples, list | tuple):
        return any(map(has_complex, examples))
    return isinstance(examples, complex) or _is_complex(examples)


def on_pairs(rule: Rule, examples: Sequence[Any], fake: Any) -> Rule:
    """A complex rule as an ordinary one, for arguments like those and a result like `fake`."""

    def apply(*given: Any) -> Any:
        *key, out = given[: len(given) - len(examples)]
        arguments = map(_unpacked, given[len(key) + 1 :], examples)
        return _packed(rule(*key, _unpacked(out, fake), *arguments), out, fake)

    return apply


def real_parts(value: Any, example: Any) -> Any:
    """For those who ask only about shapes."""
    return pytree.tree_map_only(Complex, lambda z: z.real, _unpacked(value, example))


def _is_complex(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.is_complex()


def _unpacked(value: Any, example: Any) -> Any:
    if isinstance(value, list | tuple) and isinstance(example, list | tuple):
        return list(map(_unpacked, value, example))
    if not _is_complex(example):
        return value
    if isinstance(value, TensorType):
        return value.with_shape(value.shape[:-1])
    return Complex.from_pairs(value)


def _packed(result: Any, out: Any, fake: Any) -> Tensor | list[Any]:
    """Between real and complex it converts as torch does."""
    if isinstance(fake, list | tuple):
        return list(map(_packed, result, out, fake))
    if _is_complex(fake):
        return (result if isinstance(result, Complex) else Complex.of(result, out.dtype)).pairs
    if not isinstance(result, Complex):
        return result  # type: ignore[no-any-return]
    return result.real | result.imag if out.dtype == bool else alone(result.real, result.imag)
