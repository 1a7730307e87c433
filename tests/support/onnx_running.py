"""Export traced functions and run the files in a stock onnxruntime."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from pullback.compiler.driver import compile_graph
from pullback.compiler.frontends.onnx.scoping import needed
from pullback.ir import TensorType, trace, types
from pullback.onnx import export_graph
from pullback.onnx.self_check import run_session


class OnnxFile:
    """An exported file, loaded with every optimisation and several threads."""

    def __init__(self, path):
        self.model = path if isinstance(path, onnx.ModelProto) else onnx.load(path)
        onnx.checker.check_model(self.model, full_check=True)
        self.operators = Counter(node.op_type for node in _past_the_checks(self.model.graph))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 4
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(self.model.SerializeToString(), options)

    def __call__(self, *arrays, **overrides):
        """The outputs by name."""
        names = [x.name for x in self.session.get_inputs()]
        feed = dict(zip(names, map(np.asarray, arrays), strict=True)) | overrides
        return run_session(self.session, feed)


def _past_the_checks(graph):
    """The nodes, less those that hold an input back until its axes are found to agree."""
    verdicts, checked = set(), set()
    copies = {node.output[0] for node in graph.node if node.op_type == "Unsqueeze"}
    for node in graph.node:
        if node.name.startswith("expected axis"):
            verdicts.update(node.output)
        elif not verdicts.isdisjoint(node.input):
            (checked if node.input[0] in copies else verdicts).update(node.output)
    return needed(graph.node, given_in(graph) | checked, [y.name for y in graph.output])


def given_in(graph):
    return {x.name for x in (*graph.input, *graph.initializer)}


def traced(function, *arrays, shapes=None):
    """The graph of `function` on such arrays. `shapes` may put named sizes in place of theirs."""
    shapes = shapes or [array.shape for array in arrays]
    types = [TensorType(tuple(s), x.dtype) for s, x in zip(shapes, arrays, strict=True)]
    return trace(function, {f"x{i}": type for i, type in enumerate(types)})


def names_of(graph):
    return {
        "input_names": [f"x{i}" for i in range(len(graph.inputs))],
        "output_names": [f"y{i}" for i in range(len(graph.outputs))],
    }


def exported(graph):
    with tempfile.TemporaryDirectory() as folder:
        export_graph(graph, Path(folder, "graph.onnx"), **names_of(graph))
        return OnnxFile(Path(folder, "graph.onnx"))


def assert_same_arrays(got, expected):
    """Floats agree within 1e-5 (float64: 1e-13) of the largest finite value, the rest exactly.

    16-bit floats may be one rounding apart.
    """
    for y, wanted in zip(got, expected, strict=True):
        assert (y.shape, y.dtype) == (wanted.shape, wanted.dtype)
        if types.is_half(y.dtype):
            y, wanted, step = y.astype(float), wanted.astype(float), types.finfo(y.dtype).eps
            np.testing.assert_allclose(y, wanted, rtol=float(step), atol=1e-7)
        elif y.dtype.kind == "f":
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            tolerance = 1e-5 if y.dtype == np.float32 else 1e-13
            np.testing.assert_allclose(y, wanted, rtol=0, atol=tolerance * largest)
        else:
            np.testing.assert_array_equal(y, wanted)


def assert_matches_reference(function, *arrays, shapes=None, also=()):
    """Returns the file. `also` lists further inputs to run that same file on."""
    graph = traced(function, *arrays, shapes=shapes)
    file, program = exported(graph), compile_graph(graph, "reference")
    for inputs in (arrays, *also):
        assert_same_arrays(file(*inputs).values(), program(*inputs))
    return file


def random_array(*shape, dtype="float32", seed=0):
    random = np.random.default_rng([seed, *shape])
    if types.is_float(np.dtype(dtype)):
        return np.asarray(random.standard_normal(shape), dtype)
    if np.dtype(dtype).kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    limits = np.iinfo(dtype)
    return np.asarray(random.integers(limits.min, limits.max, shape, dtype, endpoint=True))
