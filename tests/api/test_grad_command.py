"""`pullback grad`: its files run in stock onnxruntime, against torch's autograd."""

import copy
import os
import re

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx_models import model_of
from onnx_node_cases import node_cases
from onnx_running import OnnxFile, random_array

from pullback.cli import main
from pullback.compiler.frontends.onnx.rules.table import RULES, Rule
from pullback.ir import primitives as p

WEIGHTS = {
    "filters": random_array(4, 3, 3, 3),
    "scale": random_array(4),
    "shift": random_array(4, seed=1),
    "mean": random_array(4, seed=2),
    "variance": 1 + random_array(4, seed=3) ** 2,
    "head": random_array(5, 4),
    "unused": random_array(2),
    "half": np.float32(0.5),
    "scales": np.float32([1, 1, 2, 2]),
}
TRAINED = ["filters", "scale", "shift", "head"]
CNN = """(float["batch size", 3, height, width] x) => (float["batch size", 5] y) {
    large = Resize(x, , scales)
    a = Conv<strides=[2, 2]>(large, filters)
    b = BatchNormalization(a, scale, shift, mean, variance)
    c = Tanh(b)  d = GlobalAveragePool(c)  e = Flatten(d)  f = Mul(e, half)
    y = Gemm<transB=1>(f, head)
}"""


def cnn_in_torch(x):
    w = {
        name: torch.tensor(value, requires_grad=name in TRAINED) for name, value in WEIGHTS.items()
    }
    w["x"] = torch.tensor(x, requires_grad=True)
    a = F.conv2d(F.interpolate(w["x"], scale_factor=2), w["filters"], stride=2)
    b = F.batch_norm(a, w["mean"], w["variance"], w["scale"], w["shift"])
    return F.linear(b.tanh().mean((2, 3)) / 2, w["head"]), w


@pytest.fixture
def source(tmp_path):
    onnx.save(model_of(CNN, **WEIGHTS), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def grad(tmp_path):
    def run(source, *options, output="grad.onnx"):
        assert main(["grad", str(source), "-o", str(tmp_path / output), *map(str, options)]) == 0
        return OnnxFile(tmp_path / output)

    return run


@pytest.fixture
def refusal(tmp_path, capsys):
    """The one line that the command fails with. It must name the model, and write nothing."""

    def run(source, *options):
        output = tmp_path / "grad.onnx"
        output.write_bytes(b"old")
        before = set(tmp_path.iterdir())
        assert main(["grad", str(source), "-o", str(output), *map(str, options)]) == 1
        assert (output.read_bytes(), set(tmp_path.iterdir())) == (b"old", before)
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith(f"pullback grad: {source}: ")
        return line

    return run


def test_by_default_every_weight_and_no_setting(grad, source, capsys):
    file = grad(source)
    assert capsys.readouterr().out.count("checked") == 3
    signature = [(x.name, x.shape) for x in file.session.get_inputs()]
    assert signature == [("x", ["batch size", 3, "height", "width"]), ("y_grad", ["batch size", 5])]
    for x in (random_array(1, 3, 4, 7), random_array(6, 3, 5, 2)):
        (y, w), seed = cnn_in_torch(x), random_array(len(x), 5)
        y.backward(torch.tensor(seed))
        expected = {"y": y.detach(), **{f"{name}_grad": w[name].grad for name in TRAINED}}
        torch.testing.assert_close({k: torch.tensor(v) for k, v in file(x, seed).items()}, expected)


@pytest.mark.parametrize("opset", [14, 17, 23])
@pytest.mark.parametrize(
    ("loss", "target"), [("cross_entropy", np.array([4, 0])), ("mse", random_array(2, 5))]
)
def test_a_loss_chosen_variables_and_an_opset(grad, source, loss, target, opset):
    wrt = ["x", "head"] if opset >= 16 else ["head"]
    file = grad(source, "--loss", loss, "--opset", opset, "--wrt", *wrt, "half", "unused")
    assert [(entry.domain, entry.version) for entry in file.model.opset_import] == [("", opset)]
    x = random_array(2, 3, 4, 4)
    (y, w), got = cnn_in_torch(x), file(x, target)
    value = {"cross_entropy": F.cross_entropy, "mse": F.mse_loss}[loss](y, torch.tensor(target))
    value.backward()
    assert list(got) == ["y", "loss", *(f"{name}_grad" for name in (*wrt, "half", "unused"))]
    np.testing.assert_allclose(got["loss"], value.item(), rtol=1e-5)
    for name in wrt:
        np.testing.assert_allclose(got[f"{name}_grad"], w[name].grad, atol=1e-6)
    assert not got["unused_grad"].any()


def test_a_gradient_graph_is_differentiated_again(grad, source, tmp_path):
    grad(source, "--loss", "mse", "--wrt", "filters", "--size", "height=4", "--size", "width=5")
    file = grad(tmp_path / "grad.onnx", "--wrt", "filters", output="second.onnx")
    x, target, way = random_array(2, 3, 4, 5), random_array(2, 5), random_array(4, 3, 3, 3, seed=1)
    y, w = cnn_in_torch(x)
    loss = F.mse_loss(y, torch.tensor(target))
    (slope,) = torch.autograd.grad(loss, w["filters"], create_graph=True)
    (product,) = torch.autograd.grad(slope, w["filters"], torch.tensor(way))
    got = file(x, target, 0 * target, np.float32(0), way)
    np.testing.assert_allclose(got["filters_grad_2"], product, atol=1e-5 * product.abs().max())


def test_axes_that_must_agree_are_checked(grad, tmp_path):
    text = (
        '(float["a b", 2] x, float["a b", 2] z) => (y) { t = Add(x, z)  y = Concat<axis=0>(t, t) }'
    )
    onnx.save(model_of(text), tmp_path / "model.onnx")
    file = grad(tmp_path / "model.onnx", "--wrt", "x")
    for lengths, message in [
        ((3, 1, 6), "axis 0 of z to have the size a b, like axis 0 of x"),
        ((1, 3, 2), "axis 0 of z to have the size a b"),
        ((3, 3, 7), r"axis 0 of y_grad to have the size 2\*a b"),
    ]:
        with pytest.raises(Exception, match=message):
            file(*(random_array(n, 2) for n in lengths))


def test_dropout_in_training_mode_takes_a_key(grad, tmp_path):
    text = "(float[n] x) => (float[n] y) { y = Dropout(x, half, yes) }"
    onnx.save(model_of(text, half=np.float32(0.5), yes=True), tmp_path / "model.onnx")
    file, ones = grad(tmp_path / "model.onnx", "--wrt", "x"), np.ones(100, "float32")
    assert [x.name for x in file.session.get_inputs()] == ["x", "y_grad", "random_key"]
    first, second = file(ones, ones, 1), file(ones, ones, 2)
    np.testing.assert_array_equal(first["y"], first["x_grad"])
    assert set(first["y"]) == {0, 2} and (first["y"] != second["y"]).any()


def test_a_recurrent_layer_keeps_its_length_dynamic_unless_told(grad, tmp_path):
    text = "(float[time, n, 3] x) => (y) { y = RNN<hidden_size=2>(x, w, r) }"
    path = tmp_path / "model.onnx"
    onnx.save(model_of(text, w=random_array(1, 2, 3), r=random_array(1, 2, 2)), path)
    assert grad(path).session.get_inputs()[0].shape == ["time", "n", 3]
    assert grad(path, "--size", "time=4").session.get_inputs()[0].shape == [4, "n", 3]


@pytest.mark.slow
def test_one_node_test_of_each_operator_passes_the_self_check(tmp_path, capsys):
    """Which compares with onnxruntime's own kernel, and with finite differences."""
    checked = set()
    for case in node_cases().values():
        (node, *others), (values, results) = case.model.graph.node, case.data_sets[0]
        arrays = [x for x in (*values, *results) if isinstance(x, np.ndarray | np.generic)]
        is_plain = len(arrays) == len(values) + len(results) and not others
        if node.op_type in checked or node.op_type not in RULES or not is_plain or not values:
            continue
        if values[0].dtype == results[0].dtype == np.float32:
            model = copy.deepcopy(case.model)
            names = [x.name for x in model.graph.input]
            model.graph.initializer.extend(
                map(onnx.numpy_helper.from_array, map(np.asarray, values), names)
            )
            onnx.save(model, tmp_path / "model.onnx")
            command = ["grad", str(tmp_path / "model.onnx"), "-o", str(tmp_path / "grad.onnx")]
            failed, error = main([*command, "--wrt", names[0]]), capsys.readouterr().err
            assert not failed or re.search("Unsupported|shape depends", error), error
            checked |= set() if failed else {node.op_type}
    assert len(checked) > 100


def test_a_wrong_rule_is_caught(refusal, source, monkeypatch):
    monkeypatch.setitem(RULES, "Tanh", {1: Rule(lambda x: x.map("sigmoid"), [], [])})
    assert "differ from those of the imported model" in refusal(source)


def test_a_wrong_derivative_is_caught(refusal, grad, source, monkeypatch):
    wrong = p.pointwise.ScalarFunction(1, "f", lambda g, y, x: [g * (1.01 - y * y)])
    monkeypatch.setitem(p.SCALAR_FUNCTIONS, "tanh", wrong)
    assert "where finite differences give" in refusal(source)
    grad(source, "--no-check")


def test_an_example_serves_where_made_up_inputs_do_not(refusal, grad, tmp_path):
    text = "(int64[n] i) => (y) { j = Sub(i, offset)  y = Gather(table, j) }"
    path = tmp_path / "model.onnx"
    onnx.save(model_of(text, offset=100, table=random_array(4)), path)
    assert "found no inputs" in refusal(path)
    np.savez(tmp_path / "example.npz", i=[100, 103])
    got = grad(path, "--example", tmp_path / "example.npz")([101, 101], np.float32([1, 2]))
    np.testing.assert_array_equal(got["table_grad"], [0, 3, 0, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--wrt", "filter"], "got 'filter'; the nearest names are filters"),
        (["--wrt", "scales"], "on which a shape depends"),
        (["--size", "depth=3"], "among ['batch size', 'height', 'width'], got 'depth'"),
        (["--opset", "9"], "expected an opset from 14"),
        (["--opset", "14", "--wrt", "x"], "at least 16, for ScatterElements, got 14"),
    ],
)
def test_bad_options(refusal, source, options, message):
    assert message in refusal(source, *options)


def test_bad_files(refusal, source, tmp_path):
    whole = source.read_bytes()
    assert "No such file" in refusal(tmp_path / "missing.onnx")
    assert "Is a directory" in refusal(tmp_path)
    source.write_bytes(b"")
    assert "empty file" in refusal(source)
    for length in [*range(1, len(whole) - 60, 97), 2, whole.rindex(b"B\x04\n\x00")]:
        source.write_bytes(whole[:length])
        assert re.search("truncated|expected a whole ONNX model", refusal(source))
    onnx.save(model_of("(float[2] x) => (y) { a = Add(x, y)  y = Relu(a) }"), source)
    assert "without a cycle" in refusal(source)


@pytest.fixture
def external(tmp_path):
    """A model in a folder of its own, and a way to say where its data is."""
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    options = {"save_as_external_data": True, "location": "data", "size_threshold": 64}
    onnx.save(model_of(CNN, **WEIGHTS), path, **options)

    def relocated(location):
        model = onnx.load(path, load_external_data=False)
        for entry in (entry for x in model.graph.initializer for entry in x.external_data):
            entry.value = str(location) if entry.key == "location" else entry.value
        path.write_bytes(model.SerializeToString())
        return path

    return relocated


def test_external_data(grad, refusal, external):
    path, x = external("data"), random_array(2, 3, 4, 4)
    got = grad(path)(x, random_array(2, 5))
    np.testing.assert_allclose(got["y"], cnn_in_torch(x)[0].detach(), atol=1e-6)
    os.truncate(path.with_name("data"), 100)
    assert "the external data of 'filters' is truncated" in refusal(path)
    path.with_name("data").unlink()
    assert "the external data of 'filters' is missing" in refusal(path)


def test_external_data_outside_the_folder_is_refused(refusal, external, tmp_path):
    outside = (tmp_path / "folder" / "data").rename(tmp_path / "data")
    (tmp_path / "folder" / "link").symlink_to(outside)
    for location in ("../data", outside, "link"):
        assert "outside the model's folder" in refusal(external(location))


def test_a_download_caches_links_are_followed(grad, external, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for file in external("data").parent.iterdir():
        blob = file.rename(file.with_suffix(".blob"))
        (tmp_path / "snapshot" / file.name).symlink_to(blob)
    assert "filters_grad" in grad(tmp_path / "snapshot" / "model.onnx")(
        random_array(1, 3, 4, 4), random_array(1, 5)
    )
