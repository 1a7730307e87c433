"""`pullback compile`, `run` and `inspect`."""

import copy
import ctypes
import functools

import numpy as np
import onnx
import pytest
import torch
from eager_training import Formula, assert_close, eager_step, normal
from onnx_models import model_of
from private_training import assert_standard_normal, clipped_sum, each_gradient, flat
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import pullback as pb
from pullback.cli import main

OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "momentum": functools.partial(torch.optim.SGD, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adagrad": torch.optim.Adagrad,
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


def pullback(line):
    assert main(line.split()) == 0


def linear_onnx(features=5, classes=3):
    """The file model.onnx, and the same in torch."""
    model = nn.Linear(features, classes).double()
    proto = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 20]>
        linear (double[N, {features}] x) => (double[N, {classes}] file) {{
            file = Gemm<transB = 1>(x, weight, bias)
        }}"""
    )
    for name, x in model.state_dict().items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(x.numpy(), name))
    onnx.save(proto, "model.onnx")
    return model


def export(model, x, change=lambda program: program):
    shapes = torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim("rows", max=50)}
    program = torch.export.export(model, (x,), dynamic_shapes=shapes)
    torch.export.save(change(program), "model.pt2")


def assert_same_state(loaded, model):
    twin = copy.deepcopy(model)
    twin.load_state_dict(loaded.state_dict())
    assert_close(twin.state_dict(), model.state_dict())


def test_inference_and_gradients_from_onnx():
    model, x, y = linear_onnx(), normal(7, 5), normal(7, 3)
    np.savez("in.npz", x=x.numpy())
    pullback("compile model.onnx -o model.pbk")
    pullback("run model.pbk in.npz -o out.npz")
    assert_close(dict(np.load("out.npz")), {"file": model(x).detach().numpy()})
    pullback("compile model.onnx -o model.pbk --loss mse --gradients")
    loss = mse_loss(model(x), y)
    expected = (loss, *torch.autograd.grad(loss, list(model.parameters())))
    got = pb.load("model.pbk")(x.numpy(), y.numpy())
    assert_close(got, tuple(value.detach().numpy() for value in expected))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_from_onnx_one_run_at_a_time(name):
    model = linear_onnx()
    optimizer = OPTIMIZERS[name](model.parameters(), lr=0.1)
    options = f"--loss cross_entropy --optimizer {name} --lr 0.1 --entry-points run"
    pullback(f"compile model.onnx -o step.pbk {options}")
    for rows in (4, 1, 6):
        x, y = normal(rows, 5), torch.randint(3, (rows,))
        np.savez("in.npz", x=x.numpy(), target=y.numpy())
        pullback("run step.pbk in.npz -o out.npz --save step.pbk")
        expected = eager_step(model, cross_entropy, optimizer, (x, y))
        assert_close(np.load("out.npz")["loss"], expected.numpy())
    assert_same_state(pb.load("step.pbk"), model)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("change", [lambda p: p, lambda p: p.run_decompositions({})])
def test_training_from_pt2_with_buffers_and_ties(change):
    def forward(self, x):
        self.count.add_(1)
        return self.second(self.first(x).tanh() * self.count)

    layer = nn.Linear(3, 3)
    model = Formula(forward, first=layer, second=layer, count=nn.Buffer(torch.zeros(()))).double()
    export(copy.deepcopy(model), normal(4, 3), change)
    pullback("compile model.pt2 -o step.pbk --loss mse --lr 0.1")
    step, optimizer = pb.load("step.pbk"), torch.optim.SGD(model.parameters(), 0.1)
    for batch in ((normal(rows, 3), normal(rows, 3)) for rows in (5, 1, 50)):
        expected = eager_step(model, mse_loss, optimizer, batch)
        assert_close(step(*(x.numpy() for x in batch)), expected.numpy())
    assert_same_state(step, model)
    with pytest.raises(pb.ShapeError, match="from 1 to 50, got 51"):
        step(np.ones((51, 3)), np.ones((51, 3)))


@pytest.mark.parametrize("options", [{}, {"prefer_deferred_runtime_asserts_over_guards": True}])
def test_a_pt2_files_guards_are_checked(options, capsys):
    class Model(nn.Linear):
        def forward(self, x, *others):
            is_special = x.shape[0] % 7 == 0 or max(x.shape[0], 3) > others[0].shape[0]
            return super().forward(x) * (2 if is_special else 1) + others[0].sum()

    model, axes = Model(3, 3).double(), {0: torch.export.Dim.AUTO}
    example, shapes = (normal(4, 3), normal(9)), (axes, (axes,))
    program = torch.export.export(model, example, dynamic_shapes=shapes, **options)
    torch.export.save(program, "model.pt2")
    pullback("compile model.pt2 -o model.pbk")
    loaded, x, other = pb.load("model.pbk"), normal(15, 3), normal(15)
    assert_close(loaded(x.numpy(), other.numpy()), model(x, other).detach().numpy())
    for rows, length in [(14, 20), (15, 14)]:
        with pytest.raises(pb.ShapeError, match="traced for other sizes"):
            loaded(np.ones((rows, 3)), np.ones(length))
    assert main(["compile", "model.pt2", "-o", "fixed.pbk", "--size", "batch=14"]) == 1
    assert "expected (batch % 7) != 0" in capsys.readouterr().err


PRIVATE = "--loss mse --lr 1 --max-grad-norm 4 --noise-multiplier 1e-5 --expected-batch-size 8"


@pytest.mark.parametrize("file", ["model.onnx", "model.pt2"])
def test_private_training(file, capsys):
    model, batch = linear_onnx(100, 30), (normal(6, 100), normal(6, 30))
    export(model, batch[0])
    pullback(f"compile {file} -o step.pbk {PRIVATE}")
    losses, rows = each_gradient(model, mse_loss, batch)
    assert rows.norm(dim=1).min() < 4 < rows.norm(dim=1).max()
    noises = []
    for step in (pb.load("step.pbk") for _ in range(2)):
        assert_close(step(*(x.numpy() for x in batch)), losses.mean().numpy())
        moved = flat(model.parameters()) - flat(map(torch.from_numpy, step.state_dict().values()))
        noises.append((8 * moved.detach() - clipped_sum(rows, 4)) / 4e-5)
    assert_standard_normal(torch.stack(noises))
    step.save("step.pbk")
    pullback("inspect step.pbk")
    assert "seed=None; 1 steps so far" in capsys.readouterr().out


def test_private_training_may_count_its_calls_but_not_its_inputs(capsys):
    def model_adding(amount):
        def forward(self, x):
            self.count.add_(amount(x))
            return self.layer(x)

        return Formula(forward, layer=nn.Linear(3, 3), count=nn.Buffer(torch.zeros(())))

    export(model_adding(lambda x: 1), torch.ones(4, 3))
    pullback(f"compile model.pt2 -o step.pbk {PRIVATE}")
    step = pb.load("step.pbk")
    step(np.ones((5, 3), "f"), np.ones((5, 3), "f"))
    assert step.state_dict()["count"] == 1
    export(model_adding(torch.sum), torch.ones(4, 3))
    assert main(f"compile model.pt2 -o step.pbk {PRIVATE}".split()) == 1
    assert "mixes the examples of a batch into the buffer count" in capsys.readouterr().err


def test_private_training_refuses_a_model_that_mixes_examples(capsys):
    export(
        Formula(lambda self, x: self.layer(x - x.mean(0)), layer=nn.Linear(3, 3)), torch.ones(4, 3)
    )
    assert main(f"compile model.pt2 -o step.pbk {PRIVATE}".split()) == 1
    assert "mixes the examples" in capsys.readouterr().err


def test_inspect_loads_no_code_and_emit_c_writes_three_files(capsys, monkeypatch, tmp_path):
    linear_onnx()
    pullback("compile model.onnx -o out --emit c --name net")
    assert {x.name for x in (tmp_path / "out").iterdir()} == {
        "libnet.so",
        "net.h",
        "net.safetensors",
    }
    pullback("compile model.onnx -o model.pbk")
    monkeypatch.delattr(ctypes, "CDLL")
    pullback("inspect model.pbk --all")
    printed = capsys.readouterr().out
    for part in ("function for cpu:", "x: float64[N, 5]", "bias: ", "schedule: ", "memory: "):
        assert part in printed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile missing.onnx -o new", "missing.onnx: cannot read the file"),
        ("compile junk.pt2 -o new", "junk.pt2: expected a file from torch.export.save"),
        ("compile model.onnx -o model.onnx", "got model.onnx, which is an input"),
        ("compile model.onnx -o new --lr 1", "--lr: expected a --loss too"),
        ("compile model.onnx -o new --loss mse --lr nan", "--lr: expected a finite number"),
        ("compile model.onnx -o new --loss mse --max-grad-norm 1", "expected --noise-multiplier"),
        ("compile model.onnx -o new --target cpu:z80", "among x86-64-v4, "),
        ("compile model.onnx -o new --emit c --name ../x", "expected a C identifier"),
        ("compile model.onnx -o new --emit c --target reference", "expected a cpu target"),
        ("compile model.onnx -o no/new", "no/new: cannot write: No such file or directory"),
        (
            "run model.pbk in.npz -o new",
            "in.npz: expected the inputs x; got no x, and the unknown y",
        ),
        ("run model.pbk junk.pt2 -o new", "junk.pt2: expected an .npz file"),
        ("run model.pbk in.npz -o model.pbk", "expected a file of its own"),
        ("inspect model.onnx", "model.onnx: expected a .pbk file"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(line, message, capsys, tmp_path):
    linear_onnx()
    (tmp_path / "junk.pt2").write_bytes(b"junk")
    np.savez("in.npz", y=np.ones((2, 5)))
    if line.startswith("run"):
        pullback("compile model.onnx -o model.pbk")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(line.split()) == 1
    (printed,) = capsys.readouterr().err.splitlines()
    assert message in printed
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_entry_points_of_an_onnx_step(capsys):
    text = """(double[N, 5] x) => (double[N, 3] y) {
        kept = Dropout(x, ratio, training) y = Gemm<transB = 1>(kept, weight, bias) }"""
    model, x, y = linear_onnx(), normal(7, 5), torch.tensor([0, 1, -100, 2, 1, -100, 0])
    pullback("compile model.onnx -o step.pbk --loss cross_entropy --lr 0.1")
    step = pb.load("step.pbk")
    step.accumulate(x[:3], y[:3])
    expected = eager_step(model, cross_entropy, torch.optim.SGD(model.parameters(), 0.1), (x, y))
    assert_close(step(x[3:], y[3:]), expected.numpy())
    assert_close(step.predict(x), model(x).detach().numpy())

    weights = {name: x.numpy() for name, x in model.state_dict().items()}
    onnx.save(model_of(text, ratio=0.5, training=True, **weights), "model.onnx")
    pullback("compile model.onnx -o step.pbk --loss cross_entropy --size N=7")
    assert "no accumulate: cannot join" in capsys.readouterr().out
    pullback("inspect step.pbk")
    assert "predict(x) -> y: float64[7, 3]" in capsys.readouterr().out
    for name, inputs, expected in [
        ("predict", {"x": x}, {"y": model(x)}),
        ("evaluate", {"x": x, "target": y}, {"loss": cross_entropy(model(x), y)}),
    ]:
        np.savez("in.npz", **inputs)
        pullback(f"run step.pbk in.npz -o out.npz --entry-point {name}")
        assert_close(dict(np.load("out.npz")), {k: v.detach().numpy() for k, v in expected.items()})


@pytest.mark.slow
def test_a_pt2_file_from_training_mode_predicts_in_eval_mode():
    norms = nn.BatchNorm1d(2), nn.InstanceNorm1d(2, track_running_stats=True), nn.InstanceNorm1d(2)
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), *norms).double(), normal(4, 2, 3)
    export(copy.deepcopy(model), x)
    pullback("compile model.pt2 -o step.pbk --loss mse --entry-points predict")
    step = pb.load("step.pbk")
    step(x, x)
    model.load_state_dict(step.state_dict())
    assert_close(step.predict(x), model.eval()(x).detach().numpy())


@pytest.mark.slow
def test_an_onnx_batch_norm_in_training_mode_keeps_its_statistics():
    model, x = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).double(), normal(4, 3)
    mode = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    torch.onnx.export(copy.deepcopy(model), (x,), "model.onnx", dynamo=False, **mode)
    pullback("compile model.onnx -o step.pbk --loss mse --entry-points predict")
    step, hidden = pb.load("step.pbk"), model[0](x).detach()
    before = {name: torch.tensor(value) for name, value in step.state_dict().items()}
    step(x, x[:, :2])
    model.load_state_dict(step.state_dict(), strict=False)
    # Unlike torch, ONNX takes the biased variance.
    for name, new in {"mean": hidden.mean(0), "var": hidden.var(0, correction=0)}.items():
        expected = before[f"1.running_{name}"].lerp(new, 0.1)
        np.testing.assert_allclose(getattr(model[1], f"running_{name}"), expected, atol=1e-6)
    np.testing.assert_allclose(step.predict(x), model.eval()(x).detach(), atol=1e-6)


@pytest.mark.slow
def test_a_file_that_hides_its_mode_does_not_predict():
    model = Formula(lambda self, x: self.f(x) * torch.rand_like(x), f=nn.Linear(3, 3)).double()
    export(model, normal(4, 3))
    pullback("compile model.pt2 -o step.pbk --loss mse")
    with pytest.raises(pb.UnsupportedError, match=r"draws random numbers.*export it in eval mode"):
        pb.load("step.pbk").predict(np.ones((2, 3)))


def test_micro_batches_in_float16_overflow_no_sooner_than_the_one_batch():
    text = "(float16[N, 1] x) => (float16[N, 1] y) { y = MatMul(x, weight) }"
    onnx.save(model_of(text, weight=np.zeros((1, 1), "float16")), "model.onnx")
    pullback("compile model.onnx -o step.pbk --loss mse --lr 1 --entry-points accumulate")
    step, x, y = pb.load("step.pbk"), np.full((8, 1), 0.125, "float16"), np.ones((8, 1), "float16")
    step.accumulate(x, y)
    step(x, y)
    assert step.loss_scale == 2**16 and step.state_dict()["weight"] == 0.25
