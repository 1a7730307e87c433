import re
import subprocess
import sys

import onnx
import pytest

from pullback.cli import main


@pytest.mark.slow
def test_the_demo_trains_and_exports(tmp_path):
    output = tmp_path / "digits.onnx"
    command = [sys.executable, "-m", "pullback", "demo", "-o", output]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=True)
    assert float(re.search(r"Test accuracy: ([\d.]+)%", done.stdout)[1]) >= 97
    assert "matches autograd" in done.stdout
    assert "onnxruntime" not in done.stderr
    onnx.checker.check_model(output, full_check=True)


def test_an_error_is_one_line(tmp_path, capsys):
    output = tmp_path / "missing" / "digits.onnx"
    assert main(["demo", "-o", str(output)]) == 1
    expected = f"pullback demo: {output}: cannot write: No such file or directory\n"
    assert capsys.readouterr().err == expected


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    assert main(["demo"]) == 1
    assert "needs sklearn, from the extra pullback[demo]" in capsys.readouterr().err
