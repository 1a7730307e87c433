"""float16 and bfloat16, in and out."""

import copy

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx_models import model_of
from onnx_running import OnnxFile, exported, random_array, traced
from torch import nn

import pullback as pb
from pullback import ops
from pullback.cli import main
from pullback.compiler.driver import compile_graph
from pullback.compiler.frontends.onnx.reading import read
from pullback.compiler.frontends.torch.metadata import array_of
from pullback.compiler.training.losses import Loss
from pullback.ir.types import BFLOAT16, FLOAT16, finfo
from pullback.onnx.gradient import differentiate

each_half = pytest.mark.parametrize("half", [BFLOAT16, FLOAT16], ids=str)
NETWORK = """({0}[n, 2, 6, 6] x) => ({0}[n, 3] y) {{
    c = Sub(x, offset)  a = Conv(c, filters)
    b = BatchNormalization(a, scale, shift, mean, variance)
    r = Tanh(b)  f = Flatten(r)  y = MatMul(f, head) }}"""
TRAINED = ["filters", "scale", "shift", "head"]


def weights_in(half):
    shapes = {"offset": (2, 1, 1), "filters": (4, 2, 3, 3), "head": (64, 3)}
    weights = {
        name: 0.3 * random_array(*shapes.get(name, (4,)), seed=seed)
        for seed, name in enumerate([*TRAINED, "offset", "mean"])
    }
    return {name: x.astype(half) for name, x in {**weights, "variance": np.full(4, 0.5)}.items()}


def truth_of(weights, x, target):
    """The network's output and gradients, from torch in float64."""
    w = {n: torch.tensor(v.astype(float), requires_grad=n in TRAINED) for n, v in weights.items()}
    a = F.conv2d(torch.tensor(x.astype(float)) - w["offset"], w["filters"])
    y = F.batch_norm(a, w["mean"], w["variance"], w["scale"], w["shift"]).tanh().flatten(1)
    y = y @ w["head"]
    F.cross_entropy(y, torch.tensor(target)).backward()
    return {"y": y.detach().numpy(), **{f"{name}_grad": w[name].grad.numpy() for name in TRAINED}}


def distance(got, truth):
    return np.linalg.norm(got.astype(float) - truth) / np.linalg.norm(truth)


@pytest.fixture
def case(tmp_path, half):
    """A file, its weights and a batch."""
    weights = weights_in(half)
    onnx.save(model_of(NETWORK.format(half), 22, **weights), tmp_path / "m.onnx")
    return str(tmp_path / "m.onnx"), weights, random_array(5, 2, 6, 6, dtype=half), np.arange(5) % 3


def assert_only_casts_meet_16_bits(model):
    """But for the copy of an input that waits for the check of its axes."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {x.name: x.type.tensor_type.elem_type for x in (*graph.value_info, *graph.output)}
    narrow = onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16
    givers = {node.op_type for node in graph.node if types.get(node.output[0]) in narrow}
    assert "Cast" in givers <= {"Cast", "Gather", "Unsqueeze"}


@each_half
def test_the_gradient_graph_of_a_16_bit_file(case, half, tmp_path):
    source, weights, x, target = case
    assert not main(["grad", source, "-o", str(tmp_path / "g.onnx"), "--loss", "cross_entropy"])
    file, truth = OnnxFile(tmp_path / "g.onnx"), truth_of(weights, x, target)
    got = file(x, target)
    assert got.keys() == {"loss", *truth} and file.operators["Conv"] == 1
    for name, y in truth.items():
        assert got[name].dtype == half and distance(got[name], y) < 2 * finfo(half).eps, name
    assert_only_casts_meet_16_bits(file.model)


@each_half
@pytest.mark.parametrize("target", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_a_16_bit_file_runs(case, half, target):
    source, weights, x, labels = case
    (y,) = pb.onnx_backend.prepare(source, target=target).run([x])
    assert y.dtype == half and distance(y, truth_of(weights, x, labels)["y"]) < finfo(half).eps


@each_half
@pytest.mark.slow
def test_a_16_bit_file_is_compiled_and_trains(case, half, tmp_path):
    source, weights, x, target = case
    options = "--loss", "cross_entropy", "--optimizer", "adam", "--lr", "0.01"
    assert not main(["compile", source, "-o", str(tmp_path / "s.pbk"), *options])
    step = pb.load(tmp_path / "s.pbk")
    losses = [float(step(x, target)) for _ in range(40)]
    assert losses[-1] < 0.1 * losses[0]
    state = step.state_dict()
    assert {state[name].dtype for name in weights} == {half}
    assert [name for name, x in weights.items() if (state[name] != x).any()] == TRAINED


def run(text, *inputs):
    return pb.onnx_backend.prepare(model_of(text, 22), target="reference").run(inputs)


@each_half
def test_a_cast_rounds_on_the_way_in_and_on_the_way_out(half):
    x, code = random_array(100), onnx.helper.np_dtype_to_tensor_dtype(half)
    rounded = x.astype(half).astype("float32")
    text = f"(float[100] x) => (y) {{ h = Cast<to={code}>(x)  f = Cast<to=1>(h)  y = Sub(f, x) }}"
    np.testing.assert_array_equal(run(text, x).y, rounded - x)

    def through(x):
        moved = ops.scan(lambda h, row: (h + row, h), ops.zeros((), half), x.astype(half))[1]
        return x.astype(half).astype("float32") - x, (x.astype(half) * 3).astype("float32"), moved

    # onnxruntime, with all its optimisations, must drop no pair of casts.
    lost, tripled, sums = exported(traced(through, x))(x).values()
    np.testing.assert_array_equal(lost, rounded - x)
    np.testing.assert_array_equal(tripled, (rounded * 3).astype(half).astype("float32"))
    np.testing.assert_array_equal(sums[1:], np.cumsum(x.astype(half))[:-1])


def test_a_normalisation_in_plain_nodes_does_not_overflow():
    text = """(float16[8] x) => (y) {
        s = Mul(x, x)  m = ReduceMean(s)  r = Sqrt(m)  y = Div(x, r) }"""
    x = 1000 * random_array(8, dtype=FLOAT16)
    wide = x.astype(float)
    np.testing.assert_allclose(run(text, x).y, wide / np.sqrt(np.mean(wide**2)), rtol=2**-11)


def test_a_comparison_reads_what_was_rounded():
    text = """(float16[50] x) => (y) {
        s = Exp(x)  t = Transpose(s)  u = Reshape(t, shape)  y = Equal(s, u) }"""
    model = pb.onnx_backend.prepare(model_of(text, shape=[1, 50]), target="reference")
    assert model.run([random_array(50, dtype=FLOAT16)]).y.all()


@each_half
@pytest.mark.parametrize("axis", [0, 1])
def test_a_softmax_takes_its_slope_from_the_result_that_was_read(half, axis):
    """Where it has been rounded to 1, the loss divides by 1e-4 and the slope is 0."""
    code = onnx.helper.np_dtype_to_tensor_dtype(half)
    text = f"""(float[2, 2] x) => (y) {{
        h = Cast<to={code}>(x)  s = Softmax<axis={axis}>(h)  p = Cast<to=1>(s)
        q = Sub(one, p)  r = Add(q, tiny)  y = Log(r) }}"""
    model = model_of(text, 22, one=np.float32(1), tiny=np.float32(1e-4))
    backward = differentiate(read(model), ["x"]).backward
    x, seed = np.array([[9, 0], [0.5, 1]], "float32"), np.eye(2, dtype="float32")
    *_, got = compile_graph(backward.graph, "reference")(x, seed)
    leaf = torch.tensor(x, requires_grad=True)
    probabilities = leaf.to(getattr(torch, half.name)).softmax(axis).float()
    (1 - probabilities + 1e-4).log().backward(torch.tensor(seed))
    np.testing.assert_allclose(got, leaf.grad, rtol=2 * float(finfo(half).eps), atol=1e-3)


def test_a_gradient_graph_loses_no_cotangent_to_float16():
    """That of `h` is 2⁻²⁸, and the least float16 is 2⁻²⁴."""
    text = "(float16[n, 1] x) => (y) { h = MatMul(x, w)  y = MatMul(h, v) }"
    w, v = np.ones((1, 1), FLOAT16), np.full((1, 1), 2**-9, FLOAT16)
    backward = differentiate(read(model_of(text, w=w, v=v)), ["w"], Loss("mse")).backward
    x = np.ones((2048, 1), FLOAT16)
    *_, got = compile_graph(backward.graph, "reference")(x, 0 * x, w, v)
    assert got == 2**-17


@each_half
@pytest.mark.slow
def test_updates_below_a_weights_last_digit_add_up(half, tmp_path):
    text = f"({half}[1, 1] x) => ({half}[1, 1] y) {{ y = MatMul(x, w) }}"
    onnx.save(model_of(text, 22, w=np.ones((1, 1), half)), source := tmp_path / "m.onnx")
    options = "--loss", "mse", "--lr", "1e-4", "--entry-points", "run"
    assert not main(["compile", str(source), "-o", str(tmp_path / "s.pbk"), *options])
    step = pb.load(tmp_path / "s.pbk")
    for _ in range(1000):
        step(np.ones((1, 1), half), np.zeros((1, 1), half))
    exact = (1 - 2e-4) ** 1000
    assert step.state_dict()["w"].item() == pytest.approx(exact, rel=float(finfo(half).eps))


def small_cnn():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3)
    return nn.Sequential(*layers), (torch.randn(5, 2, 6, 6), torch.arange(5) % 3)


@pytest.mark.parametrize(
    ("dtype", "is_autocast"),
    [(torch.bfloat16, True), (torch.bfloat16, False), (torch.float16, False)],
    ids=str,
)
def test_a_torch_model_in_mixed_precision(tmp_path, dtype, is_autocast):
    model, (x, target) = small_cnn()
    if not is_autocast:
        model, x = model.to(dtype), x.to(dtype)
    exact = copy.deepcopy(model).double()
    F.cross_entropy(exact(x.double()), target).backward()
    with torch.autocast("cpu", dtype, is_autocast):
        pb.export_gradient(model, F.cross_entropy, (x, target), tmp_path / "g.onnx")
        loss = F.cross_entropy(model(x), target)
    loss.backward()
    file = OnnxFile(tmp_path / "g.onnx")
    got = file(array_of(x), target)
    ours = np.concatenate([got[f"{name}_grad"].ravel() for name, _ in model.named_parameters()])
    eager, truth = (
        array_of(torch.cat([x.grad.ravel() for x in m.parameters()])) for m in (model, exact)
    )
    assert ours.dtype == eager.dtype and distance(ours, truth) <= 2 * distance(eager, truth)
    assert_only_casts_meet_16_bits(file.model)


def test_a_step_in_float16_scales_its_loss(tmp_path):
    model, batch = small_cnn()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    with torch.autocast("cpu", torch.float16):
        pb.export_step(model, F.cross_entropy, optimizer, batch, tmp_path / "s.onnx")
    file, bias = OnnxFile(tmp_path / "s.onnx"), array_of(model[4].bias)
    skipped = file(*batch, loss_scale=np.array(2.0**30, "float32"))
    assert skipped["loss_scale_next"] == 2.0**29 and (skipped["4.bias_next"] == bias).all()
    taken = file(*batch, loss_scale=np.array(1024, "float32"))
    F.cross_entropy(model(batch[0]), batch[1]).backward()
    assert distance((bias - taken["4.bias_next"]) / 0.1, model[4].bias.grad.numpy()) < 0.01


@pytest.mark.slow
def test_private_gradients_under_autocast_are_clipped_in_float32(tmp_path):
    model, batch = small_cnn()
    with torch.autocast("cpu", torch.bfloat16):
        privacy = pb.Privacy(1e-3, 0.0)
        pb.export_gradient(model, F.cross_entropy, batch, tmp_path / "g.onnx", privacy=privacy)
    _, *grads = OnnxFile(tmp_path / "g.onnx")(*(x[:1] for x in batch)).values()
    norm = np.linalg.norm(np.concatenate([x.ravel() for x in grads]).astype(float))
    assert 5 * norm == pytest.approx(1e-3, rel=1e-3)
