"""What every caller of a compiled stage does: bind the named sizes, and read the alarms."""

from __future__ import annotations

import array
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pullback.ir import limits, sizes
from pullback.ir import primitives as p
from pullback.ir.errors import OutOfMemoryError, PullbackError, ShapeError
from pullback.ir.sizes import Size
from pullback.ir.types import TensorType

_WORD = 8
_BLANK_REPORT = array.array("q", [0, 0])


@dataclass(frozen=True)
class Alarm:
    """A check, and the type of the tensor that it watches."""

    check: p.Check
    watched: TensorType

    def error(self, position: int, value: object, bound: Mapping[str, int]) -> PullbackError:
        index = [int(i) for i in np.unravel_index(position, concrete_shape(self.watched, bound))]
        where = f" at position {index}" if index else ""
        mentioned = [name for name in bound if name in re.findall(r"\w+", self.check.message)]
        given = "".join(f", with {name} = {bound[name]}" for name in mentioned)
        return self.check.error(f"{self.check.message}, got {value}{where}{given}")


def bind_sizes(
    names: Iterable[str], inputs: Sequence[tuple[str, TensorType, Sequence[int]]]
) -> dict[str, int]:
    """From each input's label, type and actual shape. Raises if the shapes do not fit."""
    found: dict[str, int] = {}
    for _, type, shape in inputs:
        for size, length in zip(type.shape, shape, strict=False):
            if not isinstance(size, int) and isinstance(atom := sizes.as_atom(size), sizes.Name):
                found.setdefault(atom.text, length)
    bound = {name: found.get(name, 0) for name in names}
    for label, type, shape in inputs:
        if tuple(shape) != concrete_shape(type, bound):
            named = {name.text for size in type.shape for name in sizes.names_in(size)}
            given = "".join(f", {name} = {found[name]}" for name in found if name in named)
            raise ShapeError(
                f"input {label}: expected shape {list(type.shape)}{given}, got {list(shape)}"
            )
    return bound


def largest_counts(types: Iterable[TensorType]) -> list[Size]:
    """Those numbers of elements that depend on named sizes, and that no other always exceeds."""
    shapes = dict.fromkeys(type.shape for type in types)
    largest: list[Size] = []
    for count in dict.fromkeys(map(sizes.product, shapes)):
        if not isinstance(count, int) and not any(sizes.at_most(count, x) for x in largest):
            largest = [*(x for x in largest if not sizes.at_most(x, count)), count]
    return largest


def require_counts(counts: Iterable[Size], bound: Mapping[str, int]) -> None:
    for count in counts:
        limits.ELEMENTS.require(sizes.evaluate(count, bound), f"a tensor at the sizes {bound}")


def out_of_memory(error: BaseException) -> OutOfMemoryError:
    """For numpy's error or torch's, which says how much was asked for."""
    if isinstance(error, OutOfMemoryError):
        return error
    cause = str(error).strip().partition("\n")[0]
    return OutOfMemoryError(f"expected tensors that fit in this machine's memory: {cause}")


def run_checked(
    run: Callable[[Sequence[int], Sequence[int]], None],
    alarms: Sequence[Alarm],
    addresses: Sequence[int],
    bound: Mapping[str, int],
) -> None:
    """Run a stage whose last results are the reports of `alarms`, and raise the first of those."""
    if not alarms:
        run(addresses, list(bound.values()))
        return
    # For each, a position and the value there. numpy would cost every call microseconds.
    reports = _BLANK_REPORT * len(alarms)
    start, count = reports.buffer_info()
    run([*addresses, *range(start, start + count * _WORD, _WORD)], list(bound.values()))
    for number in range(len(alarms)):
        if (position := reports[2 * number]) >= 0:
            alarm = alarms[number]
            (value,) = np.frombuffer(reports, alarm.watched.dtype, 1, (2 * number + 1) * _WORD)
            raise alarm.error(position, value, bound)


def concrete_shape(type: TensorType, bound: Mapping[str, int]) -> tuple[int, ...]:
    return tuple([n if isinstance(n, int) else sizes.evaluate(n, bound) for n in type.shape])
