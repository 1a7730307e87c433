"""Axes other than the first that change between calls, against eager torch."""

import copy
import gc
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compilations import compilations
from eager_training import Formula, Twins, assert_close, assert_same, normal, sgd, state_of
from onnx_running import OnnxFile
from torch import nn

import pullback as pb

TEXT = {"input": {0: "batch", 1: "length"}, "target": {0: "batch", 1: "length"}}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(7, 8), nn.Embedding(16, 8)
        self.qkv, self.head = nn.Linear(8, 24), nn.Linear(8, 7)

    def forward(self, ids):
        n, length = ids.shape
        h = self.words(ids) + self.places(torch.arange(length))
        q, k, v = self.qkv(h).view(n, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.head(h + mixed.transpose(1, 2).reshape(n, length, 8))


def next_word(y, t):
    return F.cross_entropy(y[:, :-1].flatten(0, 1), t[:, 1:].flatten())


def text(count, length):
    return torch.randint(7, (count, length)), torch.randint(7, (count, length))


def declared(model, loss_fn, example, axes, **options):
    twins = Twins(model, loss_fn, example, dynamic_axes=axes, **options)
    twins.options = {}
    return twins


@pytest.mark.parametrize("target", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_a_length_that_changes_compiles_once_more(target):
    twins = Twins(Decoder(), next_word, text(3, 5), target=target)
    with compilations() as programs:
        for shape in (3, 5), (3, 9), (2, 4), (4, 16), (3, 5), (5, 5):
            twins.check_step(*text(*shape))
    assert len(programs) == 1
    twins.check_step(*text(1, 2))
    before = state_of(*twins.sides[0])
    with pytest.raises(pb.OutOfRangeError):
        twins(*text(2, 17))
    assert_same(state_of(*twins.sides[0]), before)


def test_declared_axes_are_dynamic_from_the_start():
    twins = declared(Decoder(), next_word, text(1, 4), TEXT)
    with compilations() as programs:
        twins.check_step(*text(3, 9))
    assert not programs
    with pytest.raises(pb.ShapeError, match="target: expected axis 1 to be length, which is 4"):
        twins(text(2, 4)[0], text(2, 5)[1])


@pytest.mark.slow
def test_images_of_any_size():
    layers = nn.Conv2d(2, 3, 3, stride=2, padding=1), nn.BatchNorm2d(3), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    twins = Twins(model, F.mse_loss, (normal(2, 2, 8, 8), normal(2, 3)))
    with compilations() as programs:
        for n, height, width in (2, 12, 9), (3, 10, 15), (2, 8, 8):
            twins.check_step(normal(n, 2, height, width), normal(n, 3))
    assert len(programs) == 1


def test_lengths_that_were_equal_by_chance_may_part():
    def forward(m, source, goal):
        if source.shape[1] == goal.shape[1]:
            goal = goal + source
        return m.layer(goal) + source.mean(1, keepdim=True)

    def batch(source, goal):
        return normal(2, source, 3), normal(2, goal, 3), normal(2, goal, 3)

    twins = Twins(Formula(forward, layer=nn.Linear(3, 3)), F.mse_loss, batch(4, 4))
    for lengths in (5, 5), (6, 3), (2, 7), (3, 3):
        twins.check_step(*batch(*lengths))


@pytest.mark.slow
def test_a_loop_over_the_axis_compiles_for_each_length(tmp_path):
    def forward(m, x):
        return sum(m.layer(x[:, i]) * i for i in range(x.shape[1]))

    model, example = Formula(forward, layer=nn.Linear(3, 2)), (normal(2, 3, 3), normal(2, 2))
    twins = declared(model, F.mse_loss, example, {"input": {1: "length"}})
    for length in (3, 2, 4, 2):
        twins.check_step(normal(3, length, 3), normal(3, 2))
    with pytest.raises(pb.UnsupportedError, match="axis 1 of input, got one that fixes it at 2"):
        twins.step.save(tmp_path / "step.pbk", "cpu", entry_points=[])


@pytest.mark.slow
@pytest.mark.parametrize("axes", [None, TEXT])
def test_micro_batches_of_different_lengths_are_one_padded_batch(axes):
    twins = declared(Decoder(), next_word, text(3, 5), axes)
    for shapes in [(3, 5), (2, 8), (1, 3)], [(2, 4), (2, 6)]:
        parts = [text(*shape) for shape in shapes]
        padded = [
            (F.pad(x, (0, 8 - x.shape[1])), F.pad(t, (0, 8 - t.shape[1]), value=-100))
            for x, t in parts
        ]
        x, t = map(torch.cat, zip(*padded, strict=True))
        twins.eager_optimizer.zero_grad()
        (expected := next_word(twins.eager_model(x), t)).backward()
        twins.eager_optimizer.step()
        for part in parts[:-1]:
            twins.step.accumulate(*part)
        assert_close(twins.step(*parts[-1]), expected.detach())
        assert_close(*(state_of(*side) for side in twins.sides))


def two_means(y, t):
    return F.mse_loss(y, t) + y[:, 0].square().mean()


def picked(y, t):
    return y[torch.arange(y.shape[0]), t[:, 0, 0].gt(0).long()].square().mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss_fn, whole, axes",
    [
        (F.mse_loss, lambda y, t, first: F.mse_loss(y, t), None),
        (two_means, lambda y, t, first: F.mse_loss(y, t) + first.square().mean(), TEXT),
    ],
)
def test_a_mean_over_micro_batches_counts_every_element(loss_fn, whole, axes):
    parts = [(normal(n, length, 3), normal(n, length, 2)) for n, length in [(2, 4), (3, 7)]]
    twins = declared(nn.Linear(3, 2), loss_fn, parts[0], axes)
    ys = [twins.eager_model(x) for x, _ in parts]
    flat = [torch.cat([x.flatten(0, 1) for x in side]) for side in (ys, [t for _, t in parts])]
    (expected := whole(*flat, torch.cat([y[:, 0] for y in ys]))).backward()
    twins.eager_optimizer.step()
    twins.step.accumulate(*parts[0])
    assert_close(twins.step(*parts[1]), expected.detach())
    assert_close(*(state_of(*side) for side in twins.sides))


def test_micro_batches_that_cannot_be_weighted_are_refused():
    parts = [(normal(n, length, 3), normal(n, length, 2)) for n, length in [(2, 4), (3, 7)]]
    twins = Twins(nn.Linear(3, 2), two_means, parts[0])
    twins.step.accumulate(*parts[0])
    with pytest.raises(pb.ArgumentError, match="dynamic_axes"):
        twins.step(*parts[1])
    twins = declared(nn.Linear(3, 2), lambda y, t: y.mean(0).square().sum(), parts[0], TEXT)
    with pytest.raises(pb.UnsupportedError, match="the size length"):
        twins.step.accumulate(*parts[0])


def test_examples_pick_their_own_rows_at_any_length():
    twins = declared(nn.Linear(3, 2), picked, (normal(2, 4, 3), normal(2, 4, 2)), TEXT)
    parts = [(normal(n, 5, 3), normal(n, 5, 2)) for n in (2, 3)]
    twins.check_step(*parts[1], after=parts[:1])


def test_examples_on_the_second_axis():
    axes = dict.fromkeys(["input", "target"], {0: "length", 1: "batch"})  # noqa: RUF024
    model = Formula(lambda m, x: m.layer(x).cumsum(0), layer=nn.Linear(3, 2))
    twins = declared(model, F.mse_loss, (normal(4, 4, 3), normal(4, 4, 2)), axes)
    parts = [(normal(5, n, 3), normal(5, n, 2)) for n in (2, 3)]
    x, t = (torch.cat(side, 1) for side in zip(*parts, strict=True))
    twins.step.accumulate(*parts[0])
    assert_close(twins.step(*parts[1]), F.mse_loss(twins.eager_model(x), t).detach())


@pytest.mark.slow
def test_a_private_step_takes_any_length():
    model = Decoder().double()
    twin, privacy = copy.deepcopy(model), pb.Privacy(0.1, 0.0, expected_batch_size=3)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    step = pb.train_step(model, next_word, optimizer, text(3, 5), privacy, "reference")
    with compilations() as programs:
        for shape in (2, 7), (4, 3), (3, 9):
            x, t = text(*shape)
            step(x, t)
            losses = [next_word(twin(x[i : i + 1]), t[i : i + 1]) for i in range(len(x))]
            for grads in [torch.autograd.grad(y, list(twin.parameters())) for y in losses]:
                share = min(1, 0.1 / torch.cat([g.flatten() for g in grads]).norm()) / 3
                for weight, grad in zip(twin.parameters(), grads, strict=True):
                    weight.data -= share * grad
            torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert len(programs) == 1


@pytest.mark.slow
def test_a_saved_step_keeps_the_axes_that_have_changed(tmp_path):
    twins = Twins(Decoder(), next_word, text(3, 5))
    twins.check_step(*text(2, 7))
    twins.check_step(*text(3, 5))
    twins.step.save(tmp_path / "step.pbk", "cpu", entry_points=[])
    x, t = text(4, 11)
    loss = pb.load(tmp_path / "step.pbk")(x.numpy(), t.numpy())
    np.testing.assert_allclose(loss, next_word(twins.eager_model(x), t).item())


@pytest.mark.slow
def test_exports_take_dynamic_axes(tmp_path):
    model, (x, t) = Decoder(), text(4, 11)
    pb.export_gradient(model, next_word, text(2, 5), tmp_path / "a.onnx", dynamic_axes=TEXT)
    pb.export_step(model, next_word, sgd(model), text(2, 5), tmp_path / "b.onnx", dynamic_axes=TEXT)
    (loss := next_word(model(x), t)).backward()
    feed, weight = {"input": x.numpy(), "target": t.numpy()}, model.qkv.weight
    gradient, step = (OnnxFile(tmp_path / name).session for name in ("a.onnx", "b.onnx"))
    assert gradient.get_inputs()[0].shape == ["batch", "length"]
    np.testing.assert_allclose(gradient.run(["qkv.weight_grad"], feed)[0], weight.grad, atol=1e-6)
    np.testing.assert_allclose(step.run(["loss"], feed)[0], loss.item(), rtol=1e-5)


@pytest.mark.parametrize(
    "axes, message",
    [({"x": {1: "length"}}, "among input, target"), ({"input": {2: "length"}}, "axis 2")],
)
def test_bad_dynamic_axes(axes, message):
    with pytest.raises(pb.PullbackError, match=f"dynamic_axes: .*{message}"):
        declared(Decoder(), next_word, text(2, 4), axes)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(2, 2, 3, 2, 1), nn.ConvTranspose2d(2, 2, 2, 2)

    def forward(self, x):
        half = self.down(x)
        return x + self.up(half + F.interpolate(F.max_pool2d(half, 2), scale_factor=2))


@pytest.mark.slow
def test_a_u_net_takes_any_multiple_of_its_stride(tmp_path):
    def images(n, height, width):
        return torch.randn(n, 2, height, width), torch.randn(n, 2, height, width)

    model, axes = UNet(), dict.fromkeys(["input", "target"], ("batch", None, "height", "width"))
    pb.export_gradient(model, F.mse_loss, images(2, 8, 12), tmp_path / "a.onnx", dynamic_axes=axes)
    session = OnnxFile(tmp_path / "a.onnx").session
    x, t = images(3, 20, 16)
    (expected,) = torch.autograd.grad(F.mse_loss(model(x), t), model.down.weight)
    (got,) = session.run(["down.weight_grad"], {"input": x.numpy(), "target": t.numpy()})
    np.testing.assert_allclose(got, expected, atol=1e-6)
    with pytest.raises(Exception, match="traced for other sizes"):
        session.run(["loss"], {"input": x[:, :, :18].numpy(), "target": t[:, :, :18].numpy()})

    twins = declared(model, F.mse_loss, [x.double() for x in images(2, 8, 12)], axes, target="cpu")
    with compilations() as programs:
        for shape in (3, 20, 16), (2, 12, 8):
            twins.check_step(*(x.double() for x in images(*shape)))
    assert not programs
    parts = [[x.double() for x in images(n, 12, 16)] for n in (2, 3)]
    twins.check_step(*parts[1], after=parts[:1])


@pytest.mark.slow
def test_a_file_predicts_where_a_convolution_leaves_a_length_of_one(tmp_path):
    def forward(self, x):
        y = self.norm(self.conv(x)).mean(-1)
        return -y if x.shape[0] == 1 and x.shape[-1] == 3 else y

    model = Formula(forward, conv=nn.Conv1d(2, 3, 3, 2, 1), norm=nn.BatchNorm1d(3)).double()
    example, axes = (normal(4, 2, 9), normal(4, 3)), {"input": {2: "length"}}
    step = pb.train_step(model, F.mse_loss, sgd(model), example, dynamic_axes=axes)
    step.save(tmp_path / "step.pbk", entry_points=["predict"])
    loaded = pb.load(tmp_path / "step.pbk")
    for x in normal(1, 2, 1), normal(1, 2, 2), normal(4, 2, 2):
        np.testing.assert_allclose(loaded.predict(x), model.eval()(x).detach())
    cases = "1 <= length <= 2 and batch == 1, or length >= 4 and batch == 1, or [^/]*"
    message = f"^batch: .* expected {cases}, got 1, with batch = 1 and length = 3$"
    with pytest.raises(pb.ShapeError, match=message):
        loaded.predict(normal(1, 2, 3))


def test_the_collectors_callbacks_are_no_part_of_a_later_trace():
    spent = [0.0]

    def timed(phase, _):
        spent[0] += time.perf_counter() * (1 if phase == "stop" else -1)

    def forward(m, x):
        return m.layer(x) * len([[] for _ in range(1000)])

    twins = Twins(Formula(forward, layer=nn.Linear(3, 2)), F.mse_loss, (normal(2, 3), normal(2, 2)))
    thresholds = gc.get_threshold()
    gc.callbacks.append(timed)
    gc.set_threshold(3, 10**9, 10**9)
    try:
        twins.check_step(normal(1, 3), normal(1, 2))
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(timed)
    assert len(twins.step._steps.known) == 1


def test_labels_shifted_in_place_keep_all_bits_and_one_program_for_a_single_example():
    def forward(m, ids):
        shifted = ids.new_zeros(ids.shape)
        shifted[:, 1:] = ids[:, :-1]
        shifted[:, 0] = 2**62 + 3
        return m.embedding(shifted % 5)

    def batch(count, length):
        return torch.randint(-(2**63), 2**63 - 1, (count, length)), normal(count, length, 2)

    model = Formula(forward, embedding=nn.Embedding(5, 2))
    twins = Twins(model, F.mse_loss, batch(2, 6), dynamic_axes=TEXT)
    twins.options = {}
    with compilations() as programs:
        twins.check_step(*batch(1, 7))
    assert not programs
