"""Reading and writing at positions that are data. An index out of range touches nothing.

With B the `batch` leading axes that both inputs share:

    table [*B, rows, *rest]    index [*B, *picks]    values [*B, *picks, *rest]
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pullback.ir.errors import DTypeError
from pullback.ir.graph import Cotangents, Primitive
from pullback.ir.sizes import Size
from pullback.ir.types import BOOL, TensorType

if TYPE_CHECKING:
    from pullback.ir.tensor import Tensor


@dataclass(frozen=True)
class Gather(Primitive):
    """(table, index) to values: `values[b, p, r] = table[b, index[b, p], r]`, or zero."""

    batch: int
    has_runs: bool = False
    """A hint that equal indices stand together, as sorted ones do."""

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        table, index = inputs
        _require_index(self, index, self.batch)
        if table.rank <= self.batch or table.shape[: self.batch] != index.shape[: self.batch]:
            self.refuse(f"a table of shape {[*index.shape[: self.batch], 'rows', ...]}", table)
        return table.with_shape(index.shape + table.shape[self.batch + 1 :])

    def pullback(self, grad: Tensor, result: Tensor, inputs: Sequence[Tensor]) -> Cotangents:
        table, index = inputs
        adjoint = ScatterAdd(self.batch, table.shape[self.batch], self.has_runs)
        return grad.apply(adjoint, index), None


@dataclass(frozen=True)
class Scatter(Primitive):
    """(values, index) to a fresh table, where the values that meet in a row are combined."""

    batch: int
    rows: Size

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        values, index = inputs
        _require_index(self, index, self.batch)
        if values.shape[: index.rank] != index.shape:
            self.refuse(f"values whose shape starts with {list(index.shape)}", values)
        if values.dtype == BOOL:
            self.refuse("numbers", values, DTypeError)
        rest = values.shape[index.rank :]
        return values.with_shape((*index.shape[: self.batch], self.rows, *rest))


@dataclass(frozen=True)
class ScatterAdd(Scatter):
    """`table[b, index[b, p], r] += values[b, p, r]`, starting from zeros."""

    has_runs: bool = False
    """The same hint as in `Gather`."""

    def pullback(self, grad: Tensor, result: Tensor, inputs: Sequence[Tensor]) -> Cotangents:
        return grad.apply(Gather(self.batch, self.has_runs), inputs[1]), None


@dataclass(frozen=True)
class ScatterMax(Scatter):
    """The greatest value in each place, as `Max` defines it: the lowest if there is none."""

    def pullback(self, grad: Tensor, result: Tensor, inputs: Sequence[Tensor]) -> Cotangents:
        # Ties share the gradient evenly.
        (values, index), back = inputs, Gather(self.batch)
        wins = (values == result.apply(back, index)) | values.map("isnan")
        ties = wins.astype(values.dtype).apply(ScatterAdd(self.batch, self.rows), index)
        return wins.select((grad / ties.map("maximum", 1)).apply(back, index), 0), None


@dataclass(frozen=True)
class Tally(Primitive):
    """A keyed exclusive scan: (values, index) to the sum of the earlier values of each one's index.

    That is `Σ values[b, k]` over the k < i with `index[b, k] = index[b, i]`, or zero for an index
    out of range. The values are integers, so any order of the sums gives the same bits.
    """

    rows: int

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        values, index = inputs
        _require_index(self, index, 1)
        if self.rows < 1:
            self.refuse("at least one row", self.rows)
        if values.shape != index.shape:
            self.refuse(f"values of shape {list(index.shape)}", values)
        if values.dtype.kind not in "iu":
            self.refuse("integers", values, DTypeError)
        return values


def _require_index(op: Primitive, index: TensorType, batch: int) -> None:
    if index.dtype.kind not in "iu":
        op.refuse("integer indices", index, DTypeError)
    if not 0 <= batch <= index.rank:
        op.refuse(f"an index with at least {batch} axes", index)
