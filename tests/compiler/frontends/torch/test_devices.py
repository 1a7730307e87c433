"""Which target runs for tensors on which device. torch's fake tensors stand in for a GPU's."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import pullback as pb
from pullback.compiler.driver import target_for
from pullback.torch.tensors import device_of


def on(device, *shape):
    with FakeTensorMode():
        return torch.empty(shape, device=device)


def test_only_a_scalar_may_stay_on_the_cpu():
    assert device_of([("x", on("cuda:1", 3)), ("rate", on("cpu"))]) == torch.device("cuda:1")
    assert device_of([("rate", on("cpu"))]) == torch.device("cpu")
    with pytest.raises(pb.ArgumentError, match="one device, got x on cuda:0 and weight on cpu"):
        device_of([("x", on("cuda:0", 3)), ("weight", on("cpu", 3))])


@pytest.mark.parametrize("target", ["cpu", "cuda-sim", "reference"])
def test_a_target_on_the_host_refuses_the_tensors_of_a_gpu(target):
    with pytest.raises(
        pb.UnsupportedError, match=f"{target}: expected tensors on cpu, got some on"
    ):
        pb.compile(pb.ops.exp, target=target).explain(on("cuda:0", 3))


def test_a_target_on_a_gpu_takes_the_tensors_of_both():
    for device in ("cuda:0", "cpu"):
        assert "sm_80" in pb.compile(pb.ops.exp, target="cuda:sm_80").explain(on(device, 3))
    assert target_for(None, "cpu") == "cpu"
