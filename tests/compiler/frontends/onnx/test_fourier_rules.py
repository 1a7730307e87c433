"""DFT, STFT and MelWeightMatrix against onnxruntime, with dynamic axes."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import model_of

import pullback as pb
from pullback.cli import main

NODES = {
    "padded": (2, "y = DFT(x, forty, one)"),
    "cut": (2, "y = DFT<inverse=1>(x, seven, one)"),
    "one side": (1, "y = DFT<onesided=1>(x, forty)"),
    "from one side": (2, "y = DFT<onesided=1, inverse=1>(x, odd)"),
    "frames": (1, "w = HannWindow(seven)  y = STFT(x, two, w)"),
    "complex frames": (2, "y = STFT<onesided=0>(x, two, , seven)"),
    "mel": (
        1,
        """s = STFT(x, two, , forty)  a = ReduceL1<keepdims=0>(s, last)
        m = MelWeightMatrix(seven, forty, rate, low, high)  y = MatMul(a, m)""",
    ),
}
NUMBERS = {"one": 1, "two": 2, "seven": 7, "forty": 40, "odd": 89, "rate": 8000}


def model_with(name):
    parts, body = NODES[name]
    edges = {"low": np.float32(20), "high": np.float32(3900), "last": [-1]}
    return parts, model_of(f"(float[n, t, {parts}] x) => (y) {{ {body} }}", **NUMBERS, **edges)


@pytest.mark.parametrize("name", NODES)
def test_as_in_onnxruntime(name):
    parts, model = model_with(name)
    x = np.random.default_rng(0).standard_normal((3, 45, parts), "float32")
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    (got,) = pb.onnx_backend.prepare(model, target="reference").run([x])
    np.testing.assert_allclose(got, expected, atol=1e-4 * abs(expected).max(), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["padded", "frames"])
def test_the_gradient_graph_passes_its_self_check(name, tmp_path):
    onnx.save(model_with(name)[1], source := tmp_path / "model.onnx")
    np.savez(
        example := tmp_path / "x.npz",
        x=np.random.default_rng(0).random((2, 20, NODES[name][0]), "float32"),
    )
    arguments = [source, "-o", tmp_path / "grad.onnx", "--wrt", "x", "--example", example]
    assert not main(["grad", *map(str, arguments)])
