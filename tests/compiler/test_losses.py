"""`cross_entropy` on a model from a file: where the classes lie, and a softmax at its end."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from eager_training import Formula
from onnx_models import model_of
from onnx_running import OnnxFile, random_array

import pullback as pb
from pullback.cli import main
from pullback.compiler.driver import compile_graph
from pullback.compiler.frontends.onnx.importer import import_model
from pullback.compiler.frontends.onnx.reading import read
from pullback.compiler.frontends.torch.model_file import exported_model
from pullback.compiler.training.losses import Loss, with_loss
from pullback.compiler.training.step import differentiated

# Far enough apart that a probability underflows, and its logarithm would be infinite.
W = 60 * random_array(3)
CONSTANTS = {"w": W, "pairs": [-1, 2, 3], "last": -1, "half": np.float32(0.5)}


def source(shape, body, opset=20):
    return model_of(f"(float[{shape}] x) => (y) {{ z = Mul(x, w)  {body} }}", opset, **CONSTANTS)


def assert_loss(model, x, logits_of, class_axis=None):
    """`logits_of` takes x * W to logits with the classes on axis 1."""
    w = torch.tensor(W, requires_grad=True)
    logits = logits_of(torch.tensor(x) * w)
    target = logits.argmin(1)
    (loss := F.cross_entropy(logits, target)).backward()
    model = with_loss(model, Loss("cross_entropy", class_axis))
    graph = differentiated(model, model.trained).graph
    got = compile_graph(graph, "reference")(x, target.numpy(), W)
    np.testing.assert_allclose(got[0], loss.item(), rtol=1e-5)
    np.testing.assert_allclose(got[1], w.grad, rtol=1e-5)


def first(z):
    return z


def last(z):
    return z.movedim(-1, 1)


@pytest.mark.parametrize(
    ("shape", "body", "opset", "logits_of"),
    [
        ("n, s, 3", "y = Identity(z)", 20, last),
        ("n, s, s, 3", "y = Identity(z)", 20, last),
        ("n, s, 3", "y = Transpose<perm=[0, 2, 1]>(z)", 20, last),
        ("n, 3, s, 3", "y = Identity(z)", 20, first),
        ("s, 3", "y = Softmax(z)", 20, first),
        ("s, 3", "a = Softmax(z)  b = Identity(a)  c = Cast<to=11>(b)  y = Flatten(c)", 20, first),
        ("s, 3", "a = Softmax(z)  y = Log(a)", 20, first),
        ("s, 3, 3", "y = Softmax(z)", 20, last),
        ("s, 3, 3", "y = LogSoftmax(z)", 20, last),
        ("s, 3, 3", "a = LogSoftmax(z)  y = Exp(a)", 20, last),
        ("n, s, 3", "y = Softmax<axis=1>(z)", 20, first),
        ("n, s, 3", "a = Softmax(z)  y = Transpose<perm=[0, 2, 1]>(a)", 20, last),
        ("n, s, 3", "a = Softmax(z)  y = Gather<axis=1>(a, last)", 20, lambda z: z[:, -1]),
        ("n, s, 3", "y = Softmax<axis=2>(z)", 9, last),
        ("s, 3", "a = Unsqueeze<axes=[2, 3]>(z)  y = Softmax(a)", 9, lambda z: z[..., None, None]),
        (
            "n, s, 3",
            "a = Softmax(z)  y = Reshape(a, pairs)",
            20,
            lambda z: last(z.reshape(-1, 2, 3)),
        ),
        (
            "s, 3, 3",
            "a = ReduceMax<axes=[2]>(z)  b = Sub(z, a)  c = Exp(b)  d = ReduceSum<axes=[2]>(c)"
            "  y = Div(c, d)",
            12,
            last,
        ),
    ],
)
@pytest.mark.parametrize("sizes", [{}, {"s": 3}])
def test_from_onnx(shape, body, opset, logits_of, sizes):
    x = random_array(*(2 if name == "n" else 3 for name in shape.split(", ")))
    assert_loss(import_model(read(source(shape, body, opset)), sizes=sizes), x, logits_of)


@pytest.mark.parametrize(
    ("finish", "logits_of"),
    [
        (lambda z: z, last),
        (lambda z: z.softmax(-1).transpose(1, 2).contiguous(), last),
        (lambda z: z.softmax(1), first),
        (lambda z: z.log_softmax(1), first),
    ],
)
def test_from_pt2(finish, logits_of):
    model = Formula(lambda self, x: finish(x * self.w), w=torch.nn.Parameter(torch.tensor(W)))
    x = random_array(2, 3, 3)
    shapes = torch.export.ShapesCollection()
    shapes[example := torch.tensor(x)] = {1: torch.export.Dim("steps")}
    program = torch.export.export(model, (example,), dynamic_shapes=shapes)
    (name,) = exported_model(program, {}).axis_names
    for sizes in ({}, {name: 3}):
        assert_loss(exported_model(program, sizes), x, logits_of)


def test_a_sequence_that_needs_a_length_is_still_no_class_axis():
    body = """y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1],
        body = step (row) => (same) { same = Identity(row) }>(z)"""
    assert_loss(
        import_model(read(source("n, s, 3", body)), sizes={"s": 3}), random_array(2, 3, 3), last
    )


@pytest.mark.parametrize(
    ("shape", "body", "message"),
    [
        ("n, 3, 3", "y = Identity(z)", "--class-axis .* one target would suit"),
        ("n, s, m", "y = Identity(x)", "--class-axis .* both dynamic"),
        ("n, 3", "y = Softmax<axis=0>(z)", "--class-axis .* over the batch's axis"),
        ("n, 2, 3", "a = Softmax(z)  y = Flatten(a)", "--class-axis .* over no whole axis"),
        ("n, 3", "a = Softmax(z)  y = Clip(a, half)", "computed from a softmax's results"),
        ("n, 3", "a = Softmax(z)  b = Softmax(x)  y = Mean(a, b)", "computed from a softmax's"),
    ],
)
def test_what_is_in_doubt_is_refused(shape, body, message):
    model = import_model(read(source(shape, body)))
    with pytest.raises(pb.ArgumentError, match=message):
        with_loss(model, Loss("cross_entropy"))


@pytest.mark.parametrize(
    ("body", "axis", "logits_of"),
    [
        ("y = Identity(z)", -1, last),
        ("y = Identity(z)", 1, first),
        ("y = Softmax(z)", 2, last),
        ("a = Softmax<axis=1>(x)  y = Mul(a, z)", 1, None),
    ],
)
def test_a_class_axis_that_is_given(body, axis, logits_of):
    x = random_array(2, 3, 3)
    gated = logits_of or (lambda z: z * torch.tensor(x).softmax(1))
    assert_loss(import_model(read(source("n, 3, 3", body))), x, gated, axis)


def test_the_grad_command_still_returns_the_probabilities(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(source("n, 3", "y = Softmax<axis=0>(z)"), "model.onnx")
    command = ["grad", "model.onnx", "-o", "grad.onnx", "--class-axis", "0", "--loss"]
    assert main([*command, "mse"]) == 1
    assert "--class-axis: expected --loss cross_entropy, got mse" in capsys.readouterr().err
    assert main([*command, "cross_entropy"]) == 0
    x, target = random_array(4, 3), np.array([3, 0, 1])
    got, z = OnnxFile("grad.onnx")(x, target), torch.tensor(x * W)
    np.testing.assert_allclose(got["y"], z.softmax(0), atol=1e-6)
    np.testing.assert_allclose(got["loss"], F.cross_entropy(z.T, torch.tensor(target)), rtol=1e-5)
