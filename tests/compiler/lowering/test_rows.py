"""Gathers move whole rows, laid out as the target wants them."""

import numpy as np
import pytest
from plans import plan_of

from pullback import ops
from pullback.ir import TensorType
from pullback.ir.kernels import Target


@pytest.mark.parametrize(("target", "row"), [(Target(), 4), (Target(short_row=1), 3)])
def test_a_short_row_is_padded_only_where_that_fills_vectors(target, row):
    def pick(planes, index):
        return ops.gather(planes.T, index).T

    plan = plan_of(pick, (3, 100), TensorType((500,), np.dtype("int64")), target=target)
    assert 100 * row in [x.count for x in plan.temporaries if x.name.startswith("rows")]
