"""Steps and functions, saved and loaded again."""

import copy
import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from bare_python import BarePython
from eager_training import Formula, assert_close, assert_same, eager_step, normal, sgd, weight
from private_training import assert_standard_normal, clipped_sum, each_gradient, flat
from small_models import CLASSES, batch_of, cnn, embedding, transformer
from torch import nn
from torch.nn.functional import affine_grid, cross_entropy, grid_sample, mse_loss
from torchvision.ops import DeformConv2d

import pullback as pb
from pullback.backends.runtime.bundle import read_bundle


def spatial_transformer():
    def forward(self, x):
        theta = self.locate(x.flatten(1)).view(-1, 2, 3)
        grid = affine_grid(theta, (x.shape[0], 2, 3, 3), align_corners=False)
        return self.head(grid_sample(x, grid, align_corners=False).flatten(1))

    model = Formula(forward, locate=nn.Linear(40, 6), head=nn.Linear(18, CLASSES))
    return model, lambda n: normal(n, 2, 4, 5)


def deformable():
    def forward(self, x):
        return self.layer(x, self.offsets(x)).mean((2, 3))

    model = Formula(forward, offsets=nn.Conv2d(2, 18, 3), layer=DeformConv2d(2, CLASSES, 3))
    return model, lambda n: normal(n, 2, 5, 6)


def arrays(batch):
    return [x.numpy() for x in batch]


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "saved.pbk"


def step_of(model, loss_fn, example, make_optimizer=sgd, **options):
    """On `reference`, so that nothing is compiled before it is saved."""
    model = model.double()
    return pb.train_step(
        model, loss_fn, make_optimizer(model), example, **options, target="reference"
    )


def reloaded(step, path):
    step.save(path, target="cpu", entry_points=[])
    return pb.load(path)


TRAIN = """
import importlib.util, sys, numpy as np, pullback as pb
assert not any(map(importlib.util.find_spec, ["torch", "tvm", "tvm_ffi", "onnx", "tqdm"]))
step, data = pb.load("saved.pbk"), np.load("batches.npz")
print([float(step(data[f"arr_{i}"], data[f"arr_{i + 1}"])) for i in range(0, len(data), 2)])
step.save("saved.pbk")
"""


@pytest.mark.slow
@pytest.mark.parametrize("make", [cnn, spatial_transformer, deformable, embedding, transformer])
def test_a_saved_step_follows_eager_torch_with_only_numpy_and_safetensors(make, path, tmp_path):
    model, draw = make()
    step_of(model, cross_entropy, batch_of(draw, 4)).save(path, target="cpu", entry_points=[])
    batches = [batch_of(draw, n) for n in (4, 7, 2, 4, 33)]
    np.savez(tmp_path / "batches.npz", *[x for batch in batches for x in arrays(batch)])
    done = BarePython(tmp_path)("-c", TRAIN, cwd=tmp_path)
    assert done.returncode == 0, done.stderr

    eager = copy.deepcopy(model)
    optimizer = sgd(eager)
    expected = [eager_step(eager, cross_entropy, optimizer, batch).item() for batch in batches]
    assert_close(json.loads(done.stdout), expected)
    model.load_state_dict(pb.load(path).state_dict())
    assert_close(model.state_dict(), eager.state_dict())


def test_it_resumes_to_the_bit_in_any_layout(path):
    model = nn.Sequential(nn.Conv2d(3, 3, 3), nn.Flatten(), nn.Linear(12, 2))
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW([{"params": layer.parameters()} for layer in model[::2]])
    images = torch.randn(6, 5, 3, 4, 4)
    batches = [(x.contiguous(memory_format=torch.channels_last), torch.randn(5, 2)) for x in images]
    step = pb.train_step(model, mse_loss, optimizer, batches[0], clip_grad_norm=0.5)
    step(*batches[0])
    step.save(path, entry_points=[])
    for number, batch in enumerate(batches):
        loaded = pb.load(path)
        optimizer.param_groups[1]["lr"] = 0.1 / (1 + number)
        loaded.set_hyperparameters(1, lr=0.1 / (1 + number))
        assert loaded(*[x.copy() for x in arrays(batch)]) == step(*batch).item()
        loaded.save(path)
    assert [group["lr"] for group in loaded.hyperparameters] == [0.001, 0.1 / 6]
    got = {key: torch.from_numpy(x) for key, x in loaded.state_dict().items()}
    assert_same(got, dict(model.state_dict()))


def test_dropout_draws_anew_and_resumes(path):
    model = Formula(lambda self, x: nn.functional.dropout(x * self.w), w=weight(50))
    batch = normal(3, 50), normal(3, 50)
    step = step_of(model, mse_loss, batch, lambda model: torch.optim.SGD(model.parameters(), 0))
    before = torch.get_rng_state()
    loaded = reloaded(step, path)
    assert torch.equal(torch.get_rng_state(), before)
    assert_close(float(first := loaded(*arrays(batch))), step(*batch).item())
    loaded.save(path)
    assert first != loaded(*arrays(batch)) == pb.load(path)(*arrays(batch))


def test_ties_keywords_and_what_is_no_part_of_a_state_dict(path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.target = self.twin = nn.Linear(3, 3)
            self.unused, self.frozen = weight(2), weight(3).requires_grad_(False)
            self.register_buffer("scale", normal(3), persistent=False)

        def forward(self, pair, mask, power):
            return (
                self.twin(self.target(pair[0]) + pair[1]) ** power * mask * self.scale * self.frozen
            )

    model, loss_fn = Model().double(), nn.CrossEntropyLoss(normal(3).abs())
    a, b, mask, y = normal(4, 3), normal(4, 3), normal(4, 3), torch.tensor([0, 2, 1, 1])
    batch = (a, b), {"mask": mask, "power": 2}, y
    loaded, optimizer = reloaded(step_of(model, loss_fn, batch), path), sgd(model)
    assert list(loaded.inputs) == ["input_0.0", "input_0.1", "mask", "target"]
    a, b, mask, y = arrays([a, b, mask, y])
    for loss in loaded((a, b), y, mask=mask), loaded([a, b], {"mask": mask, "power": 2}, y):
        assert_close(float(loss), eager_step(model, loss_fn, optimizer, batch).item())
    with pytest.raises(pb.ArgumentError, match="power was compiled in: expected 2, got 3"):
        loaded((a, b), y, mask=mask, power=3)
    twin = Model().double()
    twin.load_state_dict(loaded.state_dict())
    assert_close(twin.state_dict(), model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_special", "admitted", "refused", "expected"),
    [
        (lambda n: n == 1, 900, 1, "the size batch to be at least 2"),
        (lambda n: n > 3000, 3000, 3001, "the size batch to be from 1 to 3000"),
        (lambda n: 3 * n == 111, 38, 37, r"3\*batch\) != 111"),
        (lambda n: n % 101 == 50, 150, 151, r"batch % 101\) != 50"),
    ],
)
def test_sizes_at_which_the_model_differs_are_refused(
    is_special, admitted, refused, expected, path
):
    model = Formula(lambda self, x: x * self.w * (2 if is_special(x.shape[0]) else 1), w=weight(3))
    loaded = reloaded(step_of(model, mse_loss, (normal(4, 3), normal(4, 3))), path)
    batch = normal(admitted, 3), normal(admitted, 3)
    assert_close(float(loaded(*arrays(batch))), mse_loss(model(batch[0]), batch[1]).item())
    before = loaded.state_dict()["w"]
    with pytest.raises(pb.ShapeError, match=f"{expected}, got {refused}"):
        loaded(np.ones((refused, 3)), np.ones((refused, 3)))
    np.testing.assert_array_equal(loaded.state_dict()["w"], before)


def test_a_refused_call_says_what_was_expected_and_changes_nothing(path):
    x, y = arrays(batch := (normal(4, 3), torch.tensor([0, 1, 1, 0])))
    loaded = reloaded(step_of(nn.Linear(3, 2), cross_entropy, batch), path)
    before, state = path.read_bytes(), loaded.state_dict()
    for call, error, message in [
        (
            lambda: loaded(x[:, :2], y),
            pb.ShapeError,
            r"input: expected shape \[batch, 3\].*\[4, 2\]",
        ),
        (lambda: loaded(x, y[:3]), pb.ShapeError, r"target: .*\[batch\], batch = 4, got \[3\]"),
        (lambda: loaded(x[:0], y[:0]), pb.ShapeError, "at least 1, got 0"),
        (lambda: loaded(x.astype("f"), y), pb.DTypeError, "expected dtype float64, got float32"),
        (lambda: loaded(x, None), pb.DTypeError, "target: expected dtype int64, got object"),
        (lambda: loaded(x, label=y), pb.ArgumentError, "input, target; got no target, .* label"),
        (lambda: loaded(x, y, y), pb.ArgumentError, "arguments input, target; got 3 by position"),
        (lambda: loaded(x, y + 1), pb.OutOfRangeError, r"got 2 at position \[1\]"),
        (lambda: loaded.set_hyperparameters(lr=1, rate=1), pb.ArgumentError, "of lr, .*got rate=1"),
        (lambda: loaded.set_hyperparameters(1, lr=1), pb.ArgumentError, r"one of \[0\], got 1"),
        (lambda: loaded.load_state_dict({"bias": x}), pb.ArgumentError, "got no weight"),
        (lambda: loaded.load_state_dict({"weight": x[:2], "bias": x}), pb.ShapeError, "bias: "),
        (lambda: loaded.epsilon(1e-5), pb.ArgumentError, "got privacy=None"),
    ]:
        with pytest.raises(error, match=message):
            call()
    loaded.save(path)
    assert path.read_bytes() == before
    loaded.load_state_dict({key: 0 * value for key, value in state.items()})
    assert_close(float(loaded(x, y)), math.log(2))


def test_what_cannot_be_saved(path):
    batch = normal(4, 3), normal(4, 2)
    step = step_of(nn.Linear(3, 2), mse_loss, batch)
    with pytest.raises(pb.UnsupportedError, match=r'[Pp]ass target="cpu"'):
        step.save(path)
    step.accumulate(*batch)
    with pytest.raises(pb.ArgumentError, match="micro-batches that wait"):
        step.save(path, target="cpu")
    with pytest.raises(pb.ArgumentError, match="example arguments or an earlier call"):
        pb.compile(pb.ops.exp).save(path)
    with pytest.raises(pb.UnsupportedError, match="strings or integers, got 1j"):
        pb.compile(lambda x: {1j: x}).save(path, np.ones(3))
    assert not path.exists()


def test_a_private_step_clips_adds_fresh_noise_and_keeps_its_count(path):
    model, batch = nn.Linear(100, 30).double(), (normal(5, 100), normal(5, 30))
    privacy = pb.Privacy(0.5, 2e-4, 5, sample_rate=0.01)
    step = step_of(
        model, mse_loss, batch, lambda m: torch.optim.SGD(m.parameters(), 1), privacy=privacy
    )
    step(*batch)
    step.save(path, target="cpu", entry_points=[])
    assert "privacy/key" not in read_bundle(path).state
    assert not any(word.tobytes() in path.read_bytes() for word in step._noise.key.numpy())
    exact = clipped_sum(each_gradient(model, mse_loss, batch)[1], 0.5)
    noises = []
    for loaded in (pb.load(path) for _ in range(3)):
        loaded(*arrays(batch))
        moved = flat(model.parameters()) - flat(map(torch.from_numpy, loaded.state_dict().values()))
        noises.append((5 * moved.detach() - exact) / 1e-4)
    assert_standard_normal(torch.stack(noises))
    assert loaded(*arrays(x[:0] for x in batch)) == 0
    loaded.save(path)
    assert pb.load(path).private_steps == 3
    assert pb.load(path).privacy == privacy.for_batches_of(5)


def test_a_seeded_private_step_resumes_with_its_noise_and_its_epsilon(path):
    batch = normal(5, 3), normal(5, 2)
    privacy = pb.Privacy(1, 1.5, 5, sample_rate=0.01, seed=2**63 + 5)
    step = step_of(nn.Linear(3, 2), mse_loss, batch, privacy=privacy)
    step(*batch)
    loaded = reloaded(step, path)
    for _ in range(3):
        assert_close(float(loaded(*arrays(batch))), step(*batch).item())
    assert loaded.epsilon(1e-5) == step.epsilon(1e-5)


def test_a_gradient_function_keeps_its_arguments_and_results(path):
    table = np.arange(6.0).reshape(3, 2)

    def loss(parameters, x, *, power):
        return pb.ops.sum((x @ (parameters["w"] * table) + parameters["b"]) ** power)

    def function(parameters, x, *, power):
        value, grads = pb.value_and_grad(loss)(parameters, x, power=power)
        return [value, None, (grads, x[::2]), "text"]

    parameters, x = {"w": normal(3, 2), "b": normal(2)}, normal(9, 3)
    plain = {key: value.numpy() for key, value in parameters.items()}
    pb.compile(function, dynamic_axes={"x": {0: "n"}}).save(path, plain, x[:4].numpy(), power=3)
    loaded = pb.load(path)
    w, b = (value.clone().requires_grad_() for value in parameters.values())
    expected = ((x @ (w * torch.tensor(table)) + b) ** 3).sum()
    dw, db = torch.autograd.grad(expected, [w, b])
    expected = [
        expected.detach().numpy(),
        None,
        ({"w": dw.numpy(), "b": db.numpy()}, x[::2].numpy()),
    ]
    *results, text = loaded(plain, np.asfortranarray(x), power=3)
    assert_close(results, expected)
    assert text == "text"
    assert list(loaded.outputs) == ["output.0", "output.2.0.w", "output.2.0.b", "output.2.1"]
    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(lambda _: loaded(x=x.numpy(), parameters=plain), range(9)):
            assert_close(results[:-1], expected)


def test_each_load_runs_its_own_files_code(path):
    loaded = []
    for factor in (2, 3):
        function = pb.compile(lambda x, factor=factor: x * factor)
        function(np.ones(3))
        function.save(path)
        loaded.append(pb.load(path))
    assert [function(np.ones(3))[0] for function in loaded] == [2, 3]
