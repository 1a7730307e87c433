"""Exported graphs in a second runtime, whose integers have only 32 bits."""

import sys

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx_models import model_of
from onnx_running import OnnxFile, random_array
from openvino_running import in_openvino
from torch import nn

import pullback as pb
from pullback import ops
from pullback.cli import main


def mlp():
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 16), nn.Linear(16, 3))
    return model, lambda n: torch.randn(n, 6)


def cnn():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Conv2d(8, 8, 1), nn.AvgPool2d(2)),
        *(nn.Conv2d(8, 4, 3, stride=2, padding=1), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Linear(4, 3)),
    )
    return model, lambda n: torch.randn(n, 3, 16, 14)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 3)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.25, "gelu", batch_first=True)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(5)
        return self.head(self.layer(self.embed(tokens), mask, is_causal=True)[:, -1])


def transformer():
    return Transformer(), lambda n: torch.randint(11, (n, 5))


def assert_same(got, expected):
    """Within 1e-4 of each one's largest value. A gradient that is all rounding has a floor."""
    assert list(got) == list(expected)
    for name, y in expected.items():
        assert (got[name].shape, got[name].dtype) == (y.shape, y.dtype)
        atol = 1e-4 * np.abs(y).max() + 1e-6
        np.testing.assert_allclose(got[name], y, rtol=0, atol=atol, err_msg=name)


def feed_for(file, x, key=7):
    feed = {"input": x.numpy(), "target": np.arange(len(x)) % 3, "random_key": np.array(key)}
    return {x.name: feed[x.name] for x in file.session.get_inputs()}


def test_it_cannot_send_telemetry():
    assert sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__.endswith("telemetry_stub")


@pytest.mark.parametrize("fixed_sizes", [True, False])
@pytest.mark.parametrize(
    "build", [mlp, *(pytest.param(x, marks=pytest.mark.slow) for x in (cnn, transformer))]
)
def test_gradients_are_those_of_onnxruntime(tmp_path, build, fixed_sizes):
    torch.manual_seed(0)
    (model, draw), path = build(), tmp_path / "grad.onnx"
    batch = draw(4), torch.arange(4) % 3
    pb.export_gradient(model, F.cross_entropy, batch, path, fixed_sizes=fixed_sizes)
    file = OnnxFile(path)
    assert file.session.get_inputs()[0].shape[0] == (4 if fixed_sizes else "batch")
    assert not fixed_sizes or "Shape" not in file.operators
    for run in (in_openvino(path), in_openvino(path, constant_weights=True)):
        for count, key in [(4, 7), (4, -(2**31))] if fixed_sizes else [(2, 7), (7, 2**31 - 1)]:
            feed = feed_for(file, draw(count), key)
            assert_same(run(feed), file(*feed.values()))


def test_a_step_trains_as_in_onnxruntime(tmp_path):
    torch.manual_seed(0)
    (model, draw), path = mlp(), tmp_path / "step.onnx"
    optimizer, batch = torch.optim.Adam(model.parameters(), 0.01), (draw(4), torch.arange(4) % 3)
    pb.export_step(model, F.cross_entropy, optimizer, batch, path, fixed_sizes=True)
    file, ours, theirs = OnnxFile(path), {}, {}
    run, feed = in_openvino(path), feed_for(file, batch[0])
    for _ in range(5):
        got, expected = run(feed | ours), file(*feed.values(), **theirs)
        assert_same(got, expected)
        ours, theirs = (
            {name.removesuffix("_next"): y for name, y in side.items() if name != "loss"}
            for side in (got, expected)
        )


def test_the_command_fixes_sizes(tmp_path):
    text = "(float[n, 2, 5, 5] x) => (y) { y = Conv<strides=[2, 2]>(x, w) }"
    onnx.save(model_of(text, w=random_array(3, 2, 3, 3)), tmp_path / "m.onnx")
    path, feed = tmp_path / "g.onnx", {"x": random_array(4, 2, 5, 5)}
    assert not main(["grad", str(tmp_path / "m.onnx"), "-o", str(path), "--size", "n=4"])
    feed["y_grad"] = random_array(4, 3, 2, 2)
    assert_same(in_openvino(path)(feed), OnnxFile(path)(*feed.values()))


def exported(tmp_path, function, *arrays):
    pb.compile(function, target="reference").export_onnx(tmp_path / "f.onnx", *arrays)
    return in_openvino(tmp_path / "f.onnx"), OnnxFile(tmp_path / "f.onnx")


def test_random_numbers_are_the_same_or_the_run_stops(tmp_path):
    def draw(key):
        return ops.random_uniform(ops.derive_key(key, 3), 500), ops.random_normal(key, 500)

    run, file = exported(tmp_path, draw, np.array(2**62 + 2**31 + 5))
    for key in map(np.array, (0, 1, -1, 123456789, 2**31 - 1)):
        got, expected = run({"key": key}), file(key)
        np.testing.assert_array_equal(got["output.0"], expected["output.0"])
        assert_same(got, expected)
    for key in (2**31, 2**32 + 1, -(2**40)):
        with pytest.raises(RuntimeError, match="expected a random key that fits"):
            run({"key": np.array(key)})


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: ops.argsort(x), random_array(1100)),
        (lambda x: (ops.random_bits(x, 9) % 10).astype("int32"), np.array(1)),
    ],
)
def test_what_needs_64_bits_stops(tmp_path, function, x):
    run, _ = exported(tmp_path, function, x)
    with pytest.raises(RuntimeError, match="expected a runtime with 64-bit integers"):
        run({"x": x})


@pytest.mark.slow
def test_a_private_graph_stops_since_its_key_would_be_cut(tmp_path):
    (model, draw), path = mlp(), tmp_path / "private.onnx"
    batch, privacy = (draw(4), torch.arange(4) % 3), pb.Privacy(1.0, 1.1)
    pb.export_gradient(model, F.cross_entropy, batch, path, privacy=privacy, fixed_sizes=True)
    for constant_weights in (False, True):
        with pytest.raises(RuntimeError, match="expected a runtime with 64-bit integers"):
            in_openvino(path, constant_weights)(feed_for(OnnxFile(path), batch[0]))


def test_small_integers_are_reduced_exactly(tmp_path):
    def reduce(x):
        return ops.any(x > 2**30, 1), ops.all(x > 0, 0), x.max(0), (x >> 3).sum(1), (x > 0).sum()

    x = random_array(5, 4, dtype="int32") >> 8
    run, file = exported(tmp_path, reduce, x)
    np.testing.assert_equal(run({"x": x}), file(x))


def test_a_failed_check_stops_the_run(tmp_path):
    (model, draw), path = mlp(), tmp_path / "grad.onnx"
    pb.export_gradient(model, F.cross_entropy, (draw(4), torch.arange(4) % 3), path)
    run = in_openvino(path)
    for target, message in [([0, 3], "expected"), ([0], "axis 0 of target to have the size")]:
        with pytest.raises(RuntimeError, match=message):
            run({"input": draw(2).numpy(), "target": np.array(target)})
