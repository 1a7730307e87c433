"""`export_gradient`: files run in stock onnxruntime, on new data, against torch's autograd."""

import copy
from functools import partial

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
import torchvision
from onnx_running import OnnxFile, given_in
from torch import nn

import pullback as pb
from pullback.compiler.frontends.onnx.scoping import needed
from pullback.compiler.training import step
from pullback.ir import primitives as p


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def export(tmp_path):
    def run(model, loss_fn, batch, **options):
        pb.export_gradient(model, loss_fn, batch, tmp_path / "grad.onnx", **options)
        return OnnxFile(tmp_path / "grad.onnx")

    return run


def autograd(model, loss_fn, batch, dtype):
    model = copy.deepcopy(model).to(dtype)
    *inputs, target = (x.to(dtype) if x.is_floating_point() else x for x in batch)
    loss = loss_fn(model(*inputs), target)
    loss.backward()
    grads = {f"{name}_grad": x.grad for name, x in model.named_parameters() if x.requires_grad}
    return {name: y.detach().numpy() for name, y in {"loss": loss, **grads}.items()}


def assert_matches_autograd(got, model, loss_fn, batch):
    """In relative L2 norm from float64: at most 10 times eager float32's error, plus 1e-4."""
    exact = autograd(model, loss_fn, batch, torch.float64)
    eager = autograd(model, loss_fn, batch, torch.float32)
    assert list(got) == list(exact)
    for name, truth in exact.items():
        assert got[name].shape == truth.shape
        allowed = 10 * np.linalg.norm(eager[name] - truth) + 1e-4 * np.linalg.norm(truth)
        assert np.linalg.norm(got[name] - truth) <= allowed, name


def images(count, channels=3, side=8):
    return torch.randn(count, channels, side, side), torch.randint(10, (count,))


def rows(count):
    return torch.randn(count, 4), torch.randn(count, 4)


def group_norm_cnn():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.GroupNorm(2, 8),
        nn.ReLU(),
        nn.AvgPool2d(2),
        nn.Conv2d(8, 12, 3, stride=2, padding=1, groups=2),
        nn.GroupNorm(3, 12),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(48, 10),
    )


class Scaled(nn.Linear):
    """A linear layer, then `finish(self, y)`."""

    def __init__(self, finish):
        super().__init__(4, 4)
        self.finish = finish

    def forward(self, x):
        return self.finish(self, super().forward(x))


@pytest.mark.slow
def test_resnet18_in_training_mode(export):
    model = torchvision.models.resnet18(num_classes=10)
    file = export(model, F.cross_entropy, images(2, side=40))
    # Each of 20 convolutions has a forward pass and a weight gradient; all but the first have dx.
    assert (file.operators["Conv"], file.operators["ConvTranspose"]) == (20, 19)
    assert file.operators["MatMul"] == 20 + 3  # The linear layer has three.
    assert {node.domain for node in file.model.graph.node} == {""}
    weights = sum(x.numel() * 4 for x in model.parameters())
    assert file.model.ByteSize() < weights + 100_000
    batch = images(3, side=40)
    assert_matches_autograd(file(*batch), model, F.cross_entropy, batch)


def test_group_norm_cnn_at_other_batch_sizes(export):
    model = group_norm_cnn()
    file = export(model, F.cross_entropy, images(4))
    assert (file.operators["Conv"], file.operators["ConvTranspose"]) == (2, 1)
    signature = [(x.name, x.shape) for x in file.session.get_inputs()]
    assert signature == [("input", ["batch", 3, 8, 8]), ("target", ["batch"])]
    for batch in map(images, (1, 7)):
        assert_matches_autograd(file(*batch), model, F.cross_entropy, batch)
    _, *grads = file(*images(0)).values()
    assert not any(grad.any() for grad in grads)
    with pytest.raises(Exception, match="expected"):
        file(images(2)[0], torch.tensor([3, 10]))


def test_training_by_overriding_the_initializers(export):
    model, batch = group_norm_cnn(), images(4)
    file = export(model, F.cross_entropy, batch)
    weights = {name: x.detach().numpy().copy() for name, x in model.named_parameters()}
    assert [x.name for x in file.session.get_overridable_initializers()] == list(weights)
    for _ in range(3):
        got = file(*batch, **weights)
        weights = {name: x - 0.1 * got[f"{name}_grad"] for name, x in weights.items()}
    model.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
    assert_matches_autograd(file(*batch, **weights), model, F.cross_entropy, batch)


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_keeps_its_mode_and_the_model_is_untouched(export, training):
    # In training mode, the gradient of the bias before the batch norm is mathematically zero.
    model = nn.Sequential(nn.Conv2d(3, 1, 3), nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(36, 10))
    model(images(5)[0] + 2)
    model.train(training)
    before = copy.deepcopy(model.state_dict())
    file = export(model, F.cross_entropy, images(4))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training == training
    assert all(x.grad is None for x in model.parameters())
    stored = {x.name for x in file.session.get_overridable_initializers()}
    assert ("1.running_mean" in stored) != training
    batch = images(6)
    for name, truth in autograd(model, F.cross_entropy, batch, torch.float64).items():
        np.testing.assert_allclose(file(*batch)[name], truth, rtol=0, atol=1e-5)


def test_frozen_tied_and_unused_parameters(export):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    model.target = nn.Parameter(torch.ones(2))
    file, batch = export(model, F.mse_loss, rows(3)), rows(5)
    got = file(*batch, target=np.zeros(2, "float32"))
    assert list(got) == ["loss", "target_grad", "0.weight_grad", "2.bias_grad"]
    np.testing.assert_array_equal(got.pop("target_grad"), [0, 0])
    del model.target
    assert_matches_autograd(got, model, F.mse_loss, batch)


def test_two_inputs_in_float64(export):
    class Pair(nn.Linear):
        def forward(self, a, b):
            return super().forward(a) * b

    model = Pair(4, 4).double()
    batch = [torch.randn(3, 4, dtype=torch.float64) for _ in range(3)]
    file = export(model, F.mse_loss, batch)
    assert [x.name for x in file.session.get_inputs()] == ["input_0", "input_1", "target"]
    for name, truth in autograd(model, F.mse_loss, batch, torch.float64).items():
        np.testing.assert_allclose(file(*batch)[name], truth, rtol=1e-12)


def test_the_self_check_follows_a_loss_into_its_closure(export):
    model, scale = Scaled(lambda self, y: y.float()), torch.rand(4, 4)

    def penalised(y, target):
        return F.mse_loss(y @ scale, target) + model.weight.square().sum()

    batch = rows(3)
    got = export(model, penalised, batch)(*batch)
    penalised(model(batch[0]), batch[1]).backward()
    np.testing.assert_allclose(got["weight_grad"], model.weight.grad, rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_special", "admitted", "refused", "expected"),
    [
        (lambda n: n == 1, [2, 900], [1], "batch == 0, or batch >= 2"),
        (lambda n: n > 2000, [1, 2000], [2001, 4096], "batch <= 2000"),
        (lambda n: n % 7 == 0, [1, 6, 701], [7, 700], r"batch % 7\) != 0"),
        (lambda n: n % 3 != 0, [6, 3000], [1, 2, 3001], r"batch % 3\) == 0"),
        (lambda n: n / 3 > 50.5, [151], [152], r"batch / 3\)? <= 50.5"),
        (lambda n: (n > 30) | (n == 9), [8, 30], [9, 31], "not"),
        # The IR has no such function of sizes, so only those that were traced are admitted.
        (lambda n: n & 64 != 0, [1, 3], [64, 100], "batch == 3"),
    ],
)
def test_a_batch_size_at_which_the_model_differs_stops_the_run(
    export, is_special, admitted, refused, expected
):
    model = Scaled(lambda self, y: 2 * y if is_special(y.shape[0]) else y)
    file = export(model, F.mse_loss, rows(3))
    for batch in map(rows, admitted):
        assert_matches_autograd(file(*batch), model, F.mse_loss, batch)
    for size in refused:
        with pytest.raises(Exception, match=f"traced for other sizes: expected .*{expected}"):
            file(*rows(size))


def in_groups_of_four(x):
    padded = F.pad(x, (0, 0, 0, -x.shape[0] % 4))
    return padded.view(-1, 4, 4).cumsum(1).view(-1, 4)[: x.shape[0]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + x[: x.shape[0] // 2].sum(0) * x[x.shape[0] // 2 :].sum(0),
        lambda x: x + x[::2].sum(0) * x[1::3].sum(0),
        in_groups_of_four,
    ],
    ids=["halves", "strides", "padding"],
)
def test_a_derived_size_of_one_rules_out_no_batch(export, mix):
    model = Scaled(lambda self, y: mix(y))
    file = export(model, F.mse_loss, rows(8))
    for batch in map(rows, (2, 3, 4, 5, 9)):
        assert_matches_autograd(file(*batch), model, F.mse_loss, batch)


def test_a_branch_that_changes_nothing_rules_out_no_size(export):
    model = Scaled(lambda self, y: y.contiguous() if y.shape[0] > 100 else y)
    file, batch = export(model, F.mse_loss, rows(3)), rows(3000)
    assert_matches_autograd(file(*batch), model, F.mse_loss, batch)
    assert not any("traced for" in node.name for node in file.model.graph.node)


def test_bags_take_any_number_of_indices_and_one_more_offset_than_targets(export):
    model = nn.EmbeddingBag(9, 4, include_last_offset=True)
    file = export(model, F.mse_loss, (torch.arange(7), torch.tensor([0, 1, 4, 7]), rows(3)[1]))
    assert not any("traced for" in node.name for node in file.model.graph.node)
    batch = torch.tensor([5]), torch.tensor([0, 1]), rows(1)[1]
    assert_matches_autograd(file(*batch), model, F.mse_loss, batch)
    with pytest.raises(Exception, match=r"axis 0 of input_1 to have the size batch \+ 1"):
        file(*batch[:2], rows(3)[1])


def test_a_relation_between_two_axes_is_checked(export):
    class Pair(nn.Linear):
        def forward(self, pool, x):
            return super().forward(x) + (pool.sum() if pool.shape[0] > x.shape[0] else 0)

    model = Pair(4, 4)
    file = export(model, F.mse_loss, (torch.randn(9), *rows(3)))
    for batch in ((torch.randn(m), *rows(n)) for m, n in [(41, 40), (2, 1), (70, 1)]):
        assert_matches_autograd(file(*batch), model, F.mse_loss, batch)
    for m, n in [(40, 40), (1, 1), (1, 5)]:
        with pytest.raises(Exception, match="length_0 > batch"):
            file(torch.randn(m), *rows(n))


def test_each_output_of_a_step_stops_by_itself(tmp_path):
    model = Scaled(lambda self, y: y / 2 if y.shape[0] > 20 else y)
    optimizer, path = torch.optim.Adam(model.parameters()), tmp_path / "step.onnx"
    pb.export_step(model, F.mse_loss, optimizer, rows(3), path)
    whole, (x, target) = onnx.load(path), rows(21)
    for output in whole.graph.output:
        part = copy.deepcopy(whole)
        part.graph.ClearField("output")
        part.graph.output.append(output)
        part.graph.ClearField("node")
        part.graph.node.extend(needed(whole.graph.node, given_in(whole.graph), [output.name]))
        with pytest.raises(Exception, match="batch <= 20"):
            OnnxFile(part)(x, target)


@pytest.mark.parametrize("options", [{}, {"per_example": True}, {"privacy": pb.Privacy(1, 1)}])
def test_a_target_of_another_length_stops_the_run(export, options):
    file = export(nn.Linear(4, 4), F.mse_loss, rows(3), **options)
    key = [1] if "privacy" in options else []
    for examples, targets in [(5, 1), (1, 5), (1, 0), (2, 3)]:
        with pytest.raises(Exception, match="axis 0 of target to have the size batch, like axis 0"):
            file(rows(examples)[0], rows(targets)[1], *key)


def test_a_wrong_derivative_is_caught_and_not_written(export, tmp_path, monkeypatch):
    wrong = p.pointwise.ScalarFunction(1, "f", lambda g, y, x: [g * (1.01 - y * y)])
    monkeypatch.setitem(p.SCALAR_FUNCTIONS, "tanh", wrong)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    with pytest.raises(pb.VerificationError, match=r"autograd.*0\.weight_grad by"):
        export(model, F.mse_loss, rows(3))
    assert not list(tmp_path.iterdir())
    export(model, F.mse_loss, rows(3), check=False)


def test_gradients_by_inputs_with_keywords_and_an_older_opset(export):
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x).tanh() * mask

    model, (x, target), mask = Masked(4, 4), rows(3), torch.rand(3, 4) < 0.5
    file = export(model, F.mse_loss, (x, {"mask": mask}, target), wrt=["input_0", "bias"], opset=14)
    assert [x.name for x in file.session.get_inputs()] == ["input_0", "mask", "target"]
    assert file.model.opset_import[0].version == 14
    got = file(x, mask, target)
    F.mse_loss(model(x.requires_grad_(), mask), target).backward()
    assert list(got) == ["loss", "input_0_grad", "bias_grad"]
    np.testing.assert_allclose(got["input_0_grad"], x.grad, atol=1e-7)
    np.testing.assert_allclose(got["bias_grad"], model.bias.grad, atol=1e-7)


def test_dropout_takes_a_key_and_its_gradient_has_the_same_mask(export):
    model = nn.Sequential(nn.Linear(1, 500), nn.Dropout(0.3))
    batch, generator = (torch.ones(1, 1), torch.zeros(1, 500)), torch.get_rng_state()
    file = export(model, F.mse_loss, batch)
    assert torch.equal(torch.get_rng_state(), generator)
    assert [x.name for x in file.session.get_inputs()] == ["input", "target", "random_key"]
    got, other = file(*batch, 1), file(*batch, 2)
    mask = torch.tensor(got["0.bias_grad"] != 0)
    assert 300 < mask.sum() < 400 and got["loss"] != other["loss"]
    assert_matches_autograd(got, model[:1], lambda y, t: F.mse_loss(y * mask / 0.7, t), batch)


@pytest.mark.slow
def test_a_transformer_in_training_mode_with_every_kind_of_draw(export):
    def noisy(y, target):
        y = y + 0.1 * torch.randn_like(y) + torch.rand_like(y) * torch.empty_like(y).bernoulli_(0.5)
        return F.mse_loss(y[:, torch.randperm(5)], target)

    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.25, batch_first=True)
    file = export(model, noisy, (torch.randn(3, 5, 8), torch.randn(3, 5, 8)))
    assert file.operators["Softmax"] == 1


def test_a_wrong_dropout_is_caught(export, monkeypatch):
    monkeypatch.setattr(pb.ops, "dropout", lambda x, key, *_: x + 0 * pb.ops.random_uniform(key, 1))
    with pytest.raises(pb.VerificationError, match="autograd"):
        export(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3)), F.mse_loss, rows(3))


@pytest.mark.parametrize(
    ("optimizer_of", "steps_before", "limit"),
    [
        (partial(torch.optim.SGD, lr=0.1), 0, None),
        (partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.5), 0, 0.5),
        (partial(torch.optim.Adam, amsgrad=True), 0, None),
        (partial(torch.optim.AdamW, lr=0.01), 2, 0.5),
        (partial(torch.optim.Adagrad, initial_accumulator_value=0.1, lr_decay=0.1), 1, None),
    ],
)
def test_a_whole_step_trains_as_torch_does(tmp_path, optimizer_of, steps_before, limit):
    layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(144, 10))
    optimizer = optimizer_of(model.parameters())

    def eager_step(x, y):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), limit or np.inf)
        optimizer.step()
        return loss.item()

    for _ in range(steps_before):
        eager_step(*images(4))
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    path = tmp_path / "step.onnx"
    pb.export_step(model, F.cross_entropy, optimizer, images(4), path, clip_grad_norm=limit)
    torch.testing.assert_close((model.state_dict(), optimizer.state_dict()), before, rtol=0, atol=0)
    file, state = OnnxFile(path), {}
    for batch in map(images, (4, 2, 7)):
        optimizer.param_groups[0]["lr"] *= 0.5
        got = file(*batch, **state, **{"group_0.lr": np.array(optimizer.param_groups[0]["lr"])})
        assert got.pop("loss") == pytest.approx(eager_step(*batch), rel=1e-5)
        state = {name.removesuffix("_next"): value for name, value in got.items()}
    for name, new in model.state_dict().items():
        change = (new - before[0][name]).double()
        assert np.linalg.norm(state[name] - new.numpy()) <= 1e-3 * change.norm(), name
    for name, x in model.named_parameters():
        for key, value in optimizer.state[x].items():
            np.testing.assert_allclose(state[f"{name}.{key}"], value, atol=1e-4 * value.abs().max())


@pytest.mark.slow
def test_a_private_step_adds_noise_of_the_right_size_even_to_an_empty_batch(tmp_path):
    model = nn.Sequential(group_norm_cnn(), nn.Dropout(0.1))
    optimizer, path = torch.optim.SGD(model.parameters(), lr=1), tmp_path / "step.onnx"
    pb.export_step(model, F.cross_entropy, optimizer, images(4), path, privacy=pb.Privacy(2, 3))
    file = OnnxFile(path)
    assert "random_key" not in {x.name for x in file.model.graph.initializer}

    def change(batch, key):
        got = file(*batch, key, random_key_rest=np.zeros(3, "int64"))
        moves = [got[f"{name}_next"] - x.detach().numpy() for name, x in model.named_parameters()]
        return np.concatenate([move.ravel() for move in moves])

    noise = change(images(0), 1)
    assert noise.std() == pytest.approx(2 * 3 / 4, rel=0.1)
    assert abs(np.corrcoef(noise, change(images(0), 2))[0, 1]) < 0.15
    # One key is one noise, so what remains is a single example's gradient, clipped.
    assert np.linalg.norm(change(images(1), 1) - noise) == pytest.approx(2 / 4, rel=1e-3)


def test_noise_does_not_hide_wrong_clipping_from_the_self_check(export, monkeypatch):
    sums = step.clipped_sums
    monkeypatch.setattr(step, "clipped_sums", lambda *x: sums(*x[:2], 1.01 * x[2]))
    with pytest.raises(pb.VerificationError, match="autograd"):
        export(nn.Linear(4, 4), F.mse_loss, rows(3), privacy=pb.Privacy(0.01, 1000))


def test_a_steps_self_check_looks_at_the_update_and_not_the_weights(tmp_path, monkeypatch):
    sgd = pb.ops.sgd
    monkeypatch.setattr(pb.ops, "sgd", lambda x, g, **options: sgd(x, 1.1 * g, **options))
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    with pytest.raises(pb.VerificationError, match="weight_next by"):
        pb.export_step(model, F.mse_loss, optimizer, rows(3), tmp_path / "step.onnx")


def test_refusals(export):
    with pytest.raises(pb.ArgumentError, match="among input, target, weight, bias; got 'x'"):
        export(nn.Linear(4, 4), F.mse_loss, rows(3), wrt=["x"])
    with pytest.raises(pb.ArgumentError, match="requires grad"):
        export(nn.Linear(4, 4).requires_grad_(False), F.mse_loss, rows(3))
    with pytest.raises(pb.OutOfRangeError, match="example batch"):
        export(nn.Linear(4, 4), F.cross_entropy, (torch.randn(2, 4), torch.tensor([0, 4])))


def test_fixed_sizes_take_the_way_of_the_example(export):
    model = Scaled(lambda self, y: y if len(y) == 1 else -y)
    batch = torch.randn(1, 4), torch.tensor([2])
    file = export(model, F.cross_entropy, batch, fixed_sizes=True)
    assert [x.shape for x in file.session.get_inputs()] == [[1, 4], [1]]
    assert_matches_autograd(file(*batch), model, F.cross_entropy, batch)
    batch = torch.randn(3, 4), torch.tensor([2, 0, 1])
    file = export(nn.Linear(4, 3), F.cross_entropy, batch, fixed_sizes=True, per_example=True)
    assert file.session.get_outputs()[1].shape == [3, 3, 4] and "Shape" not in file.operators
