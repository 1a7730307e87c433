"""Models that are damaged, or beyond a limit."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_models import model_of

import pullback as pb
from pullback.compiler.frontends.onnx import folding, translate
from pullback.compiler.frontends.onnx.importer import import_model
from pullback.compiler.frontends.onnx.reading import read

W = np.float32([1, 2])
FUNCTION = '<domain: "local", opset_import: ["": 20, "local": 1]>'
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 8\n"


def model_with(body, functions="", **constants):
    return model_of(f"(float[2] x) => (y) {{ {body} }} {functions}", w=W, **constants)


def nested_loops(depth, condition=""):
    """Each runs `n` times, and must be unrolled, since the number of its step is an axis."""
    text = f"v{depth} = Sin(a{depth})"
    for i in reversed(range(depth)):
        text = f"d{i} = Identity(c{i})  a{i + 1} = CumSum(s{i + 1}, i{i})  {text}"
        body = f"b (i{i}, c{i}, s{i + 1}) => (d{i}, v{i + 1}) {{ {text} }}"
        text = f"v{i} = Loop(n, {condition}, a{i}) <body = {body}>"
    return f"a0 = Neg(x)  {text}  y = Neg(v0)"


def nested_functions(depth, body):
    functions = [
        f"F{i} (x) => (y) {{ {body.replace('G', f'local.F{i + 1}')} }}" for i in range(depth)
    ]
    functions.append(f"F{depth} (x) => (y) {{ y = Sin(x) }}")
    return model_with("y = local.F0(x)", "".join(FUNCTION + text for text in functions))


def nested_branches(depth):
    branch = "g () => (t) { t = Neg(x) }"
    model = model_with(f"t = If(c) <then_branch = {branch}, else_branch = {branch}>  y = Neg(t)")
    node = model.graph.node[0]
    plain = onnx.NodeProto.FromString(node.SerializeToString())
    for _ in range(depth):
        node = node.attribute[0].g.node[0]
        node.CopyFrom(plain)
    return model


def long_chain():
    model = model_with("y = Neg(x)")
    model.graph.node.extend([helper.make_node("Neg", ["x"], [""])] * 200_000)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (long_chain, "200,000 ONNX nodes.*got 200,001"),
        (lambda: model_with(nested_loops(2), n=1000), "200,000 ONNX nodes"),
        (lambda: model_with(nested_loops(2, "yes"), n=1000, yes=True), "200,000 ONNX nodes"),
        (lambda: model_with(f"n = Add(m, m)  {nested_loops(3)}", m=50), "200,000 ONNX nodes"),
        (lambda: nested_functions(20, "a = G(x)  y = G(a)"), "200,000 ONNX nodes"),
        (lambda: nested_functions(2000, "y = G(x)"), "32 levels"),
        (lambda: nested_branches(40), "32 levels"),
        (lambda: model_with("y = Add(x, v)", v=np.ones([1] * 40, "f")), "32 axes, got 40"),
        (
            lambda: model_with(
                "a = Range(two, n, two)  b = ReduceMin(a)  y = Reshape(x, b)", two=2, n=10**12
            ),
            "elements in a tensor that a shape is computed from",
        ),
    ],
)
def test_a_limit_is_met_before_the_work(make, message, tmp_path, monkeypatch):
    translated, outputs = [], translate.Translator._outputs

    def counted(self, site):
        translated.append(site)
        assert len(translated) < 20
        return outputs(self, site)

    monkeypatch.setattr(translate.Translator, "_outputs", counted)
    (tmp_path / "model.onnx").write_bytes((model := make()).SerializeToString())
    for given in (model, tmp_path / "model.onnx"):
        translated.clear()
        with pytest.raises(pb.LimitError, match=message):
            pb.onnx_backend.prepare(given, target="reference")


def test_recurrent_layers_are_not_unrolled():
    layers = " ".join(
        f"y{i} = LSTM<hidden_size=2>(x{i}, w, w)  x{i + 1} = Squeeze(y{i}, one)" for i in range(30)
    )
    text = f"(float[1000, n, 2] x0) => (x30) {{ {layers} }}"
    model = import_model(read(model_of(text, w=np.ones((1, 8, 2), "f"), one=[1])))
    assert len(model.graph.nodes) < 1000


def test_a_loop_that_ends_early_is_not_held_to_its_trip_count():
    body = "b (i, c, s) => (d, t) { d = Less(i, two)  t = Add(s, w) }"
    model = model_with(f"y = Loop(n, yes, x) <body = {body}>", n=2**62, yes=True, two=2)
    np.testing.assert_array_equal(
        pb.onnx_backend.prepare(model, target="reference").run(W).y, 4 * W
    )


def test_a_long_loop_over_constants_is_left_to_the_run():
    body = "b (i, c, s) => (d, t) { d = Identity(c)  t = Sin(s) }"
    model = model_with(f"a = Loop(n, , k) <body = {body}>  y = Mul(x, a)", n=10**9, k=np.float32(1))
    assert "scan(" in str(import_model(read(model)).graph)


def test_a_huge_constant_is_left_to_the_run(monkeypatch):
    monkeypatch.delattr(folding, "compile_graph")
    body = "a = ConstantOfShape(shape)  b = Cos(a)  c = ReduceSum(b)  y = Mul(x, c)"
    assert import_model(read(model_with(body, shape=[10**6, 10**6]))).outputs["y"].shape == (1, 2)


def tensor(dims=(2,), **fields):
    return TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims, **fields)


def external(location):
    entry = onnx.StringStringEntryProto(key="location", value=location)
    return tensor(data_location=TensorProto.EXTERNAL, external_data=[entry])


@pytest.mark.parametrize(
    ("initializers", "message"),
    [
        ([tensor(raw_data=b"12345")], r"'w' is damaged: expected 8 bytes for float32\[2\], got 5"),
        ([tensor(float_data=[1])], "'w' is damaged: expected 2 elements"),
        ([tensor([-1], float_data=W)], r"expected sizes of at least 0, got \[-1\]"),
        ([numpy_helper.from_array(x, "w") for x in (W, -W)], "got two that differ"),
        ([external("pointer")], "'pointer', is a Git LFS pointer"),
        ([external("x" * 5000)], "cannot read the data of 'w'"),
    ],
)
def test_a_damaged_initializer(initializers, message, tmp_path):
    model = model_with("y = Mul(x, w)")
    model.graph.ClearField("initializer")
    model.graph.initializer.extend(initializers)
    (tmp_path / "pointer").write_bytes(POINTER)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(pb.PullbackError, match=message):
        pb.onnx_backend.prepare(tmp_path / "model.onnx", target="reference")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (POINTER, "got a Git LFS pointer"),
        (model_with("y = Neg(x)").SerializeToString().replace(b"Neg", b"N\xffg"), "in UTF-8"),
        (model_with("w = Neg(x)  y = Neg(w)").SerializeToString(), "no node to give 'w'"),
        (model_of("(float x, float x) => (y) { y = Neg(x) }").SerializeToString(), "one input 'x'"),
    ],
    ids=["pointer", "bytes", "shadow", "twins"],
)
def test_a_damaged_file(content, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(pb.PullbackError, match=message):
        read(tmp_path / "model.onnx")


def test_an_output_may_be_listed_twice():
    model = model_of("(float[2] x) => (y, y) { y = Neg(x) }")
    np.testing.assert_array_equal(
        pb.onnx_backend.prepare(model, target="reference").run(W), [-W, -W]
    )
