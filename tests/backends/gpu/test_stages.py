"""What a GPU backend keeps between processes, and what it shows of its schedules."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from differences import program_for, types_of

import pullback as pb
from pullback import ir, ops
from pullback.backends.cuda.sim import SimulatedBackend, kernels
from pullback.backends.gpu import codegen
from pullback.compiler import driver

X = np.arange(600.0).reshape(2, 300)

WARM_START = """
import sys
import numpy as np
import pullback as pb
from pullback.backends.gpu import backend
from pullback.compiler import pipeline

pipeline.lower = backend.sequence = None
x = np.arange(600.0).reshape(2, 300)
function = pb.compile(lambda x: (x * x[0]).sum(1) + np.array([1, 2]), target="cuda-sim")
assert (function(x) == x @ x[0] + [1, 2]).all()
assert not [name for name in sys.modules if name.startswith(("tvm", "pullback.backends.cpu"))]
"""


@pytest.mark.slow
def test_a_warm_start_neither_lowers_nor_schedules_nor_imports_tvm():
    pb.compile(lambda x: (x * x[0]).sum(1) + np.array([1, 2]), target="cuda-sim")(X)
    subprocess.run([sys.executable, "-c", WARM_START], check=True)


def test_a_recalled_stage_speaks_of_its_own_arguments(tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path))
    x = np.ones(10)
    for name in ("first", "second"):
        graph = ir.trace(ops.exp, {name: ir.TensorType((9,), x.dtype)})
        program = driver.compile_graph(graph, "cuda-sim:check")
        assert ("launches" in vars(program.executable)) == (name == "first")
        with pytest.raises(pb.VerificationError, match=f"is written, but overlaps {name}#0"):
            program.executable.run([x.ctypes.data, x[1:].ctypes.data], [])
        assert f"<- {name}#0 (exp)" in program.explain()


def test_a_new_stage_builds_only_its_new_kernels_and_those_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path))
    program_for(lambda x: x.sum(1), types_of([X]), "cuda-sim")
    with (
        mock.patch.object(codegen, "kernel_source", wraps=codegen.kernel_source) as generate,
        mock.patch.object(kernels, "_build", wraps=kernels._build) as build,
    ):
        types = types_of([X, X[0], X[:, 0]])
        program = program_for(lambda x, y, z: (x.sum(1), -y, z * z), types, "cuda-sim")
    assert (generate.call_count, build.call_count) == (2, 1)
    for got, expected in zip(
        program(X, X[0], X[:, 0]), (X.sum(1), -X[0], X[:, 0] ** 2), strict=True
    ):
        np.testing.assert_array_equal(got, expected)


def test_a_backend_that_overrides_compile_sees_every_plan():
    plans = []

    class Watching(SimulatedBackend):
        def compile(self, plan):
            plans.append(plan)
            return super().compile(plan)

    with mock.patch.object(driver, "backend_for", return_value=Watching()):
        for _ in range(2):
            program_for(ops.exp, types_of([X]), "cuda-sim")
    assert len(plans) == 2


def test_a_dump_shows_what_each_thread_does(tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_DUMP", str(tmp_path))
    program_for(lambda x: x.sum(1), types_of([X]), "cuda-sim")
    (path,) = tmp_path.glob("*/*-schedule.txt")
    lines = [line.strip() for line in path.read_text().splitlines()]
    assert {"registers total0: float64[1]", "barrier", "total0[0] = 0.0"} <= set(lines)
    assert "total0[0] += shuffle_down(total0[0], 16)" in lines
