"""`cpu:check`, which puts guard pages around every buffer."""

import dataclasses

import numpy as np
import pytest
import torch
from eager_training import assert_close, eager_step, sgd
from small_models import MODELS, batch_of
from torch.nn.functional import cross_entropy

import pullback as pb
from pullback.backends import backend_for
from pullback.conformance import CHECKS
from pullback.ir.kernels import Buffer, Load, MapReduce, Plan, Store
from pullback.ir.sizes import Name


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CHECKS if not name.startswith("scalar/")])
def test_conformance(name):
    CHECKS[name]("cpu:check")


@pytest.mark.slow
@pytest.mark.parametrize("make", MODELS)
def test_a_step_keeps_to_its_buffers(make):
    (model, draw), (twin, _) = make(), make()
    twin.double().load_state_dict(model.double().state_dict())
    optimizers = sgd(model), sgd(twin)
    step = pb.train_step(model, cross_entropy, optimizers[0], batch_of(draw, 5), target="cpu:check")
    for batch in (batch_of(draw, n) for n in (5, 2)):
        assert_close(step(*batch), eager_step(twin, cross_entropy, optimizers[1], batch))
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.slow
def test_winograd_with_ragged_tiles_and_panels():
    def with_gradients(x, weight):
        y, pull = pb.vjp(lambda x, weight: pb.ops.conv2d(x, weight, padding=1), x, weight)
        return y, *pull(y)

    torch.manual_seed(0)
    arrays = torch.randn(3, 45, 23, 27).numpy(), torch.randn(61, 45, 3, 3).numpy()
    fenced, exact = (pb.compile(with_gradients, target) for target in ("cpu:check", "reference"))
    for got, wanted in zip(fenced(*arrays), exact(*arrays), strict=True):
        assert abs(got - wanted).max() <= 1e-4 * abs(wanted).max()
    assert "image.transformed" in fenced.explain()


@pytest.mark.parametrize(
    ("read", "written", "side"), [(1, 0, "upper"), (-1, 0, "lower"), (0, 1, "upper")]
)
def test_one_element_too_far_is_reported(read, written, side):
    x = Buffer("x", np.dtype("float32"), 7)
    y, i = dataclasses.replace(x, name="y"), Name("%i", 7)
    kernel = MapReduce((i,), (Store(y, i.size + written, Load(x, i.size + read, ())),))
    stage = backend_for("cpu:check").compile(Plan((x, y), {}, (kernel,), {}))
    arrays = np.ones((2, 7), "float32")
    with pytest.raises(pb.VerificationError, match=f"SIGSEGV .* its {side} guard page"):
        stage.run([row.ctypes.data for row in arrays], [])
