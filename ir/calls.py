"""What the compiler and the runtime both know of a call: its assertions, shapes and errors."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.ir import primitives as p
from pullback.ir import sizes
from pullback.ir.errors import BranchError, OutOfMemoryError, PullbackError
from pullback.ir.types import TensorType


@dataclass(frozen=True)
class Assertion:
    """A check, and the type of the tensor that it checks."""

    check: p.Check
    checked: TensorType

    def error(self, position: int, value: Any, bound: Mapping[str, int]) -> PullbackError:
        index = [int(i) for i in np.unravel_index(position, concrete_shape(self.checked, bound))]
        where = f" at position {index}" if index else ""
        mentioned = [name for name in bound if name in re.findall(r"\w+", self.check.message)]
        given = " and ".join(f"{name} = {bound[name]}" for name in mentioned)
        given = given and f", with {given}"
        error = self.check.error(f"{self.check.message}, got {value}{where}{given}")
        if isinstance(error, BranchError):
            error.assumption, error.value = self.check.message, value
        return error


def out_of_memory(error: BaseException) -> OutOfMemoryError:
    """For numpy's error or torch's, which says how much was asked for."""
    if isinstance(error, OutOfMemoryError):
        return error
    cause = str(error).strip().partition("\n")[0]
    return OutOfMemoryError(f"expected tensors that fit in this machine's memory: {cause}")


def concrete_shape(type: TensorType, bound: Mapping[str, int]) -> tuple[int, ...]:
    return tuple([n if isinstance(n, int) else sizes.evaluate(n, bound) for n in type.shape])
