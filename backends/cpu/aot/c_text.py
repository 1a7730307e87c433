"""Text and sizes as C. Whatever a user has named reaches C only through `literal`."""

from __future__ import annotations

import string
from collections.abc import Mapping

from pullback.ir import Size, sizes

# Without the question mark, which may start a trigraph.
_PLAIN = set(string.ascii_letters + string.digits + " _.,:;/()[]+-*=<>'")
_ESCAPED = [chr(byte) if chr(byte) in _PLAIN else f"\\{byte:03o}" for byte in range(256)]


def literal(content: str | bytes) -> str:
    data = content if isinstance(content, bytes) else content.encode(errors="backslashreplace")
    return '"' + "".join(map(_ESCAPED.__getitem__, data)) + '"'


def exactly(size: Size, values: Mapping[str, str]) -> str:
    """`values` has the C for each name. sizes.h defines the functions."""

    def show(atom: sizes.Atom) -> str:
        if isinstance(atom, sizes.Name):
            return values[atom.text]
        function = atom.kind if isinstance(atom, sizes.Extremum) else "floor_divide"
        return f"{function}({', '.join(exactly(part, values) for part in atom.parts)})"

    return sizes.render(size, show)


def at_most(size: Size, limits: Mapping[str, str]) -> str:
    """A double that `size` never exceeds while each name stays within its limit.

    A smaller batch may well need more memory: it can take another path through the strips.
    """

    def reach(size: Size, upwards: bool) -> str:
        """How far above 0 it can get, or else how far from 0."""
        terms = (
            " * ".join([f"{abs(scale)}.0", *map(reach_of, monomial)])
            for monomial, scale in sizes.terms_of(size).items()
            if not upwards or scale > 0 or any(atom.bounds[0] < 0 for atom in monomial)
        )
        return f"({' + '.join(terms) or '0.0'})"

    def reach_of(atom: sizes.Atom) -> str:
        if isinstance(atom, sizes.Name):
            return limits[atom.text]
        is_natural = atom.bounds[0] >= 0
        left, right = (reach(part, is_natural) for part in atom.parts)
        if isinstance(atom, sizes.Quotient):
            divisor = atom.divisor if isinstance(atom.divisor, int) else 1
            return f"({left} / {divisor} + {int(not is_natural)})"
        is_least = is_natural and isinstance(atom, sizes.Extremum) and atom.kind == "min"
        return f"{'fmin' if is_least else 'fmax'}({left}, {right})"

    return reach(size, upwards=True)
