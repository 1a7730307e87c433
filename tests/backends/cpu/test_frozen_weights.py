"""What depends on frozen weights alone is computed once, and is never stale."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
import torch
from c_library import OK, Library
from eager_training import assert_close, eager_step, normal
from onnx_models import model_of
from torch import nn
from torch.nn.functional import mse_loss

import pullback as pb
from pullback import cli, ir, onnx_backend, ops
from pullback.compiler import driver

NETWORK = """(float[n, 24, 16, 15] x) => (float[n, 21] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, filters)
    b = BatchNormalization(a, scale, shift, mean, variance)
    c = Relu(b)
    d = Conv<group = 40, strides = [2, 2]>(c, depthwise)
    e = Flatten(d)
    y = Gemm<transB = 1>(e, head, bias)
}"""
SHAPES = {"filters": (40, 24, 3, 3), "depthwise": (40, 1, 3, 3), "head": (21, 1960), "bias": (21,)}
SHAPES |= dict.fromkeys(["scale", "shift", "mean", "variance"], (40,))
X = np.random.default_rng(9).standard_normal((3, 24, 16, 15), "float32")


def weights(seed):
    rng = np.random.default_rng(seed)
    drawn = {name: rng.standard_normal(shape, "float32") for name, shape in SHAPES.items()}
    return drawn | {"variance": 1 + drawn["variance"] ** 2}


def assert_right(y, values, x=X):
    model = model_of(NETWORK, **values).SerializeToString()
    (expected,) = onnxruntime.InferenceSession(model).run(None, {"x": x})
    np.testing.assert_allclose(y, expected, atol=1e-4 * abs(expected).max())


def parts(report):
    once, _, each_call = report.partition("run once for each set of weights")
    return once, each_call


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    onnx.save(model_of(NETWORK, **weights(0)), source := folder / "model.onnx")
    assert cli.main(["compile", str(source), "-o", str(folder / "model.pbk")]) == 0
    assert cli.main(["compile", str(source), "--emit", "c", "-o", str(folder)]) == 0
    return folder


def test_calls_neither_transform_nor_pack_nor_take_roots(folder):
    once, each_call = parts(pb.load(folder / "model.pbk").explain())
    for work in (r"filters\.transformed <- ", "panels <- head", "<- variance", "<- depthwise"):
        assert re.search(work, once) and not re.search(work, each_call)
    assert not re.search("packing (broadcast and )?vectors", each_call)


def test_a_loaded_file_follows_each_weight_that_is_replaced(folder, tmp_path):
    program, other, values = (
        pb.load(folder / "model.pbk"),
        pb.load(folder / "model.pbk"),
        weights(0),
    )
    assert program(X[:0]).shape == (0, 21)
    assert_right(other(X), values)
    for name, new in weights(1).items():
        assert_right(program(X), values)
        values[name] = new
        program.load_state_dict(values)
    program.save(tmp_path / "new.pbk")
    again = pb.load(tmp_path / "new.pbk")
    np.testing.assert_equal(again.state_dict(), values)
    np.testing.assert_array_equal(again(X), program(X))
    assert_right(program(X[:1]), values, X[:1])
    assert_right(other(X), weights(0))


def test_a_library_notices_writes_through_a_pointer_that_it_gave_long_ago(folder):
    library, values, y = Library(folder), weights(0), np.empty((3, 21), "float32")
    assert library.open(3) == OK
    pointers = {}
    for seed in (1, 2):
        for name, new in weights(seed).items():
            assert library.run(x=X, y=y) == OK
            assert_right(y, values)
            if name not in pointers:
                pointers[name] = library.find(name, "float32")
            pointers[name][...] = values[name] = new
    assert library.save("new.safetensors") == OK
    np.testing.assert_equal(safetensors.numpy.load_file(folder / "new.safetensors"), values)
    assert library.open(3, file="new.safetensors") == library.run(x=X, y=y) == OK
    assert_right(y, values)
    library.close()


def test_an_initializer_is_overridden_for_one_call_only():
    rng = np.random.default_rng(0)
    x, w, other = (rng.standard_normal((20, 20), "float32") for _ in range(3))
    text = "(float[20, 20] x, float[20, 20] w) => (float[20, 20] y) { y = MatMul(x, w) }"
    prepared = onnx_backend.prepare(model_of(text, w=w))
    for feed in ({"w": other}, {}, {"w": other * 2}, {}):
        (y,) = prepared.run({"x": x, **feed})
        np.testing.assert_allclose(y, x @ feed.get("w", w), atol=1e-4)


def test_constants_are_prepared_by_one_of_several_first_callers():
    w = np.random.default_rng(0).standard_normal((300, 200))
    xs = np.random.default_rng(1).standard_normal((8, 16, 200))
    graph = ir.trace(lambda x: x @ ops.tanh(w).T, {"x": ir.TensorType((16, 200), w.dtype)})
    program = driver.compile_graph(graph)
    assert "tanh" not in parts(program.executable.explain())[1]
    with ThreadPoolExecutor(8) as pool:
        found = [y for (y,) in pool.map(program, xs)]
    np.testing.assert_allclose(found, xs @ np.tanh(w).T, atol=1e-10)


def test_wide_products_share_one_evaluation_of_their_rows():
    draw = np.random.default_rng(0).standard_normal
    x, u, v = draw((9, 20)), draw((20, 520)), draw((20, 515))

    def heads(x):
        return (x / 3) @ u, (x / 3) @ v, (x / 5) @ v

    compiled = pb.compile(heads, dynamic_axes={"x": {0: "n"}})
    for rows in (x, x[:1], x[:0]):
        for found, expected in zip(compiled(rows), heads(rows), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-12)
    assert compiled.explain().count("rows <- ") == 2


def test_a_table_far_larger_than_its_source_is_not_kept():
    def distances(x, points):
        return x @ ops.exp(ops.exp(points[:, None] - points)).sum(1)

    def pairs(x, points):
        return x @ ops.sin(points[:, None] * points)

    types = {"x": ir.TensorType((8, 200), X.dtype), "points": ir.TensorType((200,), X.dtype)}
    for function in (distances, pairs):
        stage = driver.compile_graph(ir.trace(function, types), frozen=[1]).executable
        assert (0 < stage.linkable.prepared_bytes < 1000) == (function is distances)
        assert stage.linkable.prepared_bytes < 1000


@pytest.mark.slow
def test_a_saved_step_prepares_only_the_layers_that_it_does_not_train(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 24), nn.Tanh(), nn.Linear(24, 27)).double()
    model[2].requires_grad_(False)
    optimizer, batch = torch.optim.SGD(model[0].parameters(), 0.5), (normal(16, 20), normal(16, 27))
    live = pb.train_step(model, mse_loss, optimizer, batch)
    live.save(tmp_path / "step.pbk")
    step = pb.load(tmp_path / "step.pbk")
    once, _ = parts(step.explain())
    assert "2.weight" in once and "0.weight" not in once
    for _ in range(3):
        twin, twin_optimizer = copy.deepcopy((model, optimizer))
        expected = eager_step(twin, mse_loss, twin_optimizer, batch)
        losses = [step(*(x.numpy() for x in batch)), live(*batch)]
        np.testing.assert_allclose(losses, [expected] * 2, rtol=1e-10)
        assert_close(model.state_dict(), twin.state_dict())
        # A live tensor is read at each call, even where no version counter tells of a write.
        model[2].weight.numpy()[...] *= -0.5
        step.load_state_dict(model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("columns", [17, 40, 96])
@pytest.mark.parametrize(("taps", "stride", "groups"), [(1, 1, 1), (3, 1, 1), (3, 2, 2)])
def test_panels_keep_to_their_buffers(fenced, columns, taps, stride, groups):
    draw = np.random.default_rng(0).standard_normal
    w, bias = draw((columns * groups, 26 // groups, taps, taps), "f"), draw(columns * groups, "f")
    x = draw((2, 26, 11, 9), "f")

    def layer(x):
        return ops.relu(ops.conv2d(x, w, bias, stride=stride, padding=taps // 2, groups=groups))

    tensors = (torch.tensor(a).double() for a in (x, w, bias))
    expected = torch.conv2d(*tensors, stride, taps // 2, 1, groups).relu()
    compiled = fenced(layer, dynamic_axes={"x": {0: "n"}})
    np.testing.assert_allclose(compiled(x), expected, atol=1e-4 * expected.max().item())
    assert parts(compiled.explain())[1]


@pytest.mark.slow
def test_winograd_on_images_of_any_size(fenced):
    draw = np.random.default_rng(0).standard_normal
    w = draw((40, 24, 3, 3), "f")
    compiled = fenced(lambda x: ops.conv2d(x, w, padding=1), dynamic_axes={"x": {2: "h", 3: "w"}})
    for image in [(21, 26), (1, 1), (4, 8), (35, 2)]:
        x = draw((2, 24, *image), "f")
        x[1, 3, -1:, -1] = np.nan
        padded = np.pad(x.astype(float), [(0, 0), (0, 0), (1, 2), (1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, :-1]
        np.testing.assert_allclose(
            compiled(x), np.einsum("nchwij,fcij->nfhw", windows, w), atol=1e-3
        )
    assert "where needed" in compiled.explain()


@pytest.mark.slow
def test_tuning_leaves_no_made_up_weights_behind(folder):
    source, path = str(folder / "model.onnx"), str(folder / "tuned.pbk")
    assert cli.main(["compile", source, "--tune", "--size", "n=3", "-o", path]) == 0
    assert_right(pb.load(path)(X), weights(0))
