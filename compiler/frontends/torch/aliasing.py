"""torch's mutable, aliased tensors, over the IR's pure ones.

A `Storage` holds whichever IR tensor was last written to it. A `View` holds no value of its own:
reading applies its movement to the base, and writing puts the new cells back into the base.

    y = x[:, :2]; y *= 3; return x   ->   where(pad(ones), pad(3 * slice(x)), x)
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from pullback import ops
from pullback.compiler.frontends.refusals import Refusals
from pullback.compiler.transforms.autodiff import gradients
from pullback.ir import Tensor, placeholder
from pullback.ir.errors import UnsupportedError
from pullback.ops.pointwise import with_gradient_of

Alias: TypeAlias = "Storage | View"

next_stamp = itertools.count().__next__


@dataclass(eq=False)
class Storage:
    value: Tensor
    is_parameter: bool = False
    example: Any = None
    """The fake tensor that it was made for, which has eager's strides."""
    stamp: int = field(default_factory=next_stamp)
    """When it was made or last written."""
    is_detached = False

    @property
    def storage(self) -> Storage:
        return self

    @property
    def root(self) -> Storage:
        return self

    def read(self) -> Tensor:
        return self.value

    def write(self, value: Tensor) -> None:
        self.value, self.stamp = value, next_stamp()

    def relabel(self, value: Tensor) -> None:
        """The same cells with another gradient. No other alias notices."""
        self.value = value


class View:
    """`move(base)`, for a `move` that only picks and rearranges cells."""

    may_overlap = False
    history: Tensor | None = None
    """Of a root: what was last written through it with a gradient. Other writes leave that."""

    def __init__(self, base: Alias, move: Callable[[Tensor], Tensor], detaches: bool) -> None:
        self.storage: Storage = base.storage
        self.is_detached: bool = detaches or base.is_detached
        self._base, self._move, self._detaches = base, move, detaches
        self._seen: int | None = None
        self._value: Tensor

    @property
    def root(self) -> Alias:
        """What autograd takes it for a view of. `detach` makes a root of its own."""
        return self if self._detaches else self._base.root

    def read(self) -> Tensor:
        if self._seen != self.storage.stamp:
            moved = self._move(self._base.read())
            if self.history is not None:
                moved = with_gradient_of(ops.stop_gradient(moved), self.history)
            elif self._detaches:
                moved = ops.stop_gradient(moved)
            self.relabel(moved)
        return self._value

    def write(self, value: Tensor) -> None:
        if self.may_overlap:
            raise UnsupportedError("that writes through as_strided, or a view that repeats cells")
        base = self._base.read()
        written = self._put_back(value, base)
        if value.size != base.size:
            written = ops.where(self._put_back(ops.ones(value.shape), base) > 0, written, base)
        self._base.write(ops.stop_gradient(written) if self._detaches else written)
        self.relabel(value)

    def relabel(self, value: Tensor) -> None:
        self._seen, self._value = self.storage.stamp, value

    def _put_back(self, cells: Tensor, base: Tensor) -> Tensor:
        """The adjoint of a movement returns each cell to where it came from, among zeros."""
        source = placeholder("base", base.shape, cells.dtype if cells.type.is_float else "float64")
        if (moved := self._move(source)).node is source.node:
            return cells

        def spread(x: Tensor) -> Tensor:
            (y,) = gradients([moved], [x.astype(source.dtype)], [source])
            return y.astype(x.dtype)

        if cells.dtype != "int64":
            return spread(cells)
        # float64 holds only 53 of its bits.
        return spread(cells // 2**32) * 2**32 + spread(cells % 2**32)


class Reassigned:
    """The tensors whose `.data` was assigned to. Their views keep the old storage to the end."""

    def __init__(self) -> None:
        self._present: dict[Alias, tuple[Alias, str]] = {}
        """What each has become, and where."""

    @property
    def aliases(self) -> list[Alias]:
        return [x for x, _ in self._present.values()]

    def add(self, old: Alias, new: Alias, place: str) -> None:
        first = next((x for x, (y, _) in self._present.items() if y is old), old)
        self._present[first] = new, place

    def settle(self, inputs: Sequence[Any], results: Any, refusals: Refusals) -> Any:
        """Write to those among the inputs, all at once. The results stay what they were."""
        if not self._present or refusals.found:
            return results
        present = {x: self._present.get(x, (x, "")) for x in inputs if isinstance(x, Storage)}
        storages = [y.storage for y, _ in present.values()]
        for y, place in present.values():
            if place and storages.count(y.storage) > 1:
                refusals.add("assigning another tensor's memory to .data; clone() it", place)
        results = [Storage(y.read()) for y in results]
        for x, value in [(x, y.read()) for x, (y, place) in present.items() if place]:
            x.write(value)
        return results


def with_storages(aliases: Iterable[Alias]) -> list[Alias]:
    return list(dict.fromkeys(x for alias in aliases for x in (alias.storage, alias)))
