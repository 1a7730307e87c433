"""The example that trains in onnxruntime alone."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.models

EXAMPLE = Path(__file__).parents[2] / "examples" / "onnx_training"

WITHOUT_THE_COMPILER = """
import runpy, sys
sys.modules.update(dict.fromkeys(["pullback", "torch", "tvm", "onnx", "transformers"]))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def printed_by(*command):
    return subprocess.check_output([sys.executable, *command], text=True)


def test_a_published_model_trains_with_only_onnxruntime_as_in_eager_torch(tmp_path):
    printed_by(EXAMPLE / "export.py", tmp_path)
    ours = printed_by("-c", WITHOUT_THE_COMPILER, EXAMPLE / "train.py", tmp_path)
    eager = printed_by(EXAMPLE / "eager.py", tmp_path)
    losses, expected = ([*map(float, re.findall(r"loss (\S+)", text))] for text in (ours, eager))
    assert len(losses) > 5 and losses == pytest.approx(expected, abs=1e-3)
    assert int(re.findall(r"Placed (\d+) of 256", ours)[0]) > 170
