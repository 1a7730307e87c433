"""Attention, and the fused layers that torch's transformers use when no gradient is needed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import rule
from pullback.ir import Tensor, TensorType
from pullback.ops.movement import repeat_each

# Of the fused layers' kinds of mask, this one is [batch, keys]. The others broadcast as they are.
_KEY_PADDING = 1


@rule("scaled_dot_product_attention")
def _attention(
    draws: Tensor,
    out: TensorType,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    rate: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    if grouped:
        key, value = (repeat_each(x, -3, query.shape[-3] // x.shape[-3]) for x in (key, value))
    return ops.attention(
        query, key, value, mask, causal=causal, scale=scale, dropout_rate=rate, random_key=draws
    )


@rule("_native_multi_head_attention")
def _multi_head(outs: Sequence[TensorType], *arguments: Any) -> list[Tensor | None]:
    *inputs, _, heads = arguments[:5]
    *layers, mask, wants_weights, averages, mask_kind = arguments[5:]
    y, weights = _attend(inputs, heads, layers, mask, mask_kind)
    return [y, (weights.mean(1) if averages else weights) if wants_weights else None]


@rule("_transformer_encoder_layer_fwd")
def _encoder_layer(out: TensorType, x: Tensor, _: int, heads: int, *arguments: Any) -> Tensor:
    layers, (uses_gelu, norm_first, eps) = arguments[:4], arguments[4:7]
    first_norm, second_norm, widen, narrow, masking = (
        arguments[i : i + 2] for i in range(7, 17, 2)
    )

    def attend(x: Tensor) -> Tensor:
        return _attend([x] * 3, heads, layers, *masking)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return ops.linear((ops.gelu if uses_gelu else ops.relu)(ops.linear(x, *widen)), *narrow)

    for block, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(ops.layer_norm(x, weight, bias, eps))
        else:
            x = ops.layer_norm(x + block(x), weight, bias, eps)
    return x


def _attend(
    inputs: Sequence[Tensor], heads: int, layers: Sequence[Tensor], mask: Tensor | None, kind: int
) -> tuple[Tensor, Tensor]:
    """The result, and the weights of each head."""
    weight, bias, *projection = layers
    batch, _, width = inputs[0].shape
    query, key, value = (
        ops.linear(x, w, b).reshape(batch, x.shape[1], heads, width // heads)
        for x, w, b in zip(
            inputs, weight.reshape(3, width, width), bias.reshape(3, width), strict=True
        )
    )
    scores = ops.einsum("blhe,bshe->bhls", query, key) / math.sqrt(int(width // heads))
    if mask is not None:
        hidden = (mask[:, None, None] if kind == _KEY_PADDING else mask).astype(bool)
        scores = ops.where(hidden, -math.inf, scores)
    weights = ops.softmax(scores)
    mixed = ops.einsum("bhls,bshe->blhe", weights, value).reshape(inputs[0].shape)
    return ops.linear(mixed, *projection), weights
