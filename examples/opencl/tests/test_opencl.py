"""The installed plug-in. `pullback backends --check opencl` is the rest of its tests."""

import copy
import subprocess
import sys
from unittest import mock

import numpy as np
import pyopencl as cl
import pytest
import torch
from pullback_opencl import OpenClBackend
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

import pullback as pb
from pullback.backends import backend_for


def test_a_cnn_learns_digits_as_it_does_in_torch():
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 16), torch.tensor(digits.target)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(256, 10)
    ).double()
    twin = copy.deepcopy(model)
    ours, theirs = (torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, twin))
    step = pb.train_step(model, cross_entropy, ours, (images[:64], labels[:64]), target="opencl")
    assert "OpenCL" in step.explain()

    for batch in torch.arange(1500).split(64) * 3:
        step(images[batch], labels[batch])
        theirs.zero_grad()
        cross_entropy(twin(images[batch]), labels[batch]).backward()
        theirs.step()

    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-9, atol=1e-9)
    assert (model(images[1500:]).argmax(1) == labels[1500:]).double().mean() > 0.8


@pytest.mark.parametrize(("variant", "expected"), [("99", "among 0"), ("fast", "number")])
def test_a_device_that_does_not_exist_is_refused(variant, expected):
    with pytest.raises(pb.UnsupportedError, match=f"opencl: expected a device.* {expected}"):
        backend_for(f"opencl:{variant}")


def without_float64():
    """PoCL's device has it, and here says that it has not."""
    return mock.patch.object(cl.Device, "extensions", "cl_khr_byte_addressable_store")


def test_float64_is_declared_only_by_a_device_that_has_it():
    assert "float64" in OpenClBackend().dtypes
    with without_float64():
        assert "float64" not in OpenClBackend().dtypes


def test_a_saved_step_without_float64_goes_on_without_torch_or_tvm(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    twin, x, y = copy.deepcopy(model), torch.randn(40, 8), torch.randint(3, (40,))
    ours, theirs = (torch.optim.AdamW(m.parameters(), lr=0.05) for m in (model, twin))
    step = pb.train_step(model, cross_entropy, ours, (x[:9], y[:9]), target="opencl:float32")
    step.save(tmp_path / "step.pbk")
    assert b"double" not in (tmp_path / "step.pbk").read_bytes()
    np.savez(tmp_path / "batch.npz", x, y)
    script = """if True:
        import sys
        sys.modules["torch"] = sys.modules["tvm"] = None
        import numpy as np, pullback as pb
        step, batch = pb.load("step.pbk"), np.load("batch.npz").values()
        print(*(step(*batch) for _ in range(9)))
    """
    for got in subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).split():
        theirs.zero_grad()
        (loss := cross_entropy(twin(x), y)).backward()
        theirs.step()
        assert float(got) == pytest.approx(loss.item(), rel=1e-5)


def test_a_saved_loop_runs_only_on_a_device_with_its_types(tmp_path):
    def totals(xs):
        return pb.ops.scan(lambda total, x: (total + x * np.arange(3.0),) * 2, xs[0] * 0, xs)[1]

    xs = np.random.default_rng(0).random((7, 3))
    pb.compile(totals, target="opencl").save(tmp_path / "f.pbk", xs)
    np.testing.assert_allclose(pb.load(tmp_path / "f.pbk")(xs), (xs * np.arange(3)).cumsum(0))
    with without_float64(), pytest.raises(pb.UnsupportedError, match=r"meets .*cl_khr_fp64"):
        pb.load(tmp_path / "f.pbk")
