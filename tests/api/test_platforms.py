"""Without native code: on macOS and Windows, as far as Linux can pose as them, or without TVM."""

import subprocess
import sys
from pathlib import Path

import pytest
from bare_python import BarePython

STEP = Path(__file__).parents[1] / "backends" / "runtime" / "version-1" / "x86_64.pbk"

SCRIPT = """
import ctypes, os, platform, sys
import numpy as np, onnx, onnxruntime

system, step = sys.argv[1:]
platform.system, platform.machine = lambda: system, lambda: "arm64"
lacking = ["memfd_create", "sched_getaffinity"]
if system == "Windows":
    lacking += ["fork", "register_at_fork", "getuid"]
    sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd"]))
    del ctypes.CDLL
for name in lacking:
    vars(os).pop(name, None)

import pullback as pb
from pullback.cli import main

slope = pb.compile(pb.grad(lambda x: (x * x).sum()), "reference")
assert slope(np.arange(3.0)).tolist() == [0, 2, 4]
slope.export_onnx("slope.onnx")
assert main("grad slope.onnx -o curvature.onnx --wrt x".split()) == 0
assert main(["inspect", step]) == main(["backends"]) == 0
for target in ("cpu", "cpu:check", "cuda", "cuda-sim"):
    assert main(f"compile slope.onnx -o slope.pbk --target {target}".split()) == 1
for refused in (lambda: pb.compile(pb.ops.exp)(np.ones(3)), lambda: pb.load(step)):
    try:
        refused()
    except pb.UnsupportedError as error:
        print(error, file=sys.stderr)
"""


@pytest.mark.slow
@pytest.mark.parametrize("system", ["Darwin", "Windows"])
def test_all_but_native_code_works_and_that_says_what_it_needs(system, tmp_path):
    command = [sys.executable, "-c", SCRIPT, system, STEP]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *compiling, loading = done.stderr.splitlines()
    needs = f"target needs Linux on x86_64 or aarch64, got {system} on arm64"
    assert [needs in line for line in compiling] == [True] * 5
    assert f"expected Linux on x86_64, got {system}" in loading


def test_compiling_where_only_loading_was_installed(tmp_path):
    done = BarePython(tmp_path)("-c", "import pullback as pb; pb.compile(lambda: 1)()")
    assert "UnsupportedError: the cpu target needs TVM" in done.stderr.splitlines()[-1]
