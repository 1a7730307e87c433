"""ONNX's own node tests, run through `pullback.onnx_backend`."""

import functools
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import pullback as pb


@functools.cache
def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases compute their own overflows
        return {case.name: case for case in load_model_tests(kind="node")}


def refusal_of(case, target):
    """None if the case passes, or why pullback refuses it. Anything else raises."""
    try:
        prepared = pb.onnx_backend.prepare(case.model, target=target)
        runs = [(prepared.run(list(map(_array, fed))), wanted) for fed, wanted in case.data_sets]
    except pb.UnsupportedError as error:
        return str(error)
    for got, wanted in runs:
        for y, expected in zip(got, map(_array, wanted), strict=True):
            assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
            if y.dtype.kind == "f":
                np.testing.assert_allclose(y, expected, rtol=case.rtol, atol=case.atol)
            else:
                np.testing.assert_array_equal(y, expected)
    return None


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
