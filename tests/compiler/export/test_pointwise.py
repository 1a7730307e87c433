"""Every scalar function and cast, in every dtype, against the reference backend."""

import numpy as np
import pytest
from onnx_running import assert_matches_reference, exported, random_array, traced

from pullback import ops
from pullback.compiler.driver import compile_graph
from pullback.compiler.transforms.autodiff import gradients
from pullback.ir import named
from pullback.ir import primitives as p
from pullback.ir.types import DTYPES, is_float


def awkward_values(dtype):
    if dtype.kind == "f":
        finite = [0, 1e-30, 1e-9, 1e-4, 0.3, 0.5, 0.999, 1, 1.5, 2, 2.5, 3, 5.5, 7, 30]
        return np.array([*finite, *(-x for x in finite), np.inf, -np.inf, np.nan], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    values = [low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, 2**31, 2**32 - 1, high - 1, high]
    return np.array([value for value in values if low <= value <= high], dtype)


@pytest.mark.parametrize("function", p.SCALAR_FUNCTIONS)
def test_scalar_function_on_every_pair_of_awkward_values(function):
    definition = p.SCALAR_FUNCTIONS[function]
    for dtype in (dtype for dtype in DTYPES if dtype.kind in definition.accepts):
        arrays = np.meshgrid(*[awkward_values(dtype)] * min(definition.arity, 2))
        if function == "select":
            arrays = [random_array(*arrays[0].shape, dtype=bool), *arrays]
        graph = traced(lambda x, *rest: x.apply(p.Elementwise(function), *rest), *arrays)
        (got,) = exported(graph)(*arrays).values()
        (expected,) = compile_graph(graph, "reference")(*arrays)
        assert got.dtype == expected.dtype
        if got.dtype.kind == "f":
            # Element by element, so that small results keep their digits too.
            limits = np.finfo(dtype)
            np.testing.assert_allclose(got, expected, rtol=32 * limits.eps, atol=limits.tiny)
        else:
            np.testing.assert_array_equal(got, expected, err_msg=str(dtype))


@pytest.mark.parametrize("function", ["erf", "expm1", "log1p", "sigmoid"])
def test_functions_that_are_spelled_out_keep_float64_precision(function):
    x = np.linspace(-0.99 if function == "log1p" else -8, 8, 2001)
    graph = traced(lambda x: x.map(function), x)
    (expected,) = compile_graph(graph, "reference")(x)
    np.testing.assert_allclose(exported(graph)(x)["y0"], expected, rtol=1e-14)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts(source):
    x = np.array([0, 0.75, 1, 2.5, 100]).astype(source)
    if not is_float(source):
        x = np.concatenate([x, awkward_values(source)])
    assert_matches_reference(lambda x: [x.astype(dtype) for dtype in DTYPES], x)


def test_a_round_trip_through_a_narrower_dtype_still_loses_what_it_should():
    x = np.array([-2.7, 0.1, 0.0, 300.9])
    assert_matches_reference(
        lambda x: [x.astype(via).astype("float64") for via in ("float32", "int32", "bool")], x
    )
    assert_matches_reference(lambda x: (x * x + x) // 3 < x, random_array(50, dtype="int8"))


def test_a_relu_stops_even_a_gradient_that_is_not_finite():
    x, grad = np.meshgrid(*[awkward_values(np.dtype("float32"))] * 2)
    assert_matches_reference(lambda x, grad: gradients([ops.relu(x)], [grad], [x]), x, grad)


def test_broadcasting_is_left_to_onnx():
    x, row, column = random_array(4, 3), random_array(3), random_array(4, 1)
    file = assert_matches_reference(
        lambda x, row, column: ops.where(x > row, 2 * x + column, ops.exp(row)),
        x,
        row,
        column,
        shapes=[(named("n"), 3), (3,), (named("n"), 1)],
    )
    assert file.operators == {"Less": 1, "Mul": 1, "Add": 1, "Exp": 1, "Where": 1}


def test_a_result_larger_than_all_of_its_operands_is_expanded_once():
    file = assert_matches_reference(
        lambda x: ops.exp(ops.broadcast_to(x, (2, 4, 3))) + 1, random_array(4, 1)
    )
    assert file.operators["Expand"] == 1
