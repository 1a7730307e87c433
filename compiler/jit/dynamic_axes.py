"""The `dynamic_axes` option: which axes of which arguments have named sizes.

{"x": {0: "batch"}, 1: {0: "batch"}}     by an argument's name or position
{"x": [0, 2]}                            unnamed: those equal in size share a name
[("batch", None), None, [0]]             one entry an argument; a name or None an axis
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from pullback.ir import Size, TensorType, named
from pullback.ir.errors import ArgumentError, OutOfRangeError

AxisNames: TypeAlias = Mapping[int, str] | Sequence[int] | Sequence[str | None] | None
DynamicAxes: TypeAlias = (
    Mapping[str, AxisNames]
    | Mapping[int, AxisNames]
    | Mapping[str | int, AxisNames]
    | Sequence[AxisNames]
)
Names: TypeAlias = "dict[str | int, dict[int, Size | None]]"


def parse(dynamic_axes: DynamicAxes | None) -> Names:
    """For each argument, the size of each of its dynamic axes, or None where it has no name."""
    if isinstance(dynamic_axes, Mapping):
        return {key: _parse_axes(key, axes) for key, axes in dynamic_axes.items()}
    if isinstance(dynamic_axes, list | tuple | None):
        return {key: _parse_axes(key, axes) for key, axes in enumerate(dynamic_axes or ())}
    raise ArgumentError(f"dynamic_axes: expected a dict or a list, got {dynamic_axes!r}")


def generalize(
    types: Mapping[str, TensorType], names: Names, arguments: Sequence[str], known: Collection[str]
) -> dict[str, TensorType]:
    """`types` with named sizes on the dynamic axes.

    Types are keyed by paths such as `batch.0`, and an entry for `batch` covers all below it.
    `arguments` are the names of this call's positional arguments, `known` all valid names.
    """
    shapes = {path: list(type.shape) for path, type in types.items()}
    unnamed: dict[Size, Size] = {}
    for key, axes in names.items():
        root = _root(key, arguments, {*known, *types})
        for path, type in types.items():
            if path != root and not path.startswith(f"{root}."):
                continue
            for axis, size in axes.items():
                if not -type.rank <= axis < type.rank:
                    raise OutOfRangeError(
                        f"dynamic_axes: axis {axis} is out of range for {path}, a {type}"
                    )
                if size is None:
                    size = unnamed.setdefault(type.shape[axis], named(f"size{len(unnamed)}"))
                shapes[path][axis] = size
    return {path: type.with_shape(shapes[path]) for path, type in types.items()}


def _root(key: str | int, arguments: Sequence[str], known: Collection[str]) -> str:
    if isinstance(key, int) and 0 <= key < len(arguments):
        return arguments[key]
    if isinstance(key, str) and any(f"{name}.".startswith(f"{key}.") for name in known):
        return key
    raise ArgumentError(
        f"dynamic_axes: expected an argument among {', '.join(sorted(known))} or a position "
        f"below {len(arguments)}, got {key!r}"
    )


def _parse_axes(key: str | int, axes: AxisNames) -> dict[int, Size | None]:
    if isinstance(axes, Mapping) and all(isinstance(axis, int) for axis in axes):
        return {axis: named(name) for axis, name in axes.items()}
    if isinstance(axes, list | tuple | None):
        items: Sequence[object] = axes or ()
        if all(isinstance(item, int | str | None) for item in items):
            by_number = {axis: None for axis in items if isinstance(axis, int)}
            by_name = {i: named(name) for i, name in enumerate(items) if isinstance(name, str)}
            return {**by_number, **by_name}
    raise ArgumentError(
        f"dynamic_axes: expected {{axis: name}} or a list of axes for {key!r}, got {axes!r}"
    )
