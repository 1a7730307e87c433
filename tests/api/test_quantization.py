"""Fake quantisation against eager torch, and quantised ONNX files against onnxruntime."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from eager_training import Formula, eager_step, sgd
from onnxruntime import quantization as ort_quantization
from through_dynamo import compiled, fresh, slow_but  # noqa: F401
from torch import nn
from torch.ao import quantization
from torch.ao.nn import intrinsic

import pullback as pb
from pullback.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*reduce_range")

LEVELS = torch.tensor([0, -3, 2], dtype=torch.int32)
FAKES = {
    "per tensor": lambda x, s, z: torch.fake_quantize_per_tensor_affine(x, 0.25, 1, -4, 3),
    "by tensors": lambda x, s, z: torch.fake_quantize_per_tensor_affine(
        x, s[:1].detach(), LEVELS[1:2], -4, 3
    ),
    "per channel": lambda x, s, z: torch.fake_quantize_per_channel_affine(
        x, s.detach(), LEVELS, 1, -4, 3
    ),
    "float zeros": lambda x, s, z: torch.fake_quantize_per_channel_affine(
        x, s.detach(), z.detach(), 1, -4, 3
    ),
    "learnable": lambda x, s, z: sum(
        torch._fake_quantize_learnable_per_tensor_affine(x, s[i : i + 1], z[i : i + 1], -4, 3, 0.5)
        for i in range(3)
    ),
    "learnable per channel": lambda x, s, z: torch._fake_quantize_learnable_per_channel_affine(
        x, s, z, 1, -4, 3, 0.5
    ),
}


@pytest.mark.parametrize("name", slow_but(FAKES, "learnable"))
def test_values_and_gradients_at_ties_and_beyond_the_range(name):
    def outcome(function, count):
        ties = torch.arange(-12, 12).expand(count, 3, 24) / 8
        x = torch.cat([ties, torch.linspace(-3, 3, 21).expand(count, 3, 21)], 2)
        leaves = [x, torch.tensor([0.25, 0.1, 0.5]), torch.tensor([1.0, -1.7, 5.5])]
        y = function(*(leaf.requires_grad_() for leaf in leaves))
        y.backward(torch.arange(y.numel()).sin().view_as(y))
        return y, [torch.zeros(3) if leaf.grad is None else leaf.grad for leaf in leaves]

    ours = compiled(FAKES[name], dynamic=True)
    for count in 2, 4:
        (got, grads), (expected, wanted) = outcome(ours, count), outcome(FAKES[name], count)
        assert torch.equal(got, expected)
        torch.testing.assert_close(grads, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("is_symmetric", [False, True])
@pytest.mark.parametrize("levels", [(0, 255), (-128, 127)])
def test_the_fused_observer_chooses_torchs_grid(is_symmetric, levels):
    def observe(x, flags, *buffers):
        options = 0.3, *levels, 0, True, is_symmetric
        return torch.fused_moving_avg_obs_fake_quant(x, *flags.split(1), *buffers, *options)

    ends = torch.tensor([0, 1e-40, 1e-4, 0.3, 1, 6, 1e4])
    x = torch.cat([torch.cartesian_prod(-ends, ends), torch.randn(200, 2)])
    infinite, zeros = torch.full([len(x)], torch.inf), torch.zeros(len(x), dtype=torch.int32)
    theirs = [infinite, -infinite, torch.ones(len(x)), zeros]
    ours, function = copy.deepcopy(theirs), compiled(observe, "cpu")
    for step, flags in enumerate(torch.tensor([[0, 1], [1, 1], [1, 0], [0, 1]])):
        got, expected = function(x * step, flags, *ours), observe(x * step, flags, *theirs)
        torch.testing.assert_close([got, *ours], [expected, *theirs], rtol=1e-6, atol=1e-38)


def prepared(version):
    block = intrinsic.ConvBnReLU2d(nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU())
    model = nn.Sequential(quantization.QuantStub(), block, nn.Flatten(), nn.Linear(12, 4))
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    return quantization.prepare_qat(model)


def images(count):
    return torch.randn(count, 2, 4, 4), torch.randint(4, (count,))


@pytest.mark.parametrize("version", slow_but([1, 0], 1))
def test_quantization_aware_training(version):
    model = prepared(version)
    if version == 0:
        with pytest.raises(pb.UnsupportedError, match="call the model once first"):
            pb.train_step(model, F.cross_entropy, sgd(model), images(3), target="reference")
        model(images(3)[0])
    eager = copy.deepcopy(model)
    step = pb.train_step(model, F.cross_entropy, sgd(model), images(3), target="reference")
    optimizer = sgd(eager)
    for count in 4, 5, 6:
        batch = images(count)
        torch.testing.assert_close(
            step(*batch), eager_step(eager, F.cross_entropy, optimizer, batch)
        )
        torch.testing.assert_close(model.state_dict(), eager.state_dict())
        for side in (model, eager) if count == 5 else ():
            side.apply(quantization.disable_observer)
    assert "[batch, " in step.explain()


@pytest.mark.slow
def test_an_export_passes_its_self_check(tmp_path):
    model = prepared(1)
    pb.export_step(model, F.cross_entropy, sgd(model), images(4), tmp_path / "step.onnx")
    outputs = [y.name for y in onnx.load(tmp_path / "step.onnx").graph.output]
    assert "1.weight_fake_quant.scale_next" in outputs


@pytest.mark.slow
def test_an_observer_sees_each_micro_batch_on_its_own():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 4), quantization.FusedMovingAvgObsFakeQuantize(), nn.Flatten()
    )
    eager, parts = copy.deepcopy(model), [images(4), images(4)]
    step = pb.train_step(model, F.cross_entropy, sgd(model), parts[0], target="reference")
    step.accumulate(*parts[0])
    step(*parts[1])
    for x, y in parts:
        (F.cross_entropy(eager(x), y) / 2).backward()
    sgd(eager).step()
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


def test_a_zero_beyond_the_levels_is_an_error():
    model = Formula(
        lambda m, x: torch.fake_quantize_per_tensor_affine(x * m.w, 0.1, 9, 0, 7),
        w=nn.Parameter(torch.ones(3)),
    )
    batch = torch.ones(2, 3), torch.ones(2, 3)
    with pytest.raises(pb.PullbackError, match="expected a zero_point between 0 and 7"):
        pb.train_step(model, F.mse_loss, sgd(model), batch, target="reference")(*batch)


# Its averages are of nine cells, since half a level would round by the order of a sum.
BACKBONE = """
<ir_version: 9, opset_import: ["": 17]>
g (float[N, 3, 8, 8] x) => (float[N, 4] y) {
    a = Conv<pads=[1, 1, 1, 1]>(x, w1, b1)
    b = Relu(a)
    c = Conv<pads=[1, 1, 1, 1], group=2>(b, w2)
    d = Add(b, c)
    e = Sigmoid(d)
    f = Mul(d, e)
    g = LeakyRelu<alpha=0.1>(f)
    h = Concat<axis=1>(g, b)
    i = AveragePool<kernel_shape=[3, 3], strides=[2, 2]>(h)
    j = GlobalAveragePool(i)
    k = Flatten(j)
    l = Gemm<transB=1>(k, w3, b3)
    m = MatMul(l, w4)
    n = Softmax(m)
    [head] y = MatMul(n, head)
}
"""
SHAPES = {"w1": (8, 3, 3, 3), "b1": 8, "w2": (8, 4, 3, 3), "w3": (6, 16), "b3": 6, "w4": (6, 5)}


class Calibration(ort_quantization.CalibrationDataReader):
    def __init__(self, x):
        self.batches = iter([{"x": x}])

    def get_next(self):
        return next(self.batches, None)


def quantized(folder, form, x):
    model, random = onnx.parser.parse_model(BACKBONE), np.random.default_rng(0)
    for name, shape in {**SHAPES, "head": (5, 4)}.items():
        values = random.normal(0, 0.3, shape).astype("float32")
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, source := folder / "float.onnx")
    path, options = folder / "quantized.onnx", {"nodes_to_exclude": ["head"], "reduce_range": True}
    if form == "dynamic":
        ort_quantization.quantize_dynamic(
            source, path, weight_type=ort_quantization.QuantType.QUInt8, **options
        )
    else:
        options |= {"quant_format": ort_quantization.QuantFormat[form], "per_channel": True}
        options["activation_type"] = ort_quantization.QuantType.QUInt8
        ort_quantization.quantize_static(source, path, Calibration(x), **options)
    return path


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
@pytest.mark.slow
def test_a_float_head_trains_on_what_onnxruntime_has_quantised(form, tmp_path):
    x = torch.randn(6, 3, 8, 8).numpy()
    path = quantized(tmp_path, form, x)
    model = onnx.load(path)
    (head,) = (node for node in model.graph.node if node.name == "head")
    model.graph.output.add(name=head.input[0])
    options = onnxruntime.SessionOptions()  # It would fuse nodes into ones that round otherwise.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    expected, features = session.run(None, {"x": x})
    (got,) = pb.onnx_backend.prepare(onnx.load(path), target="reference").run([x])
    np.testing.assert_allclose(got, expected, atol=1e-6)

    target, out = np.ones((6, 4), "float32"), tmp_path / "gradient.onnx"
    assert not main(["grad", str(path), "-o", str(out), "--loss", "mse", "--wrt", "head"])
    (grad,) = onnxruntime.InferenceSession(out).run(["head_grad"], {"x": x, "target": target})
    np.testing.assert_allclose(grad, features.T @ (expected - target) / 12, atol=1e-6)
