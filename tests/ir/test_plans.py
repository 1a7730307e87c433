"""The text form of plans, and the faults that their verifier finds."""

import dataclasses

import numpy as np
import pytest
from plans import assert_printed, plan_of

import pullback as pb
from pullback import ir
from pullback.ir import primitives as p
from pullback.ir.kernels import (
    Buffer,
    Contraction,
    Guard,
    MapReduce,
    Operand,
    Plan,
    Scatter,
    Store,
    scalars,
)
from pullback.ir.kernels.verify import verify_plan
from pullback.ir.sizes import Name
from pullback.ir.types import FLOAT32, INT64


def test_indices_from_data_and_named_sizes_are_printed():
    rows = ir.TensorType((ir.named("n"),), np.dtype("int64"))

    def gradient(table, rows):
        return pb.grad(lambda table: (table.apply(p.Gather(0), rows) * 2).sum())(table)

    plan = plan_of(gradient, (7, 40), rows)
    expected = """
    map i1 < 40, picked < 7 {
      scatter_add#2[i1 + 40*picked] = 0.0
    }
    scatter i1 < 40 colliding i0 < n {
      v0 = rows#1[i0]
      scatter_add#2[i1 + 40*v0] += 2.0 if v0 >= 0 and -v0 + 6 >= 0
    }
    """
    assert_printed(plan, expected)


ROW, COLUMN = Name("%row", 4), Name("%column", 4)
X, Y, TABLE, TEMPORARY = (Buffer(name, FLOAT32, 16) for name in ("x", "y", "table", "t"))
HERE, MIRRORED = 4 * ROW.size + COLUMN.size, 4 * COLUMN.size + ROW.size
PRODUCT = scalars.Product(FLOAT32)


def mapping(buffer, value):
    return MapReduce((ROW, COLUMN), (Store(buffer, HERE, value),))


def product_of(source):
    operand = Operand(scalars.load(source, HERE))
    return Contraction((ROW,), (Store(Y, ROW.size, PRODUCT),), (COLUMN,), operand, operand)


def sums(*axes):
    stores = (Store(Y, axis.size, scalars.load(X, HERE), "add") for axis in axes)
    return MapReduce((ROW, COLUMN), tuple(stores))


def plan_with(*steps):
    return Plan((X, Y), {TABLE: np.zeros(16, "f")}, steps, {})


def test_sound_kernels_pass():
    in_place = mapping(X, scalars.apply("exp", scalars.load(X, HERE)))
    assert verify_plan(plan_with(in_place, product_of(X), sums(ROW))) is None


FAULTS = {
    "t is read before it is written": mapping(Y, scalars.load(TEMPORARY, HERE)),
    "t is read before": Scatter((ROW,), (Store(TEMPORARY, 0, PRODUCT, "add"),), (ROW,)),
    "the constant table is written": mapping(TABLE, scalars.load(X, HERE)),
    "x is written while other points may read it": mapping(X, scalars.load(X, MIRRORED)),
    "y is written while other points may read it": product_of(Y),
    "%column is neither an axis here": dataclasses.replace(sums(ROW), axes=(ROW,)),
    "n is neither an axis here nor a size": mapping(Y, scalars.load(X, ir.named("n"))),
    "two axes have one name": dataclasses.replace(sums(ROW), axes=(ROW, COLUMN, Name("%row", 2))),
    "two stores reduce over different axes": sums(ROW, COLUMN),
    "y holds float32, but gets int64": mapping(Y, scalars.literal(1, INT64)),
    "the product is used outside": mapping(Y, PRODUCT),
    "a guard reads something other": Guard([X]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_with_its_step(fault):
    with pytest.raises(pb.VerificationError, match=f"in step 2 of the plan: {fault}"):
        verify_plan(plan_with(sums(ROW), FAULTS[fault]))
