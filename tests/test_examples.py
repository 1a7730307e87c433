"""Each example that is one file, on a small problem. The folders have tests of their own."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def printed_by(tmp_path, monkeypatch, capfd):
    def run(command):
        script, *arguments = command.split()
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capfd.readouterr().out

    return run


def numbers(pattern, text):
    return [float(x) for x in re.findall(pattern, text, re.MULTILINE)]


def test_dlrm(printed_by):
    text = printed_by("dlrm.py --rows 20000 --steps 150")
    losses = numbers(r"([\d.]+) +[\d.]+$", text)
    # A coin's loss is ln 2.
    assert len(losses) == 3 and max(losses) < 0.69


@pytest.mark.models
def test_finetune_resnet18(printed_by):
    ours, eager = (printed_by(f"finetune_resnet18.py build {flag}") for flag in ("", "--eager"))
    assert "trained: fc.weight, fc.bias, layer4.1.conv*.weight (2)," in ours
    losses, expected = (numbers(r"loss ([\d.]+)", text) for text in (ours, eager))
    # Rounding flips a ReLU now and then, and the runs drift apart, as two of eager's own do.
    assert losses[0] == pytest.approx(expected[0], abs=1e-3) and len(losses) == 14
    assert losses == pytest.approx(expected, abs=0.03)
    assert numbers(r"Read (\d+) of 297", ours)[0] > 240


@pytest.mark.models
def test_finetune_text(printed_by, monkeypatch):
    """With a break after the first epoch, its losses are those of an unbroken eager run."""
    command, save = "finetune_text.py --texts 100 --epochs 2 --dropout 0", torch.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    eager = numbers(r"loss ([\d.]+)", printed_by(f"{command} --eager --checkpoint eager.pt"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "save", save_and_stop)
        printed_by(command)
    text = printed_by(command)
    assert "after epoch 1 of 2" in text and len(eager) == 4 and eager[3] < eager[1]
    assert numbers(r"loss ([\d.]+)", text) == pytest.approx(eager, abs=1e-4)


def test_private_digits(printed_by, tmp_path):
    text = printed_by("private_digits.py --noise 4 --steps 80")
    assert numbers(r"([\d.]+)% right", text)[0] > 50 and 0 < numbers(r"ε = (.*)", text)[0] < 3
    assert (tmp_path / "privacy.png").exists()


@pytest.mark.models
def test_private_text(printed_by):
    text = printed_by("private_text.py")
    start, halfway, resumed, end = numbers(r"at ε = (.*)", text)
    assert start == 0 < halfway == resumed < end <= 4
    assert numbers(r"([\d.]+)% right", text)[-1] > 50


def test_roi_align(printed_by):
    assert "matches torchvision" in printed_by("roi_align.py --boxes 9 --channels 8")


def test_selective_scan():
    def in_torch(u, delta, a, b, c):
        h, ys = 0, []
        for t in range(len(u)):
            h = (delta[t, ..., None] * a).exp() * h + (delta[t] * u[t])[..., None] * b[t, :, None]
            ys.append(torch.einsum("bdn,bn->bd", h, c[t]))
        return torch.stack(ys)

    example = EXAMPLES / "selective_scan.py"
    assert len(example.read_text().splitlines()) < 20
    ours = runpy.run_path(str(example))["selective_scan"]
    torch.manual_seed(0)
    for steps in (5, 100):
        shapes = [(steps, 3, 40)] * 2 + [(40, 16)] + [(steps, 3, 16)] * 2
        inputs = [torch.rand(shape, requires_grad=True) for shape in shapes]
        results = []
        for function in (ours, in_torch):
            y = function(*inputs[:2], -inputs[2], *inputs[3:])
            results.append([y, *torch.autograd.grad(y.sin().sum(), inputs)])
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-2)


def test_spatial_transformer(printed_by, tmp_path):
    before, after = numbers(r"([\d.]+)°", printed_by("spatial_transformer.py --epochs 15"))
    assert after < before / 2 and (tmp_path / "straightened.png").exists()


def test_every_example_is_here():
    elsewhere = {"gpt2_lora", "finetune_speech"}  # in models/test_jobs.py
    assert all(f"test_{x.stem}" in globals() or x.stem in elsewhere for x in EXAMPLES.glob("*.py"))
