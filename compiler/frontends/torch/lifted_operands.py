"""Giving torch's functions a tensor in place of a lifted number, where that means the same.

Any other function gets the number's value, and the trace holds for that value only.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

from pullback.compiler.frontends.torch.metadata import HALVES, is_half, widened
from pullback.compiler.jit.python.lifted import Lifted, fixed, lifting, value_of
from pullback.compiler.jit.python.places import is_a, is_number

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "pow")
_ARITHMETIC = {
    *(side + name for name in _OPERATORS for side in ("", "r", "i")),
    *("true_divide", "multiply", "divide", "subtract", "lerp"),
}
ELEMENTWISE = {
    *_ARITHMETIC,
    *("lt", "le", "gt", "ge", "eq", "ne"),
    *("clamp", "clip", "clamp_min", "clamp_max", "where", "masked_fill", "fill"),
}
"""Each takes a tensor of no axes wherever it takes a number. Names are without underscores."""


InputOf = Callable[[Lifted, torch.dtype], torch.Tensor]


def call_lifted(func: Any, args: Sequence[Any], kwargs: dict[str, Any], input_of: InputOf) -> Any:
    """`func(*args, **kwargs)`, where some of the arguments are lifted."""
    name = getattr(func, "__name__", "").strip("_")

    def again(func: Any, *args: Any, **kwargs: Any) -> Any:
        return call_lifted(func, args, kwargs, input_of)

    if name in ("add", "sub") and "alpha" in kwargs and len(args) == 2:
        scaled = again(torch.mul, widened(args[1]), kwargs.pop("alpha"))
        return _rounded(again(func, args[0], scaled, **kwargs), func, args, kwargs)
    if name in ELEMENTWISE and any(map(torch.is_tensor, args)):
        return _elementwise(func, args, kwargs, input_of, name in _ARITHMETIC)
    if name in ("tensor", "as_tensor", "new_tensor") and _are_numbers(args[-1]):
        return _from_numbers(args, kwargs, input_of)
    if name in ("full", "full_like", "new_full") and type(args[-1]) is Lifted:
        one = fixed(lifting(type)(args[-1]))(1)
        ones = again(func, *args[:-1], one, **kwargs)
        return again(torch.mul, ones, args[-1]).to(ones.dtype)
    p: Any = kwargs.get("p")
    if func is F.dropout and is_a(p, Lifted) and not kwargs["inplace"]:
        if not kwargs["training"]:
            return args[0]
        if 0 <= p < 1:
            is_kept = again(torch.ge, torch.rand_like(widened(args[0])), p)
            return again(torch.div, args[0] * is_kept, 1 - p)
    share: Any = kwargs.get("label_smoothing")
    if func is F.cross_entropy and is_a(share, Lifted) and 0 < share <= 1:
        hard, flat = (again(func, *args, **kwargs | {"label_smoothing": x}) for x in (0.0, 1.0))
        return again(torch.mul, hard, 1 - share) + again(torch.mul, flat, share)
    args, kwargs = pytree.tree_map(_plain, (args, kwargs))
    return func(*args, **kwargs)


def _plain(x: Any) -> Any:
    return slice(*map(fixed, (x.start, x.stop, x.step))) if type(x) is slice else fixed(x)


def _rounded(result: Any, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """To the dtype that the call has with plain numbers. Autocast has a say, so torch is asked."""
    given = *args, *kwargs.values()
    if is_half(result) or not any(map(is_half, given)) or any(result is x for x in given):
        return result
    args, kwargs = pytree.tree_map(lambda x: 1 if type(x) is Lifted else x, (args, kwargs))
    return result.to(func(*args, **kwargs).dtype)


def _elementwise(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], input_of: InputOf, is_arithmetic: bool
) -> Any:
    """In arithmetic, a number keeps float32 beside 16-bit tensors. Elsewhere it has their dtype."""
    tensors = [x for x in (*args, *kwargs.values()) if torch.is_tensor(x)]
    floats = [x.dtype.to_real() for x in tensors if x.is_floating_point() or x.is_complex()]
    is_mixed = Lifted in map(type, (*args, *kwargs.values()))

    def operand(x: Any) -> Any:
        if type(x) is Lifted and is_number(value_of(x)):
            is_float = floats or fixed(lifting(isinstance)(x, (float, np.floating)))
            dtype = floats[0] if floats else torch.get_default_dtype() if is_float else torch.int64
            dtype = torch.float32 if is_arithmetic and dtype in HALVES else dtype
            return input_of(x, dtype).to(tensors[0].device)
        # Its bounds are both tensors or both numbers.
        is_bound = is_mixed and is_number(x) and func.__name__.startswith(("clamp", "clip"))
        return tensors[0].new_full((), x) if is_bound else fixed(x)

    result = func(*map(operand, args), **{name: operand(x) for name, x in kwargs.items()})
    return _rounded(result, func, args, kwargs) if is_arithmetic else result


def _are_numbers(data: Any) -> bool:
    return all(type(x) is Lifted or is_number(x) for x in pytree.tree_leaves(data))


def _from_numbers(args: Sequence[Any], kwargs: dict[str, Any], input_of: InputOf) -> torch.Tensor:
    leaves, structure = pytree.tree_flatten(args[-1])

    def array(*values: Any) -> Any:
        return np.array(pytree.tree_unflatten(values, structure))

    def dtype_of(*values: Any) -> torch.dtype:
        """As torch infers it, where only numpy's numbers have a width of their own."""
        own: torch.dtype = getattr(torch, array(*values).dtype.name)
        if own.to_real() != torch.float64 or any(hasattr(x, "dtype") for x in values):
            return own
        return (
            torch.get_default_dtype().to_complex() if own.is_complex else torch.get_default_dtype()
        )

    dtype, device = kwargs.get("dtype"), kwargs.get("device")
    if len(args) == 2:
        dtype, device = dtype or args[0].dtype, device or args[0].device
    dtype = dtype or fixed(lifting(dtype_of)(*leaves))
    return input_of(lifting(array)(*leaves), dtype).to(device or torch.get_default_device())
