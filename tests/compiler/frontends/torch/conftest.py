import pytest
from eager_training import Twins
from stand_in_gpu import stand_in_gpu

from pullback.backends.reference import ReferenceBackend


@pytest.fixture
def cuda(monkeypatch):
    """Tensors can go to `cuda`, and the target `reference` takes them."""
    monkeypatch.setattr(ReferenceBackend, "device_type", "cuda")
    with stand_in_gpu():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def each_device(request, monkeypatch):
    """`Twins` compile their step for a model on each device."""
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    monkeypatch.setattr(Twins, "device", request.param)
