"""The example that trains in onnxruntime alone."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "onnx_training"

WITHOUT_THE_COMPILER = """
import runpy, sys
sys.modules.update(dict.fromkeys(["pullback", "torch", "tvm", "onnx", "sklearn"]))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def test_a_model_trains_with_only_onnxruntime_and_numpy(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["export.py", str(tmp_path)])
    runpy.run_path(EXAMPLE / "export.py", run_name="__main__")
    command = [sys.executable, "-c", WITHOUT_THE_COMPILER, EXAMPLE / "train.py", tmp_path]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert float(re.findall(r"accuracy ([\d.]+)%", printed)[-1]) >= 97
