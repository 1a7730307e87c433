"""An interface as JSON, and back. docs/file-format.md describes the result."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pullback.backends.runtime.interface import Interface, Port, Role, Span
from pullback.ir import Size, TensorType, errors, sizes, trees
from pullback.ir import primitives as p
from pullback.ir.calls import Assertion
from pullback.ir.types import DTYPES, as_dtype

_OPERATORS: Mapping[str, Callable[..., Size]] = {
    "+": lambda *terms: sizes.total(terms),
    "*": lambda *factors: _product(factors),
    "//": sizes.floor_divide,
    "min": sizes.minimum,
    "max": sizes.maximum,
}
_CONTAINERS = {kind.__name__: kind for kind in (tuple, list, dict)}
_ERRORS = {name: kind for name, kind in vars(errors).items() if isinstance(kind, type)}
_MOST_TERMS = 100

_TYPE = {
    "dtype": tuple(sorted({"bfloat16", *(x.name for x in DTYPES)})),
    "shape": [(int, str, list)],
}
INTERFACE = {
    "kind": ("function", "step"),
    "ports": [{"name": str, "role": str, **_TYPE, "layout": [int], "complex?": True}],
    "sizes": [[str, int, (int, None)]],
    "alarms": [{"message": str, "error": str, **_TYPE}],
    "positional": [str],
    "returns": (list, None),
    "constant_results": [[int, (str, None)]],
    "constant_arguments": {str: str},
    "state_dict": {str: str},
    "hyperparameters": [{str: str}],
    "privacy": ({"noise_multiplier": (float, int), "ledger?": (str, None)}, None),
    "counts?": list,
}
"""The form of what `decode_interface` takes."""


def encode_size(size: Size) -> Any:
    """A number, a name, or an operator followed by its operands: `["+", ["*", 4, "n"], 1]`."""
    if isinstance(size, int):
        return size
    match sizes.as_atom(size):
        case sizes.Name(text):
            return text
        case sizes.Quotient(dividend, divisor):
            return ["//", encode_size(dividend), encode_size(divisor)]
        case sizes.Extremum(kind, left, right):
            return [kind, encode_size(left), encode_size(right)]
    terms = [
        ["*", scale, *(encode_size(atom.size) for atom in monomial)] if monomial else scale
        for monomial, scale in size.terms.items()
    ]
    return ["+", *terms] if len(terms) > 1 else terms[0]


def decode_size(data: Any) -> Size:
    if isinstance(data, list):
        return _OPERATORS[data[0]](*map(decode_size, data[1:]))
    return data if type(data) is int else sizes.named(data)


def _product(factors: Sequence[Size]) -> Size:
    # Sizes are written multiplied out. A product of 40 sums would never finish.
    if (count := math.prod(len(sizes.terms_of(x)) or 1 for x in factors)) > _MOST_TERMS:
        raise ValueError(f"expected a product of at most {_MOST_TERMS} terms, got {count}")
    return sizes.product(factors)


def encode_interface(x: Interface) -> dict[str, Any]:
    return {
        "kind": x.kind,
        "ports": [
            {"name": port.name, "role": port.role, **_encode_type(port.type), "layout": port.layout}
            | ({"complex": True} if port.is_complex else {})
            for port in x.ports
        ],
        "sizes": [[name, span.least, span.most] for name, span in x.sizes.items()],
        "alarms": [
            {"message": a.check.message, "error": _public(a.check.error), **_encode_type(a.checked)}
            for a in x.assertions
        ],
        "positional": x.positional,
        "returns": _encode_structure(x.returns),
        "constant_results": list(x.constant_results.items()),
        "constant_arguments": x.constant_arguments,
        "state_dict": x.state_dict,
        "hyperparameters": x.hyperparameters,
        "privacy": x.privacy,
        "counts": list(map(encode_size, x.counts)),
    }


def decode_interface(data: Mapping[str, Any]) -> Interface:
    return Interface(
        data["kind"],
        [
            Port(x["name"], Role(x["role"]), _decode_type(x), tuple(x["layout"]), "complex" in x)
            for x in data["ports"]
        ],
        {name: Span(least, most) for name, least, most in data["sizes"]},
        [
            Assertion(p.Check(x["message"], _ERRORS[x["error"]]), _decode_type(x))
            for x in data["alarms"]
        ],
        data["positional"],
        _decode_structure(data["returns"]),
        dict(data["constant_results"]),
        data["constant_arguments"],
        data["state_dict"],
        data["hyperparameters"],
        data["privacy"],
        list(map(decode_size, data.get("counts", ()))),
    )


def _encode_type(type: TensorType) -> dict[str, Any]:
    return {"dtype": type.dtype.name, "shape": list(map(encode_size, type.shape))}


def _decode_type(data: Mapping[str, Any]) -> TensorType:
    return TensorType(tuple(map(decode_size, data["shape"])), as_dtype(data["dtype"]))


def _encode_structure(x: trees.Structure) -> Any:
    """A named tuple becomes a plain one."""
    if x.container is None:
        return None
    kind = next(name for name, base in _CONTAINERS.items() if issubclass(x.container, base))
    return [kind, x.keys, list(map(_encode_structure, x.children))]


def _decode_structure(data: Any) -> trees.Structure:
    if data is None:
        return trees.LEAF
    kind, keys, children = data
    if not all(type(key) in (int, str) for key in keys) or len(set(keys)) != len(children):
        raise ValueError(f"expected a key for each of {len(children)} results, got {keys!r:.80}")
    return trees.Structure(_CONTAINERS[kind], tuple(keys), tuple(map(_decode_structure, children)))


def _public(error: type) -> str:
    """The nearest class that is there wherever pullback is."""
    return next(base.__name__ for base in error.__mro__ if base.__module__ == errors.__name__)
