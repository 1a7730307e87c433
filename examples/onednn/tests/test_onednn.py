"""The installed plug-in. `pullback backends --check onednn` is the rest of its tests."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from pullback_onednn import primitives
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import pullback as pb

LAYERS = {
    "linear": (lambda: nn.Linear(9, 21), (9,)),
    "linear over tokens": (lambda: nn.Linear(9, 21), (7, 9)),
    "conv1d": (lambda: nn.Conv1d(5, 7, 4, padding=2), (5, 11)),
    "conv2d": (lambda: nn.Conv2d(19, 33, 3, padding=1), (19, 8, 7)),
    "strided": (lambda: nn.Conv2d(6, 8, (3, 2), (2, 3), (2, 0), (1, 2), groups=2), (6, 8, 12)),
    "depthwise": (lambda: nn.Conv2d(24, 24, 3, 2, 1, groups=24), (24, 9, 8)),
    "pointwise": (lambda: nn.Conv2d(16, 32, 1, 2), (16, 6, 6)),
    "conv3d": (lambda: nn.Conv3d(3, 5, 2), (3, 4, 5, 3)),
    "transposed": (lambda: nn.ConvTranspose2d(6, 9, 3, 2, 1, output_padding=1), (6, 5, 4)),
}


class Shifted(nn.Module):
    """So that the layer's input has a gradient too."""

    def __init__(self, layer, shape):
        super().__init__()
        self.shift, self.layer = nn.Parameter(torch.zeros(shape)), layer

    def forward(self, x):
        return self.layer(x + self.shift)


def assert_trains_as_torch(model, loss_fn, batches):
    """It compares each update with that of float64."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    step = pb.train_step(model, loss_fn, optimizer, batches[0], target="onednn")
    for x, y in batches:
        twin = copy.deepcopy(model).double()
        loss_fn(twin(x.double()), y.double() if y.is_floating_point() else y).backward()
        step(x, y)
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            torch.testing.assert_close((theirs - ours).detach(), theirs.grad, rtol=1e-4, atol=1e-5)
    return step


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_both_of_its_gradients(name):
    torch.manual_seed(0)
    make, shape = LAYERS[name]
    model = Shifted(make(), shape)
    inputs = [torch.randn(n, *shape) for n in (5, 1, 18)]
    step = assert_trains_as_torch(model, mse_loss, [(x, model(x).detach() ** 2) for x in inputs])
    assert step.explain().count("(oneDNN: ") == step.profile().count("(oneDNN: ") == 3


def test_a_recurrent_layer_calls_it_within_its_loops():
    class Recurrent(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0][:, -1]

    torch.manual_seed(0)
    batches = [(torch.randn(n, t, 6), torch.randint(9, (n,))) for n, t in [(4, 5), (7, 5)]]
    step = assert_trains_as_torch(Recurrent(6, 9, batch_first=True), cross_entropy, batches)
    assert step.explain().count("(oneDNN: ") >= 4


def test_primitives_are_made_once_for_each_shape_and_thread(monkeypatch):
    made, prepared = [], primitives.prepared
    monkeypatch.setattr(primitives, "prepared", lambda *x: made.append(x) or prepared(*x))
    gram = pb.compile(lambda x: x.T @ x, target="onednn", dynamic_axes={"x": {0: "n"}})

    def check(rows):
        x = np.random.default_rng(rows).random((rows, 40), "float32")
        np.testing.assert_allclose(gram(x), x.T @ x, 1e-5)

    for rows in [3, 0, 500] * 3:
        check(rows)
    assert len(made) == 2
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, [3, 500] * 9))


def test_a_saved_step_goes_on_without_torch_or_tvm(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten())
    model.append(nn.Linear(8 * 12 * 12, 10))
    x, y = torch.randn(64, 3, 16, 16), torch.randint(10, (64,))
    optimizer = torch.optim.Adam(model.parameters())
    step = pb.train_step(model, cross_entropy, optimizer, (x[:9], y[:9]), target="onednn")
    step.save(tmp_path / "step.pbk")
    np.savez(tmp_path / "batch.npz", x, y)
    script = """if True:
        import sys
        sys.modules["torch"] = sys.modules["tvm"] = None
        import numpy as np, pullback as pb
        step, batch = pb.load("step.pbk"), np.load("batch.npz").values()
        print(*(step(*batch) for _ in range(3)), "oneDNN" in step.explain())
    """
    *losses, is_named = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path
    ).split()
    np.testing.assert_allclose(list(map(float, losses)), [step(x, y) for _ in range(3)], 1e-4)
    assert is_named == b"True"
