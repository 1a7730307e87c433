"""pullback.compile and pullback.op on numpy arrays."""

import copy
import gc
import pickle
import time

import numpy as np
import onnxruntime
import pytest
import torch
from compilations import compilations
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
from pullback import ops

X = np.random.default_rng(0).standard_normal((4, 3))


@pb.op
def softplus(x):
    return ops.log(1 + ops.exp(x))


def test_the_gradient_of_an_own_operator():
    gradient = pb.compile(pb.grad(lambda x: ops.sum(softplus(x))), target="cpu")
    assert_allclose(gradient(X), 1 / (1 + np.exp(-X)), rtol=1e-12, strict=True)
    assert_allclose(softplus(X), np.logaddexp(0, X), rtol=1e-12, strict=True)


def test_an_operator_stays_a_call_and_keeps_its_rule():
    @pb.op(target="reference")
    def rounded(x, *, step=1.0):
        return ops.round(x / step) * step

    @rounded.backward
    def _(grad, x, *, step):
        return grad

    loss = pb.compile(lambda x: ops.sum(rounded(x, step=0.5) * x), target="reference")
    assert "call(%x, @rounded)" in loss.explain(X)
    assert_allclose(pb.compile(pb.grad(loss), "reference")(X), np.round(2 * X) / 2 + X)


def test_a_function_is_traced_once_for_each_signature():
    seen = []

    @pb.compile(target="reference")
    def scaled(x, factor=2):
        seen.append(factor)
        return x * factor

    for x in (X, X + 1, X.T.copy().T, X[:2], X.astype("float32")):
        assert_allclose(scaled(x), 2 * x)
    assert_allclose(scaled(X, factor=3), 3 * X)
    assert seen == [2, 2, 2, 3]


def test_static_arguments_that_compare_equal_are_told_apart():
    scaled = pb.compile(lambda x, factor: x * factor, target="reference")
    ones = np.ones(1, "int8")
    assert [scaled(ones, one).dtype for one in (1, 1.0, True)] == ["int8", "float32", "int8"]
    assert [np.signbit(scaled(ones, zero)) for zero in (0.0, -0.0)] == [False, True]
    kind = pb.compile(lambda x, value: type(value).__name__, target="reference")
    assert [kind(ones, value) for value in (1, True, (1,), [1])] == ["int", "bool", "tuple", "list"]
    scaled(ones, float("nan"))
    with compilations() as compiled:
        scaled(ones, float("nan"))
    assert not compiled


def test_results_are_nested_as_returned_and_share_no_memory():
    result = pb.compile(lambda x: {"same": [x, x], "nothing": None, "count": 2})(X)
    assert_array_equal(result["same"], [X, X])
    assert not np.shares_memory(result["same"][0], X)
    assert not np.shares_memory(*result["same"])
    assert (result["nothing"], result["count"]) == (None, 2)


def misaligned(x):
    raw = np.zeros(x.nbytes + 1, "uint8")[1:].view(x.dtype).reshape(x.shape)
    raw[...] = x
    return raw


def in_records(x):
    records = np.zeros(x.shape, [("value", x.dtype), ("flag", "uint8")])
    records["value"] = x
    return records["value"]


@pytest.mark.parametrize(
    "view",
    [
        np.asfortranarray,
        misaligned,
        in_records,
        lambda x: x[::-1, ::-1],
        lambda x: np.repeat(x, 2, 1)[:, 1::2],
        lambda x: np.broadcast_to(x[:1], x.shape),
        lambda x: np.frombuffer(x.tobytes()).reshape(x.shape),
        lambda x: x[:0],
        lambda x: x.T.copy().T[1:2],
    ],
)
def test_arrays_of_any_strides_and_alignment(view):
    x = view(X)
    compiled = pb.compile(lambda x: x * np.arange(3.0), dynamic_axes={"x": {0: "n"}})
    assert_array_equal(compiled(x), x * np.arange(3.0), strict=True)


@pytest.mark.parametrize(
    "dynamic_axes",
    [
        {"x": {0: "rows"}, "weights": {-1: "rows"}},
        {0: {0: "rows"}, 1: {0: "rows"}},
        {"x": [0], "weights.first": [0]},
        [("rows", None), ["rows"]],
    ],
)
def test_another_size_on_a_dynamic_axis_compiles_nothing(dynamic_axes):
    def average(x, weights):
        return weights["first"] @ x / (x.shape[0] + 1)

    compiled = pb.compile(average, dynamic_axes=dynamic_axes)
    compiled(X, {"first": X[:, 0].copy()})
    with compilations() as programs:
        for rows in (0, 1, 3, 50):
            x, weights = np.resize(X, (rows, 3)), np.arange(float(rows))
            assert_allclose(compiled(x, weights={"first": weights}), weights @ x / (rows + 1))
    assert not programs


@pytest.mark.parametrize(
    ("dynamic_axes", "error", "message"),
    [
        ({"z": [0]}, pb.ArgumentError, "an argument among x, y .* got 'z'"),
        ({2: [0]}, pb.ArgumentError, "a position below 2"),
        ({"x": [2]}, pb.OutOfRangeError, r"axis 2 is out of range for x, a float64\[4, 3\]"),
        ({"x": 0}, pb.ArgumentError, "a list of axes"),
        ("x", pb.ArgumentError, "a dict or a list"),
        ({"x": {0: "a b"}}, pb.ArgumentError, "identifier"),
        ([["n"], ["n"]], pb.ShapeError, r"input y: expected shape \[n, 3\], n = 4, got \[2, 3\]"),
    ],
)
def test_bad_dynamic_axes(dynamic_axes, error, message):
    with pytest.raises(error, match=message):
        pb.compile(lambda x, y: x + y, "reference", dynamic_axes)(X, X[:2])


def test_only_named_axes_share_a_trace():
    traced = []

    def scaled(x, y):
        traced.append((x.shape, y.shape))
        return x.sum() * x.shape[-1] + y.sum()

    named = pb.compile(scaled, target="reference", dynamic_axes={"x": {0: "n"}})
    for shape in [(2, 3), (5, 3), (5, 4), (7, 4), (7, 4, 1), (9, 3)]:
        assert named(np.ones(shape), np.ones(2)) == np.prod(shape) * shape[-1] + 2
    assert len(traced) == 3
    unnamed = pb.compile(scaled, target="reference", dynamic_axes={"x": [0], "y": [0]})
    assert [unnamed(np.ones((n, 3)), np.ones(m)) for n, m in [(2, 2), (4, 5)]] == [20, 41]


def test_bad_calls():
    with pytest.raises(pb.DTypeError, match=r"x: expected a dtype among .* got complex64"):
        softplus(X.astype("complex64"))
    with pytest.raises(pb.ArgumentError, match="got a set"):
        pb.compile(lambda x, options: x)(X, {1})
    with pytest.raises(pb.UnsupportedError, match=r"expected a target among .* got 'abacus'"):
        pb.compile(ops.exp, target="abacus")(X)
    with pytest.raises(pb.ArgumentError, match="example arguments or an earlier call"):
        pb.compile(ops.exp).explain()


def test_explain_describes_the_latest_call():
    compiled = pb.compile(ops.exp, target="reference")
    for x in (X, X[0], X):
        compiled(x)
        assert f"float64{list(x.shape)} = exp(%x)" in compiled.explain()


def test_export_onnx(tmp_path):
    def loss(weight, x):
        return ops.mean(softplus(x @ weight))

    compiled = pb.compile(pb.value_and_grad(loss), "reference", {"x": {0: "batch"}})
    weight, x = X[0].astype("float32"), np.resize(X, (7, 3)).astype("float32")
    compiled.export_onnx(tmp_path / "given.onnx", weight, x[:2])
    compiled.export_onnx(tmp_path / "latest.onnx")
    for name in ("given.onnx", "latest.onnx"):
        session = onnxruntime.InferenceSession(tmp_path / name)
        value, gradient = session.run(["output.0", "output.1"], {"weight": weight, "x": x})
        assert_allclose(value, np.logaddexp(0, x @ weight).mean(), rtol=1e-5)
        assert_allclose(gradient, 1 / (1 + np.exp(-x @ weight)) @ x / 7, rtol=1e-5)
    compiled.export_onnx(tmp_path / "fixed.onnx", weight, x, fixed_sizes=True)
    assert onnxruntime.InferenceSession(tmp_path / "fixed.onnx").get_inputs()[1].shape == [7, 3]


def test_an_operator_is_copied_and_pickled_like_a_function():
    assert softplus.__name__ == "softplus"
    assert copy.deepcopy(softplus) is softplus
    assert pickle.loads(pickle.dumps(softplus)) is softplus


def test_the_collectors_callbacks_are_no_part_of_a_function():
    spent, traces = [0.0], []

    def timed(phase, _):
        spent[0] += time.perf_counter() * (1 if phase == "stop" else -1)

    def function(x):
        traces.append(gc.isenabled())
        return x * len([[] for _ in range(1000)])

    compiled, thresholds = pb.compile(function, target="reference"), gc.get_threshold()
    gc.callbacks.append(timed)
    gc.set_threshold(3, 10**9, 10**9)
    try:
        results = [compiled(np.ones(2, "float32")) for _ in range(3)]
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(timed)
    np.testing.assert_array_equal(results, np.full((3, 2), 1000))
    assert traces == [False]


def test_a_torch_module_is_sent_elsewhere():
    for function in (torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(4).forward):
        with pytest.raises(pb.TracingError, match=r"for a module, use torch\.compile"):
            pb.compile(function)(torch.ones(2, 4))
