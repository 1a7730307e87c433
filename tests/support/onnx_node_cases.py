"""ONNX's own node tests, run through `pullback.onnx_backend`."""

import functools
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import pullback as pb
from pullback.ir.types import BFLOAT16


@functools.cache
def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases compute their own overflows
        cases = {case.name: case for case in load_model_tests(kind="node")}
    # These take their results from numpy's float32 FFT, which has 1.9e-7 where 0 is exact.
    for name in cases.keys() & {"test_dft_inverse", "test_dft_inverse_opset19"}:
        ((fed, _),) = cases[name].data_sets
        exact = np.fft.ifft(_array(fed[0]).astype("float64") @ [1, 1j], axis=1)
        cases[name].data_sets = [(fed, [np.stack([exact.real, exact.imag], -1).astype("float32")])]
    return cases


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
            if y.dtype == BFLOAT16:  # As in ONNX's own runner.
                y, expected, rtol = y.astype("float32"), expected.astype("float32"), 2**-6
                np.testing.assert_allclose(y, expected, rtol=max(case.rtol, rtol), atol=case.atol)
            elif y.dtype.kind == "f":
                np.testing.assert_allclose(y, expected, rtol=case.rtol, atol=case.atol)
            else:
                np.testing.assert_array_equal(y, expected)
    return None


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
