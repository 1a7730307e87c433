"""The conformance suite on each built-in backend that runs without a GPU."""

import numpy as np
import pytest
from differences import program_for
from marks import slowly

from pullback.conformance import CHECKS
from pullback.conformance.primitives import STRUCTURE_CASES

on_every_target = pytest.mark.parametrize("target", ["cpu", "cuda-sim:check"])
WIDE_OPERATORS = [x for x in CHECKS if x.startswith("operator/") and x.endswith("/float64")]


@on_every_target
@pytest.mark.parametrize(
    "name", [*(x for x in CHECKS if x not in WIDE_OPERATORS), *slowly(*WIDE_OPERATORS)]
)
def test_conformance(name, target):
    CHECKS[name](target)


@pytest.mark.parametrize("name", [name for name in CHECKS if name.startswith("call/")])
def test_the_reference_keeps_the_contract(name):
    CHECKS[name]("reference")


@on_every_target
@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8"])
def test_the_maximum_of_nothing_is_the_lowest_value(dtype, target):
    (case,) = (case for case in STRUCTURE_CASES if case.name == "max-inner")
    program = program_for(lambda x: x.max(0), case.types(dtype), target)
    lowest = -np.inf if dtype == "float32" else np.iinfo(dtype).min
    np.testing.assert_array_equal(program(*case.draw(dtype, 0))[0], np.full(37, lowest))
