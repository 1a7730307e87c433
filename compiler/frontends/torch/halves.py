"""Operators on float16 and bfloat16, as eager torch computes them: widen, and round once.

    gelu(x)   ->   bfloat16(gelu(float32(x)))

So a rule meets these types only if it is listed here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pullback.compiler.frontends.torch.rules.table import Rule
from pullback.compiler.transforms.narrow_products import with_narrow_products
from pullback.ir import DType, Tensor, TensorType, trees, types
from pullback.ir.errors import DTypeError


def _overloads(text: str) -> set[str]:
    return {name if "::" in name else f"aten::{name}" for name in text.split()}


PRODUCTS = _overloads(
    "linear bilinear matmul mm bmm mv dot vdot addmm baddbmm addmv addbmm convolution "
    "conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding "
    "conv_transpose1d conv_transpose2d.input conv_transpose3d.input"
)
"""Eager torch refuses mixed dtypes in these, though its tracer lets some pass."""

_WITH_INNER_PRODUCTS = _overloads(
    "scaled_dot_product_attention _native_multi_head_attention _transformer_encoder_layer_fwd "
    "pullback::recurrent lstm.input gru.input rnn_tanh.input rnn_relu.input "
    "torchvision::deform_conv2d"
)
_AS_THEY_ARE = _overloads(
    # These only move elements.
    "clone _to_copy lift_fresh_copy copy _unsafe_view unsafe_split.Tensor unsafe_split_with_sizes "
    "narrow_copy cat stack flip roll repeat tril triu pad constant_pad_nd im2col pixel_shuffle "
    "pixel_unshuffle channel_shuffle slice_scatter select_scatter where.self masked_fill.Scalar "
    "masked_fill.Tensor embedding index_select gather take index.Tensor masked_select "
    # What these do depends on the dtype.
    "nan_to_num rand rand_like uniform searchsorted.Tensor searchsorted.Scalar "
    "isin.Tensor_Scalar isin.Scalar_Tensor _softmax softmax.int "
    # These hold a graph, or tell a node by its identity.
    "pullback::call pullback::scan pullback::turn pullback::variable pullback::member "
    "pullback::vjp pullback::jvp pullback::vmap"
)
# A comparison rounds a number to the tensor's dtype.
_AS_THEY_ARE |= {
    f"aten::{name}.{kind}"
    for name in ("eq", "ne", "lt", "le", "gt", "ge")
    for kind in ("Tensor", "Scalar")
}


def in_float32(name: str, rule: Rule, is_autocast: bool) -> Rule:
    """The rule of that operator, for arguments of any dtype. Its results are yet to be rounded.

    It `is_autocast` in a block of a saved program, which leaves autocast's casts unsaid.
    """
    if name in _AS_THEY_ARE:
        return rule

    def apply(*arguments: Any) -> Any:
        leaves, _ = trees.flatten(arguments)
        if not any(isinstance(x, Tensor | TensorType) and types.is_half(x.dtype) for x in leaves):
            return rule(*arguments)
        dtypes = dict.fromkeys(x.dtype for x in leaves if isinstance(x, Tensor) and x.type.is_float)
        if name in PRODUCTS and is_autocast:
            arguments = _cast(arguments, lambda _: arguments[0].dtype)
        elif name in PRODUCTS and len(dtypes) > 1:
            got = " and ".join(map(str, dtypes))
            raise DTypeError(f"{name.removeprefix('aten::')}: expected one dtype, got {got}")
        arguments = _cast(arguments, types.widened)
        narrow = next(filter(types.is_half, dtypes), None)
        if name in _WITH_INNER_PRODUCTS and narrow is not None:
            return with_narrow_products(rule, arguments, narrow)
        return rule(*arguments)

    return apply


def _cast(arguments: Any, dtype_for: Callable[[DType], DType]) -> Any:
    def cast(x: Any) -> Any:
        if isinstance(x, TensorType):
            return TensorType(x.shape, dtype_for(x.dtype))
        return x.astype(dtype_for(x.dtype)) if isinstance(x, Tensor) else x

    return trees.map_leaves(cast, arguments)
