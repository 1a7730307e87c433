"""Operators on 16-bit floats compute in float32, and round each result once."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from pullback.ir import DType, Tensor, as_tensor, trees, types

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def in_float32(operator: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Results get the dtype that the float tensors promote to."""
    return _between_casts(
        operator, lambda given, _: functools.reduce(types.promote, _floats(given))
    )


def in_float32_like_input(operator: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Results get the first float tensor's dtype, as a norm's do whatever its weights have."""
    return _between_casts(operator, lambda given, _: _floats(given)[0])


def update_in_float32(update: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """From (parameter, gradient, *state) to (parameter, *state), which keep their dtypes."""
    return _between_casts(update, lambda given, i: given[i + 1 if i else 0].dtype)


def _between_casts(
    operator: Callable[Parameters, Result], dtype_of: Callable[[Sequence[Any], int], DType]
) -> Callable[Parameters, Result]:
    """`dtype_of` gets the arguments in the signature's order, and the number of a result."""
    names = inspect.signature(operator).parameters

    @functools.wraps(operator)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        given = [*args, *(kwargs[name] for name in names if name in kwargs)]
        if not any(map(types.is_half, _floats(given))):
            return operator(*args, **kwargs)
        args, kwargs = trees.map_leaves(_widened, (args, kwargs))
        leaves, structure = trees.flatten(operator(*args, **kwargs))
        results: Result = structure.build(
            y.astype(dtype_of(given, i)) if y is not None and y.dtype == types.FLOAT32 else y
            for i, y in enumerate(leaves)
        )
        return results

    return wrapper


def _floats(arguments: Sequence[Any]) -> list[DType]:
    return [x.dtype for x in trees.flatten(arguments)[0] if _is_float_tensor(x)]


def _is_float_tensor(x: Any) -> bool:
    return isinstance(x, Tensor | np.ndarray) and types.is_float(x.dtype)


def _widened(x: Any) -> Any:
    return as_tensor(x).widened() if _is_float_tensor(x) else x
