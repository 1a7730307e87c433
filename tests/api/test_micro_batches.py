"""Micro-batches against eager torch on the one batch that they stand for."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from eager_training import Formula, Twins, assert_close, assert_same, eager_step, normal, sgd
from torch import nn

import pullback as pb

CE = F.cross_entropy
CLASS_WEIGHTS = torch.tensor([1, 5, 0.2], dtype=torch.float64)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rows(count):
    return normal(count, 4), torch.randint(3, (count,))


def net(after=lambda h: h):
    """Its loss also gets the weight."""
    return Formula(lambda m, x: (after(m.layer(x)), m.layer.weight), layer=nn.Linear(4, 3))


def twins_of(loss_fn, after=lambda h: h, **options):
    return Twins(net(after), lambda out, t: loss_fn(out[0], t, out[1]), rows(4), **options)


def masked(y, t):
    return CE(y, t, ignore_index=1)


def dice(y, t, axis=None):
    p, hot = y.sigmoid(), F.one_hot(t, 3).to(y.dtype)
    return (1 - (2 * (p * hot).sum(axis) + 1) / (p.sum(axis) + hot.sum(axis) + 1)).mean()


def each(y, t):
    return CE(y, t, reduction="none")


# With the number of passes over each micro-batch.
LOSSES = {
    "scaled": (1, lambda y, t, w: 0.5 * masked(y, t)),
    "one count": (1, lambda y, t, w: masked(y, t) + masked(2 * y, t) / 3),
    "one size": (1, lambda y, t, w: each(y, t).mean() + y.square().mean(0).sum() + y.mean()),
    "sum and penalty": (1, lambda y, t, w: each(y, t).sum() + 1e-6 * w.square().sum()),
    "mean and penalty": (1, lambda y, t, w: CE(y, t, CLASS_WEIGHTS) + w.norm()),
    "learned scale": (1, lambda y, t, w: masked(y, t) * w[0, 0].exp() - w[0, 0]),
    "clamped count": (1, lambda y, t, w: each(y, t).sum() / (t == 0).sum().clamp(min=2)),
    "shares": (1, lambda y, t, w: (each(y, t) * (t / t.double().sum())).sum()),
    "root": (1, lambda y, t, w: y.square().mean().sqrt()),
    "picked": (1, lambda y, t, w: -y.log_softmax(1)[torch.arange(y.shape[0]), t].mean()),
    "two views": (1, lambda y, t, w: F.mse_loss(*torch.cat([y, y.tanh()]).sin().chunk(2))),
    "two counts": (2, lambda y, t, w: masked(y, t) + y.square().mean()),
    "mean and sum": (2, lambda y, t, w: y.square().mean() + each(y, t).sum()),
    "dice": (2, lambda y, t, w: dice(y, t)),
    "dice by class": (2, lambda y, t, w: dice(y, t, 0) + w.square().sum()),
    "correlations": (1, lambda y, t, w: (y.T @ y).sum() / y.shape[0]),
    "variance": (4, lambda y, t, w: y.var(0).sqrt().sum()),
    "log of a sum": (2, lambda y, t, w: each(y, t).logsumexp(0)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_any_function_of_sums(name):
    passes, loss_fn = LOSSES[name]
    twins, ignored = twins_of(loss_fn), (normal(2, 4), torch.tensor([1, 1]))
    for _ in range(2):
        twins.check_step(*rows(3), after=[rows(5), ignored, rows(0)])
    assert len(twins.step._steps.known[0].latest) - 1 <= passes


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda y, t, w: 0.5 * y.square().sum() / 4,
        lambda y, t, w: y.square().mean(0).sum() + w.square().sum() * (len(y) / 1000),
        lambda y, t, w: masked(y, t) + y.square().sum() * (1 / len(y)),
        lambda y, t, w: y[torch.arange(len(y)), t].sum() / (len(y) + 1e-3),
        lambda y, t, w: -y.log_softmax(1)[range(len(y)), t].mean(),
        lambda y, t, w: y[np.arange(len(y)), t] @ torch.tensor([0.5] * len(y), dtype=y.dtype),
        lambda y, t, w: y.flatten()[torch.tensor(range(0, y.numel(), y.shape[1])) + t].mean(),
        lambda y, t, w: sum(1 - CE(y[i], t[i]) for i in range(len(t))) / len(t),
        lambda y, t, w: masked(torch.stack([row.softmax(0) * w[0, 0] for row in y]), t),
    ],
)
def test_a_trace_of_a_fixed_size(loss_fn):
    twins = twins_of(loss_fn, lambda h: h.view(len(h), -1))
    twins.check_step(*rows(4), after=[rows(4)])


@pytest.mark.slow
def test_traces_of_several_sizes_join():
    twins = twins_of(lambda y, t, w: masked(y, t), lambda h: h.view(len(h), -1))
    twins.check_step(*rows(4), after=[rows(1)])


def test_a_model_that_spells_out_its_size():
    twins = twins_of(lambda y, t, w: masked(y, t), lambda h: h.view(4, -1))
    twins.eager_model.function = net().function
    twins.check_step(*rows(4), after=[rows(4)])


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda y, t, w: CE(y @ y.T, torch.arange(y.shape[0])),
        lambda y, t, w: CE(y @ y.T, torch.arange(len(y))),
        lambda y, t, w: F.mse_loss(y, y.flip(0)),
        lambda y, t, w: (y[1:] - y[:-1]).square().mean(),
        lambda y, t, w: (y * y[t]).mean(),
        lambda y, t, w: (y * y[0]).mean(),
        lambda y, t, w: (y * y[torch.arange(y.shape[0]) - 1]).mean(),
        lambda y, t, w: (each(y, t) * torch.arange(y.shape[0])).mean(),
        lambda y, t, w: CE(y.T.reshape(-1, 3), t),
        lambda y, t, w: each(y, t).max(),
        lambda y, t, w: sum(i * row.sum() for i, row in enumerate(y)),
    ],
)
def test_examples_that_meet_are_refused(loss_fn):
    twins = twins_of(loss_fn)
    with pytest.raises(pb.UnsupportedError, match='micro_batches="mean"'):
        twins.step.accumulate(*rows(4))
    twins.check_step(*rows(4))


def test_a_branch_that_the_one_batch_takes_otherwise():
    twins = twins_of(lambda y, t, w: CE(y, t) * (2 if y.shape[0] > 8 else 1))
    twins.check_step(*rows(4), after=[rows(4)])
    twins.step.accumulate(*rows(5))
    with pytest.raises(pb.UnsupportedError, match=r"(?s)lengths \[9, 9\].*discarded"):
        twins.step(*rows(4))
    twins.check_step(*rows(4))


def test_the_mean_of_any_losses():
    def contrastive(y, t):
        return CE(y @ y.T, torch.arange(y.shape[0]))

    model, parts = nn.Linear(4, 3).double(), [rows(5), rows(3)]
    twin = copy.deepcopy(model)
    step = pb.train_step(
        model, contrastive, sgd(model), parts[0], None, "reference", micro_batches="mean"
    )
    step.accumulate(*parts[0])
    expected = sum(len(x) / 8 * contrastive(twin(x), t) for x, t in parts)
    expected.backward()
    sgd(twin).step()
    assert_close(step(*parts[1]), expected)
    assert_close(model.state_dict(), twin.state_dict())
    with pytest.raises(pb.ArgumentError, match="micro_batches: expected"):
        pb.train_step(model, CE, sgd(model), parts[0], micro_batches="sum")


def test_empty_micro_batches():
    twins = twins_of(lambda y, t, w: each(y, t).sum() + w.square().sum())
    assert_close(twins.step.accumulate(*rows(0)), twins.model.layer.weight.square().sum())
    twins.check_step(*rows(0), after=[rows(3)])


@pytest.mark.parametrize("loss_fn", [masked, dice])
def test_batch_norm_sees_each_micro_batch_once_and_alone(loss_fn):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).double()
    twin, parts = copy.deepcopy(model), [rows(5), rows(3)]
    step = pb.train_step(model, loss_fn, sgd(model), parts[0], target="reference")
    reused = [x.clone() for x in parts[0]]
    step.accumulate(*reused)
    reused[0].zero_()
    apart = Formula(lambda m, xs: torch.cat([twin(x) for x in xs]))
    xs, ts = zip(*parts, strict=True)
    assert_close(step(*parts[1]), eager_step(apart, loss_fn, sgd(twin), (xs, torch.cat(ts))))
    assert_close(model.state_dict(), twin.state_dict())


def warming_up():
    def forward(m, x):
        return m.layer(x) * m.calls.add_(1).tanh()

    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))
    return Formula(forward, layer=layer, calls=nn.Buffer(torch.zeros(())))


@pytest.mark.parametrize("loss_fn", [masked, dice])
def test_buffers_that_the_loss_reads_advance_once(loss_fn):
    twins = Twins(warming_up(), loss_fn, rows(4))
    for _ in range(2):
        twins.check_step(*rows(3), after=[rows(5), rows(2)])


@pytest.mark.slow
def test_they_do_so_in_a_saved_step(tmp_path):
    twins, parts = Twins(warming_up(), masked, rows(4)), [rows(5), rows(3)]
    twins.step.save(tmp_path / "step.pbk", "cpu", entry_points=["accumulate"])
    loaded = pb.load(tmp_path / "step.pbk")
    loaded.accumulate(*(x.numpy() for x in parts[0]))
    loaded(*(x.numpy() for x in parts[1]))
    twins.check_step(*parts[1], after=parts[:1])
    twins.model.load_state_dict(loaded.state_dict())
    assert_close(twins.model.state_dict(), twins.eager_model.state_dict())


@pytest.mark.parametrize(
    ("kind", "update"),
    [
        (nn.Buffer, lambda m, h: m.centre.lerp_(h.mean(0), 0.5)),
        (nn.Buffer, lambda m, h: m.centre.add_(h.shape[0])),
        (nn.Buffer, lambda m, h: m.centre.add_(len(h))),
        (torch.clone, lambda m, h: setattr(m, "centre", m.centre.lerp(h.mean(0), 0.5))),
    ],
)
def test_a_running_statistic_that_the_loss_reads(kind, update):
    def forward(m, x):
        y = (h := m.layer(x)) - m.centre
        update(m, h.detach())
        return y

    def twins_with(**options):
        model = Formula(forward, layer=nn.Linear(4, 3), centre=kind(normal(3)))
        return Twins(model, CE, rows(4), **options)

    with pytest.raises(pb.UnsupportedError, match="reads centre, which each micro-batch changes"):
        twins_with().step.accumulate(*rows(4))
    twins, parts = twins_with(micro_batches="mean"), [rows(4), rows(4)]
    twins.step.accumulate(*parts[0])
    expected = sum(CE(twins.eager_model(x), t) for x, t in parts) / 2
    assert_close(twins(*parts[1]), expected.detach())


def test_a_second_pass_drops_what_the_first_has():
    """The gradient of a weight of 1 that scales each kept element tells which those were."""
    model = Formula(lambda m, x: F.dropout(x * m.w), w=nn.Parameter(torch.ones(())))
    x = torch.ones(50, 4)

    def loss_fn(y, t):
        return y.sum().square() + y.mean()

    step = pb.train_step(
        model, loss_fn, torch.optim.SGD(model.parameters(), 1), (x, x), target="reference"
    )
    step.accumulate(x, x)
    total = step(x, x).sqrt().round()
    torch.testing.assert_close(1 - model.w.detach(), 2 * total**2 + total / 400)


def test_weights_must_wait_for_a_second_pass():
    twins = twins_of(lambda y, t, w: dice(y, t))
    twins.step.accumulate(*rows(4))
    twins.model.load_state_dict(twins.eager_model.state_dict())
    with pytest.raises(pb.ArgumentError, match="changed since accumulate"):
        twins.step(*rows(4))
    assert_same(twins.model.state_dict(), twins.eager_model.state_dict())


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_bags(mode):
    Twins(
        nn.EmbeddingBag(3, 3, mode=mode), masked, (padded := torch.randint(3, (4, 2)), rows(4)[1])
    ).check_step(padded, rows(4)[1], after=[(padded[:3], rows(3)[1])])
    first = torch.randint(9, (7,)), torch.tensor([0, 2, 2]), torch.tensor([0, 1, 2])
    hollow = torch.randint(9, (0,)), torch.tensor([0, 0]), torch.tensor([0, 2])
    last = torch.randint(9, (5,)), torch.tensor([0, 4]), torch.tensor([2, 0])
    twins = Twins(nn.EmbeddingBag(9, 3, mode=mode), masked, first)
    indices, offsets, classes = map(torch.cat, zip(first, hollow, last, strict=True))
    offsets[3:] += 7
    expected = eager_step(
        twins.eager_model, masked, twins.eager_optimizer, (indices, offsets, classes)
    )
    twins.step.accumulate(*first)
    twins.step.accumulate(*hollow)
    assert_close(twins.step(*last), expected)
    assert_close(twins.model.state_dict(), twins.eager_model.state_dict())


def test_the_last_offset_is_no_bag():
    bag, indices = nn.EmbeddingBag(9, 3, include_last_offset=True), torch.arange(9)
    first = indices[:5], torch.tensor([0, 2, 5]), None
    twins = Twins(bag, lambda y, _: y.square().mean(), first)
    expected = bag(indices, torch.tensor([0, 2, 5, 6, 7, 9])).square().mean()
    twins.step.accumulate(*first)
    assert_close(twins.step(indices[5:], torch.tensor([0, 1, 2, 4]), None), expected)


def test_each_micro_batch_has_its_own_scalars():
    def mixed(y, target):
        return target[1] * CE(y, target[0]) + (1 - target[1]) * CE(y, 2 - target[0])

    parts = [(x, (t, normal())) for x, t in (rows(5), rows(3))]
    twins = Twins(nn.Linear(4, 3), mixed, parts[0])
    expected = sum(len(x) / 8 * mixed(twins.eager_model(x), target) for x, target in parts)
    expected.backward()
    twins.eager_optimizer.step()
    twins.step.accumulate(*parts[0])
    assert_close(twins.step(*parts[1]), expected)
    assert_close(twins.model.state_dict(), twins.eager_model.state_dict())


def test_a_changing_number_over_a_fixed_size():
    beta = [0.5]
    twins = twins_of(lambda y, t, w: beta[0] / len(y) * y.square().sum())
    beta[0] = 0.3
    twins.check_step(*rows(4), after=[rows(4)])


def test_a_language_model():
    def forward(m, ids):
        h = m.block(m.table(ids), src_key_padding_mask=ids == 0)
        return (h @ m.table.weight.T)[:, :-1].flatten(0, 1)

    def text(count):
        ids = torch.randint(5, (count, 4)).index_fill(1, torch.tensor([0]), 1)
        return ids, ids.masked_fill(ids == 0, -100)

    block = nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True)
    model = Formula(forward, table=nn.Embedding(5, 4), block=block)
    twins = Twins(model, lambda y, t: CE(y, t[:, 1:].flatten()), text(3))
    twins.check_step(*text(2), after=[text(3)])
    assert len(twins.step._steps.known[0].latest) == 2
