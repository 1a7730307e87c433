"""Scaled dot-product attention, with torch's semantics."""

from __future__ import annotations

import math

from pullback.ir import Composite, Operand, Tensor, as_tensor, iota
from pullback.ir.errors import ArgumentError, ShapeError
from pullback.ir.types import BOOL
from pullback.ops.halves import in_float32_like_input
from pullback.ops.pointwise import exp, where
from pullback.ops.random import dropout
from pullback.ops.reduction import softmax_cotangent

__all__ = ["attention"]


@in_float32_like_input
def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None = None,
    *,
    causal: bool = False,
    scale: Operand | None = None,
    dropout_rate: float = 0.0,
    random_key: Operand | None = None,
) -> Tensor:
    """`softmax(query @ keyᵀ · scale) @ value`, where the scale defaults to 1 / √E.

    query `[…, L, E]`, key `[…, S, E]` and value `[…, S, V]` give `[…, L, V]`. A bool mask says
    where a query may look, and any other is added to the scores. A query that may look nowhere
    gives zeros.
    """
    query, key, value = as_tensor(query), as_tensor(key), as_tensor(value)
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise ShapeError(
            "attention: expected [..., L, E], [..., S, E] and [..., S, V], "
            f"got {query.type}, {key.type} and {value.type}"
        )
    if scale is None:
        scale = as_tensor(query.shape[-1], query.dtype) ** -0.5
    scores = (query @ key.transpose(range(key.ndim - 2), -1, -2)) * as_tensor(scale, query.dtype)
    if causal:
        scores = where(iota(scores.shape[-2])[:, None] >= iota(scores.shape[-1]), scores, -math.inf)
    if mask is not None:
        mask = as_tensor(mask)
        bias = where(mask, 0.0, -math.inf) if mask.dtype == BOOL else mask
        scores = scores + bias.astype(scores.dtype)
    weights = masked_softmax(scores)
    if dropout_rate:
        if random_key is None:
            raise ArgumentError(f"attention: expected a random_key for a rate of {dropout_rate}")
        weights = dropout(weights, random_key, dropout_rate)
    return weights @ value


@Composite
def masked_softmax(scores: Tensor) -> Tensor:
    """Along the last axis. A row of −∞ gives zeros."""
    peak = scores.max(-1, keepdims=True)
    weights = exp(scores - where(peak == -math.inf, 0, peak))
    total = weights.sum(-1, keepdims=True)
    return weights * where(total == 0, 0, 1 / total)


@masked_softmax.backward
def _from_the_result(grad: Tensor, scores: Tensor) -> Tensor:
    return softmax_cotangent(grad, masked_softmax(scores))
