"""Autocast and 16-bit weights, against eager torch's own distance from float64."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from compilations import compilations
from eager_training import Formula, eager_step
from private_training import Probe, clipped_sum, each_gradient, flat
from through_dynamo import compiled, fresh, slow_but  # noqa: F401
from torch import nn
from torch.utils.checkpoint import checkpoint

import pullback as pb

BF16, FP16 = torch.bfloat16, torch.float16
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def cnn():
    layers = nn.Conv2d(3, 8, 3, padding="same"), nn.BatchNorm2d(8), nn.SiLU(), nn.AvgPool2d(2)
    model = nn.Sequential(*layers, nn.Conv2d(8, 8, 3), nn.GELU(), nn.Flatten(), nn.Linear(32, 5))
    return model, (torch.randn(6, 3, 8, 8), torch.randint(5, (6,)))


def transformer():
    def forward(m, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(7, dtype=m.head.weight.dtype)
        return m.head(m.block(m.table(tokens), mask, is_causal=True)).transpose(1, 2)

    block = nn.TransformerEncoderLayer(32, 2, 32, 0.0, "gelu", batch_first=True)
    model = Formula(forward, table=nn.Embedding(11, 32), block=block, head=nn.Linear(32, 11))
    return model, (torch.randint(11, (4, 7)), torch.randint(11, (4, 7)))


def on_sequences(forward, **members):
    model = Formula(forward, first=nn.Linear(8, 8), **members)
    return model, (torch.randn(6, 5, 8), torch.randint(8, (6,)))


def gru():
    return on_sequences(lambda m, x: m.rnn(m.first(x).to(x))[0][-6:, -1], rnn=nn.GRU(8, 8, 2))


def einsum():
    """It has no rule, and autocast acts on the products inside it."""
    return on_sequences(lambda m, x: torch.einsum("bld,ble->be", m.first(x), x))


def checkpointed():
    return on_sequences(
        lambda m, x: checkpoint(lambda x: m.first(m.first(x).tanh()), x, use_reentrant=False)[:, 0]
    )


def reentrant():
    return on_sequences(
        lambda m, x: checkpoint(lambda x: m.first(x).tanh(), m.first(x), use_reentrant=True)[:, 0]
    )


class Product(torch.autograd.Function):
    """Its backward meets mixed dtypes, which only `custom_bwd` lets it multiply."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.T @ grad


def custom():
    return on_sequences(lambda m, x: Product.apply(m.first(x)[:, 0], m.first.weight))


def branching():
    def forward(m, x):
        y = m.first(x)[:, 0]
        return m.first(y) if m.first(y).abs().max() < 100 else y

    return on_sequences(forward)


def converted(batch, dtype):
    return [x.to(dtype) if x.is_floating_point() else x for x in batch]


def eager_gradient(model, batch, dtype=None, run=lambda model: model):
    """Under autocast to `dtype`, with the scale that a step starts from."""
    model, scale = copy.deepcopy(model), 256 if dtype == FP16 else 1
    with torch.autocast("cpu", dtype or BF16, enabled=dtype is not None):
        loss = F.cross_entropy(run(model)(batch[0]), batch[1])
    (loss * scale).backward()
    return flat(x.grad.double() for x in model.parameters() if x.requires_grad) / scale


def step_gradient(model, batch, dtype=None, target="reference", cuts=()):
    with torch.autocast("cpu", dtype or BF16, enabled=dtype is not None):
        probe = Probe(copy.deepcopy(model), F.cross_entropy, batch, None, target)
        probe.step.loss_scale = 256
        *early, last = zip(*(x.tensor_split(cuts) for x in batch), strict=True)
        for micro_batch in early:
            probe.step.accumulate(*micro_batch)
        return probe(*last).double()


def assert_as_near_as_eager(found, model, batch, dtype=None):
    """And no nearer than float32 would be, which shows that 16 bits were used at all."""
    exact = eager_gradient(copy.deepcopy(model).double(), converted(batch, torch.float64))
    eager = (eager_gradient(model, batch, dtype) - exact).norm()
    assert eager / 50 < (found - exact).norm() <= 2 * eager


@pytest.mark.parametrize(
    ("make", "dtype", "target"),
    [
        (cnn, BF16, "reference"),
        (transformer, FP16, "reference"),
        slow(cnn, FP16, "cpu"),
        slow(transformer, BF16, "cpu"),
        slow(cnn, BF16, "cuda-sim"),
        slow(transformer, FP16, "cuda-sim"),
    ],
)
def test_gradients_under_autocast(make, dtype, target):
    model, batch = make()
    assert_as_near_as_eager(step_gradient(model, batch, dtype, target), model, batch, dtype)


@pytest.mark.parametrize(
    "make", slow_but([einsum, custom, gru, checkpointed, reentrant, branching], einsum, custom)
)
def test_model_code_under_autocast(make):
    model, batch = make()
    assert_as_near_as_eager(step_gradient(model, batch, BF16), model, batch, BF16)


@pytest.mark.parametrize("make", slow_but([einsum, cnn, transformer, custom, checkpointed], einsum))
def test_torch_compile_leaves_nothing_to_torch(make):
    model, batch = make()
    assert_as_near_as_eager(eager_gradient(model, batch, BF16, compiled), model, batch, BF16)


@pytest.mark.parametrize(("make", "dtype"), [slow(cnn, FP16), slow(transformer, BF16), (gru, BF16)])
def test_weights_of_16_bits(make, dtype):
    model, batch = make()
    model, batch = model.to(dtype), converted(batch, dtype)
    assert_as_near_as_eager(step_gradient(model, batch), model, batch)


def blocks():
    """Its result is exact unless the second product has 16 bits, or the first has not."""

    def forward(m, x):
        with torch.autocast("cpu", BF16):
            low = x @ m.weight
            with torch.autocast("cpu", enabled=False):
                return low.float() @ m.weight

    return Formula(forward, weight=nn.Parameter(torch.eye(3) * 1.001)), torch.randn(4, 3)


def test_blocks_inside_the_model():
    model, x = blocks()
    torch.testing.assert_close(compiled(model)(x), model(x))
    optimizer = torch.optim.SGD(model.parameters(), 0)
    step = pb.train_step(model, lambda y, _: (y.sum(), y), optimizer, (x, None), None, "reference")
    torch.testing.assert_close(step(x, None)[1], model(x))


@pytest.mark.slow
def test_each_call_follows_autocast_as_it_stands(tmp_path):
    model, x = nn.Linear(5, 3), torch.randn(4, 5)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    step = pb.train_step(model, lambda y, _: (y.float().sum(), y), optimizer, (x, None))
    for dtype in (None, BF16, None, BF16):
        with torch.autocast("cpu", BF16, enabled=dtype is not None):
            expected = model(x)  # This fills autocast's cache.
            for call in (step, step.evaluate):
                torch.testing.assert_close(call(x, None)[1], expected)
            torch.testing.assert_close(model(x), expected)
    with compilations() as compiled_again:
        step(x, None)
    assert not compiled_again
    with torch.autocast("cpu", BF16):
        loss, _ = step(x, None)
    step.save(tmp_path / "step.pbk")
    assert pb.load(tmp_path / "step.pbk")(x, None)[0] == loss


def test_a_backward_runs_outside_autocast():
    class Wide(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad @ (torch.eye(3) * 1.001)

    model = Formula(lambda m, x: Wide.apply(m.weight * x), weight=nn.Parameter(torch.ones(3)))
    batch = torch.ones(1, 3), None
    with torch.autocast("cpu"):
        found = Probe(model, lambda y, _: y.sum(), batch, None)(*batch)
    torch.testing.assert_close(found, torch.full([3], 1.001))


def test_an_explicit_cast_rounds():
    x, b = torch.randn(4, 5), torch.randn(5)
    found = compiled(lambda x, b: (x * 3).bfloat16() + b, "cpu")(x, b)
    assert found.equal((x * 3).bfloat16() + b)


def test_a_product_of_mixed_dtypes_is_refused_as_in_torch():
    model, batch = nn.Linear(3, 2).bfloat16(), (torch.randn(4, 3), torch.randn(4, 2))
    with pytest.raises(pb.PullbackError, match="dtype"):
        Probe(model, F.mse_loss, batch, None)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_numbers_meet_a_tensor_as_in_torch(dtype):
    def function(x):
        return x == 0.1, x > 0.1, x * 0.1, (1 / x).nan_to_num(), torch.rand_like(x.repeat(999)) < 1

    x = torch.tensor([0, 0.1, 0.3, -7], dtype=dtype)
    torch.testing.assert_close(compiled(function)(x), function(x), rtol=0, atol=0)


class Numbered(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.weight, self.function, self.number = nn.Parameter(torch.ones(())), function, 0.5

    def forward(self, x):
        return self.function(x, self.number)

    def step(self, x):
        def loss(output, _):
            return self.weight.sum(), output

        optimizer = torch.optim.SGD(self.parameters(), 0)
        return pb.train_step(self, loss, optimizer, (x, None), target="reference")


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_number_that_changes_is_rounded_no_more_than_a_constant(dtype):
    def function(x, k):
        wide, scaled = x.float(), x.clone()
        scaled *= k
        return (
            *(x * k, x / k, k - x, x[0] * k, scaled, x.lerp(2 * x, k), x < k, x == k),
            *(x.add(x, alpha=k), wide.add(x, alpha=k), x.clone().sub_(wide, alpha=k)),
        )

    x = torch.tensor([0.3, 0.11, -0.57, 0.013, 0.4], dtype=dtype)
    model = Numbered(function)
    step = model.step(x)
    for model.number in (0.3, 1e5):
        _, expected = copy.deepcopy(model).step(x)(x, None)
        torch.testing.assert_close(step(x, None)[1], expected, rtol=0, atol=0)
    torch.testing.assert_close(expected[:2], (x * 1e5, x / 1e5), rtol=0, atol=0)


def test_random_numbers_keep_their_laws_in_bfloat16():
    x = torch.ones(100_000, dtype=BF16)
    model = Numbered(lambda x, rate: (F.dropout(x, rate), x.clone().uniform_(2, 3)))
    step = model.step(x)
    model.number = 0.001
    _, (dropped, uniform) = step(x, None)
    assert dropped.dtype == BF16
    assert 60 < (dropped == 0).sum() < 140
    assert uniform.unique().tolist() == [2 + i / 64 for i in range(64)]


def test_eager_code_in_the_block_sees_each_update():
    model, batch = nn.Linear(4, 2), (torch.randn(8, 4), torch.randn(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    with torch.autocast("cpu", BF16):
        step = pb.train_step(model, F.mse_loss, optimizer, batch, target="reference")
        before = model(batch[0])
        step(*batch)
        after = model(batch[0])
    with torch.autocast("cpu", BF16):
        assert torch.equal(after, model(batch[0]))
    assert not torch.equal(after, before)


OPTIMIZERS = {
    "adamw": lambda x: torch.optim.AdamW(x, 0.05, eps=1e-3),
    "momentum": lambda x: torch.optim.SGD(x, 0.3, 0.9),
    "adagrad": lambda x: torch.optim.Adagrad(x, 0.1, eps=1e-3),
    "rmsprop": lambda x: torch.optim.RMSprop(x, 0.01, eps=1e-2, momentum=0.5),
    "nadam": lambda x: torch.optim.NAdam(x, 0.05, eps=1e-3),
    "muon": lambda x: torch.optim.Muon(x, 0.05),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, BF16) for name in ("adamw", "rmsprop")),
        *(slow(name, BF16) for name in ("momentum", "adagrad", "nadam", "muon")),
        ("muon", torch.float32),
    ],
)
def test_optimizers_keep_torchs_dtypes(name, dtype):
    model = nn.Linear(16, 8, bias=False).to(dtype)
    eager, start = copy.deepcopy(model), model.weight.detach().double()
    batch = torch.randn(64, 16).to(dtype), torch.randn(64, 8).to(dtype)
    ours, theirs = (OPTIMIZERS[name](x.parameters()) for x in (model, eager))
    step = pb.train_step(model, F.mse_loss, ours, batch, target="reference")
    for _ in range(3):
        step(*batch)
        eager_step(eager, F.mse_loss, theirs, batch)
    # A few roundings of 2⁻⁸ each. Muon's iteration is in bfloat16, whatever the weights are.
    assert (model.weight - eager.weight).norm() < 0.04 * (eager.weight - start).norm()
    for key, expected in theirs.state[eager.weight].items():
        found = ours.state[model.weight][key]
        assert found.dtype == expected.dtype
        assert (found - expected).norm() <= 0.04 * expected.norm()


def test_micro_batches_add_up_in_float32():
    """In bfloat16, 256 + 1 is 256."""
    model = Formula(lambda m, x: m.weight * x, weight=nn.Parameter(torch.ones(1, dtype=BF16)))
    large, small = ((torch.full([2, 1], n, dtype=BF16), None) for n in (128, 0.5))
    probe = Probe(model, lambda y, _: y.sum(), large, None)
    for micro_batch in (large, *[small] * 7):
        probe.step.accumulate(*micro_batch)
    assert probe(*small) == probe.loss == 264


@pytest.mark.parametrize("dtype", [slow(BF16), FP16])
def test_micro_batches_under_autocast(dtype):
    model, batch = einsum()
    assert_as_near_as_eager(step_gradient(model, batch, dtype, cuts=[2]), model, batch, dtype)


def test_a_mean_over_micro_batches_stays_within_float16():
    """Neither its sum nor its cotangent before the division would."""
    model = Formula(lambda m, x: m.weight * x, weight=nn.Parameter(torch.ones(1, dtype=FP16)))
    batch = torch.full([4096, 1], 20, dtype=FP16), None
    probe = Probe(model, lambda y, _: y.mean(), batch, None)
    probe.step.loss_scale = 1024
    probe.step.accumulate(*batch)
    assert probe(*batch) == probe.loss == 20


@pytest.mark.parametrize(
    ("weights", "dtype"), [(torch.float32, BF16), (BF16, None), slow(torch.float32, FP16)]
)
def test_a_private_sum_keeps_its_bound(weights, dtype):
    """The positions nearly cancel, so a clipped cotangent that was rounded would show."""
    model = nn.Sequential(nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 24)).to(weights)
    x = torch.randn(8, 1, 24).expand(8, 2, 24).to(weights)
    y = torch.randn(8, 1, 24) * torch.tensor([[1], [-0.97]])
    found = []

    class Recording(torch.optim.Optimizer):
        def step(self):
            for own in self.param_groups[0]["params"]:
                self.state[own]["grad"] = own.grad.float()

    optimizer = Recording(model.parameters(), {})
    with torch.autocast("cpu", dtype or BF16, enabled=dtype is not None):
        privacy = pb.Privacy(0.01, 0, expected_batch_size=1)
        loss_fn = lambda y, t: (y * t).sum()  # noqa: E731
        step = pb.train_step(model, loss_fn, optimizer, (x, y), privacy, "reference")
        for i in range(8):
            step(x[i : i + 1], y[i : i + 1])
            found.append(flat(own["grad"] for own in optimizer.state.values()).double().norm())
    assert step.loss_scale is None
    # A traced optimizer gets the noisy mean in the weights' dtype.
    slack = 1e-6 if weights == torch.float32 else 2**-8
    assert min(found) > 0.009 and max(found) <= 0.01 * (1 + slack)


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Conv1d(3, 3, 3, padding=1), nn.Tanh(), nn.Linear(4, 4)),
        slow(lambda: Recurrent(4, 4, batch_first=True)),
    ],
)
@pytest.mark.parametrize("size", [1e-9, 1e7])
def test_private_gradients_neither_underflow_nor_overflow_in_float16(make, size):
    model, x, y = make(), torch.randn(5, 3, 4), torch.randn(5, 3, 4) * size

    def loss(out, y):
        return (out.float() * y).sum()

    rows = each_gradient(model, loss, (x, y))[1]
    limit = rows.norm(dim=1).median().item()
    with torch.autocast("cpu", FP16):
        probe = Probe(model, loss, (x, y), pb.Privacy(limit, 0, expected_batch_size=1))
        found, expected = probe(x, y), clipped_sum(rows, limit)
    assert "float16" in probe.step.explain()
    assert (found - expected).norm() < 0.01 * expected.norm()


SATURATING = {
    "sigmoid": lambda x: F.binary_cross_entropy(x.sigmoid().float(), torch.zeros_like(x).float()),
    "tanh": lambda x: (1 - x.tanh().float().square() + 1e-6).log().mean(),
    "expm1": lambda x: ((-x).expm1().float() + 1 + 1e-8).log().mean(),
    "softmax": lambda x: -(1 - (x.view(2, 6) * 8).softmax(-1).float() + 1e-8).log()[:, -1].mean(),
}


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("name", SATURATING)
def test_a_result_that_rounds_to_one_has_no_slope(name, dtype):
    """The loss divides by 1 − y, which the slope must cancel."""
    model, x = nn.Linear(1, 12, bias=False), torch.ones(1, 1)
    model.weight.data[:, 0] = torch.arange(12)
    optimizer = torch.optim.SGD(model.parameters(), 0, momentum=0.5)

    def loss(y, _):
        return SATURATING[name](y)

    with torch.autocast("cpu", dtype):
        (expected,) = torch.autograd.grad(loss(model(x), None), model.weight)
        options = {"target": "reference", "loss_scaling": False}
        pb.train_step(model, loss, optimizer, (x, None), **options)(x, None)
    found = optimizer.state[model.weight]["momentum_buffer"]
    # In float16, both overflow where the result is 1.
    torch.testing.assert_close(found, expected, rtol=0.02, atol=1e-6, equal_nan=True)
