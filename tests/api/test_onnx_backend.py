"""ONNX's Backend API, and ONNX's own tests through it."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx_models import model_of
from onnx_node_cases import node_cases, refusal_of
from onnx_running import random_array

import pullback as pb

PROMISED = {
    *("Conv", "ConvTranspose", "GridSample", "DeformConv", "AffineGrid"),
    *("Momentum", "Adagrad", "Adam"),
}


@pytest.mark.slow
def test_every_node_test_passes_or_is_refused_by_name():
    passed = 0
    for name, case in node_cases().items():
        try:
            refusal = refusal_of(case, "reference")
        except Exception as error:
            error.add_note(name)
            raise
        operators = {node.op_type for node in case.model.graph.node}
        assert refusal is None or not operators <= PROMISED, refusal
        assert refusal is None or re.search("|".join([*operators, "input"]), refusal), refusal
        passed += refusal is None
    assert passed >= (1850 if len(node_cases()) >= 2228 else 1000)  # as many as onnx 1.24 has


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "conv_with_autopad_same",
        "convtranspose_output_shape",
        "gridsample_bicubic",
        "deform_conv_with_mask_bias",
        "affine_grid_3d",
        "adam_multiple",
        "attention_4d_causal",
        "top_k",
    ],
)
def test_node_tests_on_native_kernels(name):
    assert refusal_of(node_cases()[f"test_{name}"], "cpu") is None


def test_onnxs_own_tests_of_the_gradient_operator():
    cases = [case for case in load_model_tests(kind="simple") if "gradient" in case.name]
    assert cases
    for case in cases:
        data = [
            [
                onnx.numpy_helper.to_array(onnx.load_tensor(path))
                for path in sorted(Path(case.model_dir).glob(f"*/{side}_*.pb"))
            ]
            for side in ("input", "output")
        ]
        got = pb.onnx_backend.run_model(onnx.load(f"{case.model_dir}/model.onnx"), data[0])
        np.testing.assert_allclose(got, data[1], rtol=1e-6)


@pytest.fixture
def compilations(monkeypatch):
    graphs, compile_graph = [], pb.onnx_backend.compile_graph

    def counted(graph, target, **options):
        graphs.append(graph)
        return compile_graph(graph, target, **options)

    monkeypatch.setattr(pb.onnx_backend, "compile_graph", counted)
    return graphs


def prepare(text, **initializers):
    return pb.onnx_backend.prepare(model_of(text, **initializers), target="reference")


def test_dynamic_axes_compile_once_and_results_have_names(compilations):
    w = random_array(3)
    model = prepare("(float[n, 3] x, float[3] w) => (float[n, 3] y) { y = Mul(x, w) }", w=w)
    for x in (random_array(2, 3), random_array(5, 3), random_array(0, 3)):
        np.testing.assert_array_equal(model.run([x])["y"], x * w)
        np.testing.assert_array_equal(model.run({"x": x, "w": 2 * w})[0], x * (2 * w))
    # One program prepares the initializers, and the other lets a call override them.
    assert len(compilations) == 2


def test_a_shape_that_is_an_input_is_compiled_for_each_value(compilations):
    model = prepare("(float[6] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }")
    for seed, shape in enumerate([(2, 3), (3, 2), (2, 3)]):
        x = random_array(6, seed=seed)
        np.testing.assert_array_equal(model.run([x, np.array(shape)]).y, x.reshape(shape))
    assert len(compilations) == 2


def test_a_dynamic_axis_may_turn_out_to_broadcast():
    model = prepare("(float[n] a, float[m] b) => (float[n] y) { y = Add(a, b) }")
    for a, b in [(3, 3), (3, 1), (1, 4)]:
        a, b = random_array(a), random_array(b, seed=1)
        np.testing.assert_array_equal(model.run([a, b]).y, a + b)
    with pytest.raises(pb.ShapeError, match="Add"):
        model.run([random_array(2), random_array(3)])


def test_one_node():
    node = onnx.helper.make_node("LeakyRelu", ["x"], ["y"], alpha=0.5)
    (y,) = pb.onnx_backend.run_node(node, [np.array([-2, 3], "float32")], target="reference")
    np.testing.assert_array_equal(y, [-1, 3])


def test_bad_calls():
    text = "(float[n, 3] x) => (float[n, 3] y) { y = %s(x) }"
    model = prepare(text % "Relu")
    for inputs, error in [
        ([], pb.ArgumentError),
        ({"z": random_array(2, 3)}, pb.ArgumentError),
        ([random_array(2, 4)], pb.ShapeError),
        ([random_array(2, 3, dtype="float64")], pb.DTypeError),
    ]:
        with pytest.raises(error, match=r"expected.*got"):
            model.run(inputs)
    assert pb.onnx_backend.supports_device("CPU")
    assert not pb.onnx_backend.is_compatible(model_of(text % "Det"))
    with pytest.raises(pb.UnsupportedError, match="TPU"):
        pb.onnx_backend.prepare(model_of(text % "Relu"), "TPU")
