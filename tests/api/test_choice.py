"""What `pullback grad` and `pullback compile` train."""

import re
from collections import OrderedDict

import numpy as np
import onnx
import pytest
import torch
from onnx_models import model_of
from onnx_running import random_array
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import pullback as pb
from pullback.choosing import print_choice
from pullback.cli import main
from pullback.compiler.frontends.onnx.importer import import_model
from pullback.compiler.frontends.onnx.reading import read
from pullback.compiler.frontends.torch.model_file import exported_model
from pullback.compiler.training.choice import choose_variables
from pullback.ir.errors import ArgumentError

ANGLES = np.outer(np.arange(4), [1, 0.1]).astype("float32")
TENSORS = {
    "a": random_array(4),
    "b": 1 + random_array(4, seed=1) ** 2,
    "c": random_array(4, seed=2),
    "w": random_array(4, 4),
    "centres": random_array(3, 1, 4),
    "cosines": np.cos(np.tile(ANGLES, 2)),
    "sines": np.sin(np.tile(ANGLES, 2)),
    "both": np.concatenate([np.sin(ANGLES), np.cos(ANGLES)], 1),
    "mask": np.triu(np.full((4, 4), -np.inf, "float32"), 1),
    "triangle": np.tri(4, dtype="float32"),
    "ones": np.ones((4, 4), "float32"),
    "zeros": np.zeros((4, 4), "float32"),
    "identity": np.eye(4, dtype="float32"),
    "v": random_array(4, 4, seed=3),
    "epsilon": np.full(1, 1e-5, "float32"),
    "steps": np.arange(4, dtype="float32") / 10,
    "token": random_array(1, 4, seed=7),
    "val_7": random_array(4, seed=4),
    "val_8": random_array(4, 4, seed=6),
    "Constant_output_0": random_array(4, 4, seed=5),
}
ROTATE = "u = Cos(t)  s = Sin(t)  p = Mul(h, u)  q = Add(p, s)  y = MatMul(q, v)"


@pytest.mark.parametrize(
    ("body", "trained"),
    [
        ("s = Sub(x, a)  y = MatMul(s, w)", "w"),
        ("s = Div(x, b)  y = MatMul(s, w)", "w"),
        ("s = Sub(x, a)  t = Mul(s, b)  y = MatMul(t, w)", "w"),
        ("s = Sub(x, a)  t = Div(s, b)  y = Mul(t, c)", "c"),
        ("s = Sub(h, a)  r = Sqrt(b)  t = Div(s, r)  y = Mul(t, c)", "c w"),
        (f"f = Cast<to=1>(positions)  t = Mul(f, a)  {ROTATE}", "w v"),
        ("p = Mul(h, cosines)  y = Add(p, sines)", "w"),
        ("y = Add(h, both)", "w"),
        ("s = Mul(h, triangle)  y = Add(s, mask)", "w"),
        ("s = Mul(x, a)  t = Add(s, c)  y = MatMul(t, w)", "w"),
        ("s = Mul(h, a)  y = Add(s, c)", "w"),
        ("s = Gemm(x, w, a)  y = Add(s, c)", "a w"),
        ("s = Abs(h)  t = Add(s, epsilon)  y = MatMul(t, v)", "w v"),
        ("s = Mul(h, steps)  y = MatMul(s, v)", "w v"),
        ("s = Mul(h, val_7)  y = MatMul(s, v)", "w v"),
        ("y = MatMul(h, Constant_output_0)", "w"),
        ("s = Mul(h, a)  y = Add(x, s)", "w"),
        ("s = Concat<axis=0>(val_8, x)  y = MatMul(s, w)", "w"),
        # These only look alike.
        ("s = Concat<axis=0>(token, x)  y = MatMul(s, w)", "w token"),
        ("s = Mul(h, val_7)  t = Add(x, s)  y = MatMul(t, v)", "w v val_7"),
        ("y = Sub(x, a)", "a"),
        ("s = Mul(x, a)  y = Add(s, c)", "a c"),
        ("y = Add(h, epsilon)", "w epsilon"),
        ("s = Sub(h, a)  y = MatMul(s, v)", "a w v"),
        ("s = Div(h, b)  y = MatMul(s, v)", "b w v"),
        ("s = Tanh(h)  t = Add(s, val_8)  y = MatMul(t, v)", "w v val_8"),
        ("s = Add(x, v)  y = MatMul(s, w)", "w v"),
        ("s = Sqrt(h)  t = Div(h, s)  u = Mul(t, val_7)  y = Add(u, steps)", "w steps val_7"),
        ("s = Sub(x, centres)  y = MatMul(s, w)", "w centres"),
        (f"t = Identity(a)  {ROTATE}", "a w v"),
        (f"t = Mul(h, a)  {ROTATE}", "a w v"),
        ("t = Mul(h, a)  s = Sin(t)  y = MatMul(s, v)", "a w v"),
        ("s = Mul(h, ones)  t = Add(s, zeros)  y = MatMul(t, identity)", "w ones zeros identity"),
    ],
)
def test_constants_are_told_by_their_role(body, trained):
    text = f"(float[4, 4] x, int64[4, 1] positions) => (y) {{ h = MatMul(x, w)  {body} }}"
    used = {name: x for name, x in TENSORS.items() if re.search(rf"\b{name}[,)]", text)}
    if "(h" not in body:
        text = text.replace("h = MatMul(x, w)", "")
        used = {name: x for name, x in used.items() if name != "w" or re.search("w[,)]", body)}
    assert [*choose_variables(import_model(read(model_of(text, **used))))] == trained.split()


def test_what_torch_has_noted_goes_first():
    text = (
        "(float[4, 4] x) => (y) { s = Sub(x, a)  t = Add(s, b)  u = Mul(t, c)  y = MatMul(u, w) }"
    )
    model = model_of(text, **{name: TENSORS[name] for name in "abcw"})
    signature = "p_a: PARAMETER target='a'\np_fc_weight: PARAMETER target='fc.weight'"
    model.graph.metadata_props.add(
        key="pkg.torch.export.ExportedProgram.graph_signature", value=signature
    )
    kind = "pkg.torch.export.graph_signature.InputSpec.kind"
    folded = "pkg.onnxscript.optimizer.folded_from"
    for name, key, value in [
        ("a", kind, "PARAMETER"),
        ("b", kind, "BUFFER"),
        ("c", folded, "['arange', 'b']"),
        ("w", folded, "['fc.weight']"),
    ]:
        model.graph.value_info.add(name=name).metadata_props.add(key=key, value=value)
    assert import_model(read(model)).weights == ["a", "w"]


class Mixed(nn.Module):
    """With buffers and parameters in like places."""

    def __init__(self):
        super().__init__()
        for name, shape in {"a": (3, 1, 1), "b": (3, 1, 1), "std": 2, "mean": 2, "eps": 1}.items():
            self.register_buffer(name, torch.zeros(shape))
        block = nn.Sequential(nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8))
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 1), FrozenBatchNorm2d(8), block)
        self.token, self.gamma = nn.Parameter(torch.zeros(1, 1, 8)), nn.Parameter(torch.zeros(8))
        self.layers = nn.ModuleList([nn.Linear(8, 8), nn.LayerNorm(8)])
        self.head = nn.Linear(8, 2)
        for x in self.state_dict().values():
            x.uniform_(1, 2)
        self.register_buffer("steps", torch.arange(17.0)[:, None] / 4)

    def forward(self, x):
        h = self.stem(x * self.a + self.b).flatten(2).transpose(1, 2)
        h = torch.cat([self.token.expand(h.shape[0], -1, -1), h], 1)
        h = h + self.gamma * self.layers[0](h).tanh() * self.steps
        return self.head(self.layers[1](h / (h.abs() + self.eps))) * self.std + self.mean


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_torch_models_parameters_are_trained_and_known_by_their_names(tmp_path, dynamo):
    network, path = Mixed().eval(), tmp_path / "m.onnx"
    older = {"opset_version": 14, "input_names": ["x"], "dynamic_axes": {"x": [0]}}
    options = {"dynamic_shapes": [{0: "n"}]} if dynamo else older
    torch.onnx.export(network, (torch.randn(2, 3, 4, 4),), path, dynamo=dynamo, **options)
    model = import_model(read(path))

    def chosen(*options):
        return {model.old_names.get(name, name) for name in choose_variables(model, *options)}

    assert chosen() == dict(network.named_parameters()).keys()
    assert "head.weight" not in model.state and chosen(["head.*"]) == {"head.weight", "head.bias"}
    assert chosen([], ["stem.*", "layers.*", "head.weight"]) == {"token", "gamma", "head.bias"}


LAYERS = """(float[n, 4] x) => (float[n, 4] y) {
    s = Sub(x, "fc.mean")  t = MatMul(s, "fc.0")  u = MatMul(t, "fc.1")  y = Add(u, "bias[0]") }"""


@pytest.fixture
def grad(tmp_path, capsys):
    square = TENSORS["w"]
    tensors = {"fc.mean": TENSORS["a"], "fc.0": square, "fc.1": square.T, "bias[0]": TENSORS["b"]}
    onnx.save(model_of(LAYERS, **tensors), tmp_path / "m.onnx")

    def run(*options):
        status = main(["grad", str(tmp_path / "m.onnx"), "-o", str(tmp_path / "g.onnx"), *options])
        outputs = [] if status else onnx.load(tmp_path / "g.onnx").graph.output[1:]
        return [y.name.removesuffix("_grad") for y in outputs], "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ("", "fc.0 fc.1 bias[0]"),
        ("--wrt fc.*", "fc.0 fc.1"),
        ("--wrt fc.mean x bias[0] fc.[1]", "fc.mean x bias[0] fc.1"),
        ("--freeze fc.*", "bias[0]"),
        ("--wrt * fc.1 --freeze *0 --freeze b*", "fc.1"),
    ],
)
def test_names_and_patterns(grad, options, trained):
    assert grad("--no-check", *options.split())[0] == trained.split()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--freeze b*", "trained: fc.* (2)\n  frozen:  bias[0]\n  frozen by default: fc.mean\n"),
        ("--wrt fc.0 fx.*", "--wrt: expected a tensor's name or a pattern that matches one"),
        ("--freeze fc.2", "got 'fc.2'; the nearest names are fc.1, fc.0"),
        ("--wrt *mean", "matches only others, such as fc.mean; name those in full"),
        ("--freeze fc.? b*", "got none; --wrt can name others, such as fc.mean, x"),
    ],
)
def test_messages(grad, options, message):
    assert message in grad("--no-check", *options.split())[1]


def test_a_printed_pattern_fits_no_tensor_of_another_line(capsys):
    blocks = (nn.Sequential(*(nn.Linear(2, 2, False) for _ in "ab")) for _ in "abc")
    program = torch.export.export(nn.Sequential(*blocks), (torch.randn(3, 2),))
    model = exported_model(program, {}, ())
    print_choice(model, choose_variables(model, (), ["0.*"]))
    expected = "  trained: 1.*.weight (2), 2.*.weight (2)\n  frozen:  0.*.weight (2)\n"
    assert capsys.readouterr().out == expected


def test_a_long_choice_is_printed_whole(capsys):
    names = [f"layer_{letter}" for letter in "abcdefghijkl"]
    network = nn.Sequential(OrderedDict((name, nn.Linear(2, 2, False)) for name in names))
    model = exported_model(torch.export.export(network, (torch.randn(3, 2),)), {}, ())
    print_choice(model, choose_variables(model))
    assert capsys.readouterr().out.split() == ["trained:", *(f"{name}.weight" for name in names)]


def test_an_exported_program_tells_by_itself():
    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
    network = nn.Sequential(*layers).eval()
    network[0].requires_grad_(False)
    network[2].weight = network[0].weight
    program = torch.export.export(network, (torch.randn(3, 4),))

    def chosen(wrt=(), freeze=()):
        return [*choose_variables(exported_model(program, {}, wrt), wrt, freeze)]

    assert chosen() == ["1.weight", "1.bias", "2.bias"]
    assert chosen(["1.*"]) == ["1.weight", "1.bias"]
    assert chosen(["2.*", "1.running_mean"]) == ["2.bias", "0.weight", "1.running_mean"]
    assert chosen(["*"], ["[12].*"]) == ["0.bias"]
    with pytest.raises(ArgumentError, match="name those in full"):
        chosen(["*.running_*"])


@pytest.mark.slow
def test_a_compiled_step_changes_only_what_was_chosen(grad, tmp_path, capsys):
    command = ["compile", str(tmp_path / "m.onnx"), "-o", str(tmp_path / "s.pbk"), "--freeze", "*1"]
    assert main(command) and "--freeze: expected a --loss too" in capsys.readouterr().err
    assert not main([*command, "--loss", "mse"])
    assert "trained: fc.0, bias[0]\n" in capsys.readouterr().out
    step = pb.load(tmp_path / "s.pbk")
    before = {name: x.copy() for name, x in step.state_dict().items()}
    step(random_array(2, 4), random_array(2, 4, seed=1))
    changed = {name for name, x in step.state_dict().items() if (x != before[name]).any()}
    assert changed == {"fc.0", "bias[0]"}
