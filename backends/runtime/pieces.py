"""Stages that Python drives, for a backend that has no loops or no calls of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

from pullback.backends.contract import Executable, StoredCode, allocate_on_host
from pullback.backends.runtime.encoding import decode_size, encode_size
from pullback.backends.runtime.restoring import restored_parts, stored_parts
from pullback.ir import Size, sizes

Allocate: TypeAlias = Callable[[int], tuple[int, object]]


@dataclass(frozen=True, eq=False)
class Pipeline(Executable):
    """Pieces that run one after another."""

    pieces: Sequence[Executable]
    arguments: Sequence[Sequence[int]]
    """For each piece, positions among the stage's addresses and then the tensors between pieces."""
    names: Sequence[str]
    lengths: Sequence[Size]
    """The bytes of those tensors."""
    allocate: Allocate = allocate_on_host

    def run(self, addresses: Sequence[int], values: Sequence[int]) -> None:
        bound = dict(zip(self.names, values, strict=True))
        memory = list(map(self.allocate, _evaluated(self.lengths, bound)))
        places = [*addresses, *(address for address, _ in memory)]
        for piece, positions in zip(self.pieces, self.arguments, strict=True):
            piece.run([places[i] for i in positions], values)

    def refresh(self) -> None:
        for piece in self.pieces:
            piece.refresh()

    def explain(self) -> str:
        return "\n\n".join(f"piece {i}:\n{x.explain()}" for i, x in enumerate(self.pieces, 1))

    def stored(self) -> StoredCode:
        lengths = list(map(encode_size, self.lengths))
        details = {"arguments": self.arguments, "sizes": self.names, "lengths": lengths}
        return stored_parts("pieces", self.pieces, details)

    @classmethod
    def restored(cls, code: StoredCode) -> Self:
        details = code.details
        lengths = list(map(decode_size, details["lengths"]))
        return cls(restored_parts(code), details["arguments"], details["sizes"], lengths)


@dataclass(frozen=True, eq=False)
class SteppedLoop(Executable):
    """It takes the loop's inputs and then all of its results, each of them row-major."""

    bodies: Sequence[Executable]
    """A step and, if there may be none, a copy of the carries."""
    length: Size
    reverse: bool
    names: Sequence[str]
    lengths: Sequence[Sequence[Size]]
    """The bytes of each carry, of each x of a step, and of each y."""
    allocate: Allocate = allocate_on_host

    def run(self, addresses: Sequence[int], values: Sequence[int]) -> None:
        bound, (step, *copies) = dict(zip(self.names, values, strict=True)), self.bodies
        carry_bytes, x_bytes, y_bytes = (_evaluated(x, bound) for x in self.lengths)
        count, length = len(carry_bytes), sizes.evaluate(self.length, bound)
        sliced, given = count + len(x_bytes), len(addresses) - count - len(y_bytes)
        carries, xs, invariants = (
            addresses[:count],
            addresses[count:sliced],
            addresses[sliced:given],
        )
        last, ys = addresses[given : given + count], addresses[given + count :]
        if length == 0 and copies:
            copies[0].run([*carries, *last], values)
        spare = list(map(self.allocate, carry_bytes))
        for done in range(length):
            at = length - 1 - done if self.reverse else done
            slices = [start + at * n for start, n in zip(xs, x_bytes, strict=True)]
            rows = [start + at * n for start, n in zip(ys, y_bytes, strict=True)]
            # Two places take turns, in such a way that the last step writes the results.
            nexts = last if (length - done) % 2 else [address for address, _ in spare]
            step.run([*carries, *slices, *invariants, *nexts, *rows], values)
            carries = nexts

    def explain(self) -> str:
        return f"{self.length} times, from Python:\n{self.bodies[0].explain()}"

    def stored(self) -> StoredCode:
        details = {
            "length": encode_size(self.length),
            "reverse": self.reverse,
            "sizes": self.names,
            "lengths": [list(map(encode_size, x)) for x in self.lengths],
        }
        return stored_parts("loop", self.bodies, details)

    @classmethod
    def restored(cls, code: StoredCode) -> Self:
        details = code.details
        length = decode_size(details["length"])
        lengths = [list(map(decode_size, x)) for x in details["lengths"]]
        return cls(restored_parts(code), length, details["reverse"], details["sizes"], lengths)


def _evaluated(lengths: Sequence[Size], bound: Mapping[str, int]) -> list[int]:
    return [sizes.evaluate(length, bound) for length in lengths]
