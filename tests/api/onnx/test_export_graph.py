"""The file's interface, the self-check, and what happens when exporting fails."""

import errno
import os
import sys

import numpy as np
import pytest
from onnx_running import OnnxFile, assert_same_arrays, names_of, random_array, traced

from pullback import ops
from pullback.compiler.export import pointwise, serialize
from pullback.compiler.transforms.autodiff import gradients
from pullback.ir import errors, named
from pullback.onnx import export_graph
from pullback.onnx.self_check import ReferenceOracle

x, w = random_array(5, 3), random_array(3)
GRAPH = traced(lambda x, w: ops.concat([x, x - w]), x, w, shapes=[(named("n"), 3), (3,)])
NAMES = {"input_names": ["x", "w"], "output_names": ["y"]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "graph.onnx"


@pytest.fixture
def old_file(path):
    """Fails the test unless this file is all there is afterwards, and is unchanged."""
    path.write_bytes(b"old")
    yield path
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_an_initializer_is_a_default_that_can_be_overridden(path):
    export_graph(GRAPH, path, **NAMES, initializers={"w": w}, example=[x])
    file = OnnxFile(path)
    np.testing.assert_array_equal(file(x)["y"], np.concatenate([x, x - w]))
    np.testing.assert_array_equal(file(x[:2], w=2 * w)["y"], np.concatenate([x[:2], x[:2] - 2 * w]))
    assert [(o.domain, o.version) for o in file.model.opset_import] == [("", 20)]
    assert file.model.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "2*n"


def test_what_does_not_fit_in_the_file_goes_beside_it(path, monkeypatch):
    monkeypatch.setattr(serialize, "MOST_INLINE_BYTES", 2000)
    a, b = random_array(300), random_array(2, 300).T
    graph = traced(lambda x, a, b: x * (a @ b), x[:, :2], a, b)
    export_graph(
        graph, path, **names_of(graph), initializers={"x1": a, "x2": b}, example=[x[:, :2]]
    )
    assert sorted(file.name for file in path.parent.iterdir()) == ["graph.onnx", "graph.onnx.data"]
    assert path.stat().st_size < 1000
    np.testing.assert_allclose(OnnxFile(path)(x[:, :2])["y0"], x[:, :2] * (a @ b), rtol=1e-4)


@pytest.mark.parametrize("opset", range(14, 24))
def test_each_opset(path, opset):
    def function(x):
        y = ops.log_softmax(ops.avg_pool(x, (2, 2), 1).reshape(x.shape[0], -1))
        return y, gradients([y], [y], [x]) if opset >= 16 else ()

    images = random_array(2, 3, 4, 4)
    graph = traced(function, images, shapes=[(named("n"), 3, 4, 4)])
    export_graph(graph, path, **names_of(graph), opset=opset)
    file = OnnxFile(path)
    assert file.model.opset_import[0].version == opset
    assert_same_arrays(file(images).values(), ReferenceOracle(graph).run([images]))


def test_a_callers_names_never_collide_with_internal_ones(path):
    export_graph(GRAPH, path, input_names=["v1", "v0"], output_names=["v2"], example=[x, w])
    assert list(OnnxFile(path)(x, w)) == ["v2"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"input_names": ["x"]}, errors.ArgumentError, "2 non-empty input names"),
        ({"output_names": [""]}, errors.ArgumentError, "1 non-empty output names"),
        ({"output_names": ["x"]}, errors.ArgumentError, "distinct names"),
        ({"initializers": {"v": w}}, errors.ArgumentError, "got 'v'"),
        ({"initializers": {"w": x}}, errors.ShapeError, r"w to be float32\[3\]"),
        ({"initializers": {"w": w.astype(float)}}, errors.DTypeError, "got float64"),
        ({"example": [x]}, errors.ArgumentError, "an example for each"),
        ({"example": [x.T, w]}, errors.ShapeError, r"x to be float32\[n, 3\]"),
    ],
)
def test_bad_arguments(old_file, options, error, message):
    with pytest.raises(error, match=message):
        export_graph(GRAPH, old_file, **NAMES | options)


@pytest.mark.parametrize("package", ["onnx", "onnxruntime"])
def test_a_missing_package_names_the_extra(old_file, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(
        errors.PullbackError, match=rf"package {package},.*pullback\[onnx\]"
    ) as info:
        export_graph(GRAPH, old_file, **NAMES, example=[x, w])
    assert isinstance(info.value, ImportError)


def test_a_full_disk_leaves_the_old_file(old_file, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(errors.FileError, match=r"No space left.*graph\.onnx"):
        export_graph(GRAPH, old_file, **NAMES)


@pytest.mark.parametrize("name", ["missing/graph.onnx", "graph.onnx/inner.onnx", "."])
def test_an_unwritable_path(old_file, name):
    with pytest.raises(errors.PullbackError, match="cannot write") as info:
        export_graph(GRAPH, old_file.parent / name, **NAMES)
    assert isinstance(info.value, OSError)


def test_replacing_keeps_the_mode_and_follows_a_link(path):
    path.write_bytes(b"old")
    path.chmod(0o640)
    link = path.with_name("link.onnx")
    link.symlink_to(path)
    export_graph(GRAPH, str(link), **NAMES)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert list(OnnxFile(path)(x, w)) == ["y"]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_the_self_check_refuses_a_wrong_operator(old_file, monkeypatch, dtype):
    monkeypatch.setitem(pointwise._OPERATORS, "subtract", "Add")
    arrays = [random_array(4, dtype=dtype, seed=seed) for seed in range(2)]
    graph = traced(lambda a, b: (a.astype(float) * 1e6, a - b), *arrays)
    with pytest.raises(errors.VerificationError, match=r"norm: y1 by [\d.e+-]+ \(allowed"):
        export_graph(graph, old_file, **names_of(graph), example=arrays)


def test_the_self_check_refuses_a_nan(old_file, monkeypatch):
    monkeypatch.setitem(pointwise._OPERATORS, "negative", "Sqrt")
    graph = traced(lambda x: -x, x)
    with pytest.raises(errors.VerificationError, match="y0 by nan"):
        export_graph(graph, old_file, **names_of(graph), example=[x])


def test_an_example_that_fails_a_check_raises_that_checks_error(old_file):
    graph = traced(ops.take, x, np.array([5]))
    with pytest.raises(errors.OutOfRangeError, match="got 5"):
        export_graph(graph, old_file, **names_of(graph), example=[x, np.array([5])])


def test_the_self_check_accepts_overflow_nan_and_empty_results(path):
    values = np.array([-1, 0, 1, 100], "float32")
    graph = traced(lambda x: (ops.exp(x), ops.log(x), x[:0], x > 0, x * 0, x.sum()), values)
    export_graph(graph, path, **names_of(graph), example=[values])


def test_the_self_check_accepts_a_relu_that_rounding_switches(path):
    """1 + 2⁻³⁰ − 1 is 0 in the file's float32, and positive in an oracle that sums more widely."""

    def gradient(total):
        def function(x):
            y = ops.relu(total(x))
            return gradients([y], [ops.ones_like(y)], [x])

        return function

    values = np.array([[1, 2**-30, -1], [1, 2, 3]], "float32")
    graph = traced(gradient(lambda x: x[:, 0] + x[:, 1] + x[:, 2]), values)
    oracle = ReferenceOracle(traced(gradient(lambda x: x.sum(1)), values))
    export_graph(graph, path, **names_of(graph), example=[values], oracle=oracle)
    assert not np.array_equal(OnnxFile(path)(values)["y0"], oracle.run([values])[0])
