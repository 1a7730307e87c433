"""Old opsets, against onnxruntime on the same model. Before opset 7, against numpy."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import version_converter
from onnx_models import model_of
from onnx_running import assert_same_arrays, random_array

import pullback as pb

X = random_array(2, 4, 5, 6)
CONSTANTS = {
    "up": np.float32([1, 1, 2, 1.5]),
    "mixed": np.float32([1, 1, 0.6, 1.7]),
    "channels": 1 + random_array(4) ** 2,
    "cells": 1 + random_array(4, 5, 6) ** 2,
    "filters": random_array(4, 4, 2, 3),
    "matrix": random_array(120, 3),
    "row": random_array(3),
    "places": np.arange(24).reshape(2, 4, 1, 3) % 5,
    "updates": random_array(2, 4, 1, 3),
    "three": [3],
    "yes": True,
}
# The opsets, and what computes y from x.
CASES = [
    ((7, 8), 'y = Upsample<mode="linear", scales=[1.0, 1.0, 2.0, 1.5]>(x)'),
    ((7, 8), "y = Upsample<scales=[1.0, 1.0, 3.0, 1.5]>(x)"),
    ((9,), 'y = Upsample<mode="linear">(x, up)'),
    ((9,), "y = Upsample(x, up)"),
    ((10,), 'y = Resize<mode="linear">(x, mixed)'),
    ((10,), "y = Resize(x, mixed)"),
    ((7, 10), "y = Clip<min=-0.5>(x)"),
    ((7, 10), "y = Pad<pads=[0, 0, 1, 2, 0, 1, 0, -1], value=1.5>(x)"),
    ((7, 10), 'y = Pad<pads=[0, 0, 1, 2, 0, 0, 3, 0], mode="reflect">(x)'),
    ((7, 9), "y = Slice<starts=[1, -4], ends=[100, -1], axes=[1, 3]>(x)"),
    ((7, 9), "y, at = TopK<k=3, axis=2>(x)"),
    ((10,), "y, at = TopK(x, three)"),
    ((7, 9, 10), "y = Dropout<ratio=0.9>(x)"),
    ((7, 8, 9), "y = BatchNormalization(x, channels, channels, channels, channels)"),
    ((7, 8), "y = BatchNormalization<spatial=0>(x, cells, cells, cells, cells)"),
    ((7, 8, 10), "y = MaxPool<kernel_shape=[2, 3], strides=[2, 2], pads=[1, 0, 0, 1]>(x)"),
    ((7, 10), "y = AveragePool<kernel_shape=[2, 3], strides=[2, 2], pads=[1, 0, 0, 1]>(x)"),
    ((7, 10), 'y = ConvTranspose<strides=[1, 2], auto_pad="SAME_UPPER">(x, filters)'),
    ((7, 10), "y = DepthToSpace<blocksize=2>(x)"),
    ((7, 12, 13), "y = Softmax(x)"),
    ((7, 12, 13), "y = LogSoftmax<axis=2>(x)"),
    ((7, 12), "a, y = Split<axis=1, split=[1, 3]>(x)"),
    ((7, 12), "a = Unsqueeze<axes=[0, 2]>(x)  y = Squeeze<axes=[2]>(a)"),
    ((7, 12), "y = ReduceSum<axes=[1, 3]>(x)"),
    ((7, 9), "a = Flatten(x)  y = Gemm<beta=0.5>(a, matrix, row)"),
    ((9, 10), "y = Scatter<axis=2>(x, places, updates)"),
    ((7, 10), "a = Softsign(x)  y = Selu(a)"),
]
OTHER = "else_branch = b () => (float[a, b, c, d] e) { e = Identity(x) }"


@pytest.fixture(autouse=True)
def no_converter(monkeypatch):
    """What it gives depends on onnx's release, and the tests see only one."""
    monkeypatch.delattr(version_converter, "convert_version")


def model_with(body, opset, functions=""):
    return model_of(f"(float[n, 4, 5, 6] x) => (y) {{ {body} }} {functions}", opset, **CONSTANTS)


def run(model):
    return pb.onnx_backend.prepare(model, target="reference").run([X])


def peer(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": X})


@pytest.mark.parametrize(("opsets", "body"), CASES)
def test_an_operator_that_changed(opsets, body):
    for model in (model_with(body, opset) for opset in opsets):
        assert_same_arrays(run(model), peer(model))


def test_in_a_branch_and_in_a_function():
    upsample = 'Upsample<mode="linear">(x, up)'
    expected = peer(model_with(f"y = {upsample}", 9))
    taken = f"then_branch = a () => (float[a, b, c, d] t) {{ t = {upsample} }}"
    assert_same_arrays(run(model_with(f"y = If(yes) <{taken}, {OTHER}>", 9)), expected)
    function = f'<domain: "local", opset_import: ["": 9]> F (x, up) => (y) {{ y = {upsample} }}'
    for opset in (9, 20):
        assert_same_arrays(run(model_with("y = local.F(x, up)", opset, function)), expected)


PER_CHANNEL = CONSTANTS["channels"][:, None, None]


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (6, "y = Sub<broadcast=1, axis=1>(x, channels)", X - PER_CHANNEL),
        (6, "y = Mul<broadcast=1>(x, cells)", X * CONSTANTS["cells"]),
        (6, "y = PRelu(x, channels)", np.where(X > 0, X, X * PER_CHANNEL)),
        (6, "y = Dropout<is_test=1>(x)", X),
        (6, "y = Upsample<height_scale=2.0, width_scale=1.0>(x)", X.repeat(2, 2)),
        (6, "y = AveragePool<kernel_shape=[5, 6]>(x)", X.mean((2, 3), keepdims=True)),
        (1, "y = Clip<max=0.5, consumed_inputs=[0]>(x)", np.minimum(X, 0.5)),
        (1, "y = Concat(x, x)", np.concatenate([X, X], 1)),
        (1, "y = Reshape<shape=[0, -1]>(x)", X.reshape(2, -1)),
    ],
)
def test_before_opset_7(opset, body, expected):
    assert_same_arrays(run(model_with(body, opset)), [expected])


def test_what_has_no_rule_is_refused_with_its_opset():
    with pytest.raises(pb.UnsupportedError, match="Tile of opset 5"):
        run(model_with("y = Tile(x, row, row)", 5))


def test_attention_is_refused_where_onnx_defines_it_wrongly(monkeypatch):
    monkeypatch.setattr(onnx, "__version__", "1.22.0")
    with pytest.raises(pb.UnsupportedError, match=r"Attention under onnx 1\.22\.0.*>=1\.23"):
        run(model_with("y = Attention(x, x, x)", 23))
