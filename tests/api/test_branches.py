"""Python that branches on a tensor's value, against eager torch."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compilations import compilations
from eager_training import Formula, Twins, assert_close, assert_same, normal, sgd, state_of
from marks import slowly
from onnx_running import OnnxFile
from torch import nn

import pullback as pb


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rows(count, shift=0.0):
    return normal(count, 3) / 4 + shift, normal(count, 2)


def net(forward):
    return Formula(forward, layer=nn.Linear(3, 2), norm=nn.BatchNorm1d(2))


def two_ways(m, x):
    y = m.layer(x)
    return y.tanh() if x.mean() > 0 else y * 2


def nested(m, x):
    y = m.norm(m.layer(x))
    if x.min() > 0:
        return y.sin() if (x > 3).any() else y.cos()
    return -y if x.max().item() < 0 else y


def halving(m, x):
    while x.abs().max() > 1:
        x = x / 2
    return m.layer(x)


def repeated(m, x):
    y = m.layer(x)
    for _ in range(x.mean().round().abs().long().item()):
        y = y.sin()
    return y


def compared(m, x):
    is_positive = torch.equal(x, x.abs()) and torch.allclose(x, x.relu())
    return m.layer(x) * (2 if is_positive else 3)


def guarded(m, x):
    index = x.round().long()
    if index.min() >= 0 and index.max() < 2:
        x = x + m.layer.bias[index]
    return m.layer(x)


@pytest.mark.parametrize(
    "forward", [two_ways, guarded, *slowly(nested, halving, repeated, compared)]
)
def test_each_batch_goes_its_own_way(forward):
    twins = Twins(net(forward), F.mse_loss, rows(4, 0.5))
    batches = [rows(n, shift) for n, shift in [(4, 0.5), (5, -2), (3, 4), (4, 0)]]
    for batch in batches:
        twins.check_step(*batch)
    with compilations() as programs:
        for batch in reversed(batches):
            twins.check_step(*batch)
    assert not programs


@pytest.mark.slow
def test_on_the_cpu_a_failed_check_has_written_nothing():
    twins = Twins(net(nested), F.mse_loss, rows(4, 2), target="cpu")
    for shift in (2, -2, 2):
        twins.check_step(*rows(4, shift))


def test_evaluate_and_python_state_follow_the_way():
    ways = []

    def forward(m, x):
        ways.append("up" if x.mean() > 0 else "down")
        return m.layer(x)

    model = net(forward).double()
    step = pb.train_step(model, F.mse_loss, sgd(model), rows(4, 1), target="reference")
    for call, shift in (step, -1), (step.evaluate, 1), (step.evaluate, -1), (step, 1):
        call(*rows(4, shift))
    assert ways == ["down", "up", "down", "up"]


@pytest.mark.slow
def test_where_the_other_way_raises_the_user_gets_that_error():
    class Diverged(Exception):
        pass

    def loss_fn(y, t):
        if not t.isfinite().all():
            raise Diverged
        torch._check(t.max().item() < 50.0, lambda: "too large")
        # Dynamo, once used, switches the default off.
        return -torch.distributions.Normal(y, t.square() - 1, validate_args=True).log_prob(t).mean()

    x, t = rows(4)
    twins = Twins(net(nested), loss_fn, (x, t.abs() + 2))
    twins.check_step(x, t.abs() + 2)
    before = state_of(*twins.sides[0])
    with pytest.raises(Diverged):
        twins(x, t / 0)
    with pytest.raises(Exception, match="too large"):
        twins(x, t + 100)
    # torch 2.16 has other words for an exported graph.
    with pytest.raises(ValueError, match=r"Expected parameter (scale|to satisfy its distribution)"):
        twins(x, t * 0)
    assert_same(state_of(*twins.sides[0]), before)
    twins.check_step(x, t.abs() + 3)


@pytest.mark.slow
def test_a_branch_on_a_random_number_keeps_its_odds():
    taken = []

    def forward(m, x):
        taken.append(bool(torch.rand(()) < 0.25))
        return m.layer(x)

    model = net(forward).double()
    step = pb.train_step(model, F.mse_loss, sgd(model), batch := rows(2), target="reference")
    for _ in range(300):
        step(*batch)
    assert len(taken) == 300 and 50 < sum(taken) < 100


def dropping_layers(m, x):
    for chance in x[0]:
        x = x.sin() if chance < 0 else x
    return m.layer(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (dropping_layers, r"way through the branch in dropping_layers, .*test_branches.py"),
        (lambda m, x: m.layer(x) / len(x), r"length of axis 0 of input: .*calls len\(\)"),
    ],
)
def test_a_step_that_keeps_compiling_says_why_once(forward, cause):
    signs = torch.cartesian_prod(*[torch.tensor([1.0, -1.0]).double()] * 3)
    batches = [(x.repeat(2 + n, 1), normal(2 + n, 2)) for n, x in enumerate(signs[:6])]
    model = net(forward).double()
    step = pb.train_step(model, F.mse_loss, sgd(model), batches[0], target="reference")
    with warnings.catch_warnings(action="error", category=UserWarning):
        for batch in batches[:3]:
            step(*batch)
    with pytest.warns(UserWarning, match=cause) as caught:
        for batch in batches[3:]:
            step(*batch)
    assert len(caught) == 1


@pytest.mark.slow
def test_a_transformer_with_masks():
    def forward(m, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], dtype=x.dtype)
        return m.transformer(x, x, tgt_mask=mask, src_key_padding_mask=x[..., 0] > 1.5)

    model = Formula(forward, transformer=nn.Transformer(4, 2, 1, 1, 8, 0.0, batch_first=True))
    twins = Twins(model, F.mse_loss, (normal(2, 3, 4), normal(2, 3, 4)))
    twins.check_step(normal(3, 3, 4), normal(3, 3, 4))


def test_micro_batches_must_all_go_the_one_batchs_way():
    def forward(m, x):
        return m.layer(x) * (2 if x.sum() > 20 else 1)

    twins = Twins(net(forward), F.mse_loss, rows(4))
    twins.check_step(*rows(3, 4), after=[rows(2, 4)])
    before = state_of(*twins.sides[0])
    twins.step.accumulate(*rows(4, 1))
    with pytest.raises(pb.UnsupportedError, match='goes both ways; pass micro_batches="mean"'):
        twins(*rows(4, 4))
    with pytest.raises(pb.UnsupportedError, match="another way than each of them"):
        twins(*rows(4, 1))
    assert_same(state_of(*twins.sides[0]), before)


def test_averaged_micro_batches_each_go_their_own_way():
    twins = Twins(net(two_ways), F.mse_loss, rows(4), micro_batches="mean")
    parts = rows(3, 1), rows(3, -1)
    twins.step.accumulate(*parts[0])
    expected = sum(F.mse_loss(twins.eager_model(x), t) for x, t in parts) / 2
    assert_close(twins(*parts[1]), expected.detach())


def test_a_private_step_does_not_choose_its_program_by_the_data():
    model = Formula(two_ways, layer=nn.Linear(3, 2)).double()
    privacy = pb.Privacy(1.0, 1.0)
    step = pb.train_step(model, F.mse_loss, sgd(model), rows(4, 2), privacy, "reference")
    step(*rows(5, 2))
    before = copy.deepcopy(model.state_dict())
    for is_training in (True, False):
        model.train(is_training)
        model.layer.bias.requires_grad_(is_training)  # which takes a new trace
        with pytest.raises(pb.BranchError, match=r"in two_ways, .*expected True.* got False"):
            step(*rows(4, -2))
    assert_same(model.state_dict(), before)


@pytest.mark.slow
def test_files_keep_the_check(tmp_path):
    model = Formula(two_ways, layer=nn.Linear(3, 2)).double()
    pb.export_gradient(model, F.mse_loss, rows(4, 2), tmp_path / "grad.onnx")
    pb.train_step(model, F.mse_loss, sgd(model), rows(4, 2)).save(
        tmp_path / "step.pbk", entry_points=[]
    )
    exported, saved = OnnxFile(tmp_path / "grad.onnx").session, pb.load(tmp_path / "step.pbk")
    (x, t), other = rows(3, 2), rows(3, -2)[0].numpy()
    expected = F.mse_loss(model(x), t).item()
    with pytest.raises(pb.BranchError, match="in two_ways"):
        saved(other, t.numpy())
    np.testing.assert_allclose(saved(x.numpy(), t.numpy()), expected)
    feed = {"input": x.numpy(), "target": t.numpy()}
    np.testing.assert_allclose(exported.run(["loss"], feed)[0], expected)
    for name in ("loss", "layer.weight_grad"):
        with pytest.raises(Exception, match="branches on a tensor's value"):
            exported.run([name], {**feed, "input": other})


@pytest.mark.slow
@pytest.mark.parametrize("convert", [lambda x: float(x), int, torch.Tensor.item])
def test_a_number_from_a_tensor_meets_a_changing_one(convert):
    limit = 0.0

    def forward(m, x):
        scale = [1, 2, 3][int(x.mean().abs().clamp(max=2))]
        return m.layer(x) * (scale if convert(x.mean()) > limit else -1)

    twins = Twins(net(forward), F.mse_loss, rows(4))
    for limit, shift in (0.0, 1.5), (1.7, 1.5), (1.8, 2.5), (3.0, 2.5), (-1.0, 0.5):  # noqa: B007
        twins.check_step(*rows(4, shift))


@pytest.mark.slow
def test_sizes_from_a_list_of_lengths():
    def forward(m, x, lengths):
        return torch.stack([m.layer(part).cumsum(0)[-1] for part in x.split(lengths.tolist())])

    def batch(*lengths):
        return normal(sum(lengths), 3), torch.tensor(lengths), normal(len(lengths), 2)

    twins = Twins(net(forward), F.mse_loss, batch(2, 3))
    for lengths in (2, 3), (4, 1), (1, 2, 2):
        twins.check_step(*batch(*lengths))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop])
def test_a_way_that_trains_nothing(kind):
    def loss_fn(y, t):
        return F.mse_loss(y, t) if t.any() else torch.tensor(0.0, requires_grad=True).double()

    (x, t), model = rows(4), Formula(lambda m, x: m.layer(x), layer=nn.Linear(3, 2))
    twins = Twins(model, loss_fn, (x, t), lambda m: kind(m.parameters()))
    for factor in (1, 0, 1):
        twins.check_step(x, t * factor)
