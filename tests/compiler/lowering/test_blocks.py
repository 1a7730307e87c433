"""Attention and logits in blocks of rows, against eager torch in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from attention_forms import (
    ANY_LENGTH,
    FORMS,
    HEADS,
    SKIPPING,
    WIDTH,
    Layer,
    batch_of,
    distances,
    fused_causal,
    fused_padded,
    inputs,
    learned_bias,
    learned_slopes,
    relative_keys,
    scores,
    watching,
    window,
)
from eager_training import Formula, Twins, assert_close, normal
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import pullback as pb

LENGTH = 131


def each(forms, quick):
    marks = {form: [] if form in quick else [pytest.mark.slow] for form in forms}
    cases = [pytest.param(form, marks=marks[form], id=form.__name__) for form in forms]
    return pytest.mark.parametrize("form", cases)


def compiled(form, **options):
    torch.compiler.reset()
    return torch.compile(form, backend="pullback", dynamic=False, options=options)


def derivatives(form, arguments, order=2):
    def gradients(y, **options):
        wanted = [x for x in arguments if x.requires_grad]
        return torch.autograd.grad(y, wanted, allow_unused=True, materialize_grads=True, **options)

    with sdpa_kernel(SDPBackend.MATH):
        y = form(*arguments)
    first = gradients(y.sin().sum(), create_graph=order == 2)
    return y, first, gradients(sum(x.square().sum() for x in first)) if order == 2 else None


@each(FORMS, quick=[fused_padded])
def test_a_form_and_two_derivatives(form):
    arguments = inputs(LENGTH)
    with watching() as seen:
        got = derivatives(compiled(form), arguments)
    torch.testing.assert_close(got, derivatives(form, arguments), rtol=1e-8, atol=1e-8)
    # A small bias of each head's is kept.
    assert seen.largest <= (HEADS * LENGTH**2 if form is learned_bias else LENGTH**2 - 1)
    assert seen.skips or form not in SKIPPING


@each([fused_causal, fused_padded, window, learned_bias, learned_slopes], quick=[window])
def test_a_step_that_was_traced_short_runs_at_any_length(form):
    twins = Twins(Layer(form), F.mse_loss, batch_of(9), target="cpu", dynamic_axes=ANY_LENGTH)
    for length, batch in [(9, 2), (1, 1), (64, 3), (65, 1), (301, 2)]:
        with watching(batch=batch, length=length) as seen:
            twins.check_step(*batch_of(length, batch))
    assert seen.largest < length**2


@pytest.mark.slow
def test_heads_that_are_merged_with_a_named_batch():
    twins = Twins(Layer(relative_keys), F.mse_loss, batch_of(LENGTH), target="cpu")
    twins.check_step(*batch_of(LENGTH, 3))


@pytest.mark.slow
def test_a_saved_step_gives_the_same_bits_on_any_number_of_threads(tmp_path, monkeypatch):
    model = Layer(fused_padded).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step = pb.train_step(model, F.mse_loss, optimizer, batch_of(9), dynamic_axes=ANY_LENGTH)
    step.save(tmp_path / "step.pbk", entry_points=[])
    batch = batch_of(203, 3)
    expected = [step(*batch).item() for _ in range(2)]
    for threads in (1, 3, 7):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        loaded = pb.load(tmp_path / "step.pbk")
        assert [float(loaded(*(x.numpy() for x in batch))) for _ in range(2)] == expected


@pytest.mark.slow
def test_a_private_step_clips_each_examples_gradient():
    model, batch = Layer(fused_causal).double(), batch_of(LENGTH, 3)
    eager, total = copy.deepcopy(model), 0
    for x, ids, y in zip(*(part.split(1) for part in batch), strict=True):
        loss = F.mse_loss(eager(x, ids), y)
        grads = torch.autograd.grad(loss, [*eager.parameters()], materialize_grads=True)
        flat = nn.utils.parameters_to_vector(grads)
        total = total + flat * 1e-3 / flat.norm()
    privacy = pb.Privacy(max_grad_norm=1e-3, noise_multiplier=0.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    step = pb.train_step(model, F.mse_loss, optimizer, batch, privacy=privacy)
    with watching(batch=3) as seen:
        step(*batch)
    before, after = (nn.utils.parameters_to_vector(x.parameters()) for x in (eager, model))
    torch.testing.assert_close(before - after, total / 3, rtol=1e-4, atol=1e-12)
    assert seen.skips


@pytest.mark.slow
def test_dropout_drops_the_same_weights_in_both_passes():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.25, is_causal=True)

    q, k, *_ = inputs(LENGTH)
    # With the identity for values, the result is the weights.
    v = torch.eye(LENGTH, dtype=q.dtype).repeat(2, HEADS, 1, 1).requires_grad_()
    with watching() as seen:
        got = derivatives(compiled(attend), [q, k, v])
    kept, hidden = got[0].detach() != 0, distances(q, k) < 0

    def expected(q, k, v):
        return (scores(q, k).masked_fill(hidden, -torch.inf).softmax(-1) * kept / 0.75) @ v

    torch.testing.assert_close(got, derivatives(expected, [q, k, v]), rtol=1e-8, atol=1e-8)
    assert kept[..., ~hidden].double().mean().item() == pytest.approx(0.75, abs=0.01)
    assert seen.skips


@pytest.mark.slow
def test_a_row_that_sees_nothing_is_nan_under_a_plain_softmax():
    def attend(q, k, v, table, ids):
        return scores(q, k).masked_fill(distances(q, k) <= 70, -torch.inf).softmax(-1) @ v

    got, expected = (derivatives(f, inputs(LENGTH), order=1) for f in (compiled(attend), attend))
    assert expected[0][..., :71, :].isnan().all()
    torch.testing.assert_close(got, expected, equal_nan=True)


def filled(q, k, v, table, ids):
    return scores(q, k).masked_fill(distances(q, k) < 0, -1e9).softmax(-1) @ v


def added(q, k, v, table, ids):
    return (scores(q, k) + (distances(q, k) < 0) * -1e9 + table[0, 0]).softmax(-1) @ v


@each([filled, added], quick=[filled])
def test_scores_that_rival_a_finite_fill(form):
    run = compiled(form)
    q, k, v, table, ids = (x.detach() for x in inputs(LENGTH))
    with watching() as seen:
        torch.testing.assert_close(run(q, k, v, table, ids), form(q, k, v, table, ids))
    assert seen.skips
    # Keys that grow with their position: the fill hides too little, or all that is seen.
    ramp = torch.arange(1, LENGTH + 1)[:, None] * 1e9
    for large in (k.abs() * ramp, k.abs() * -ramp):
        arguments = q.abs(), large, v, table, ids
        torch.testing.assert_close(run(*arguments), form(*arguments))


@pytest.mark.slow
def test_the_least_float16_is_a_fill():
    def attend(q, k, v):
        return scores(q, k).masked_fill(distances(q, k) < 0, -65504).softmax(-1) @ v

    arguments = [x.detach().half() for x in inputs(LENGTH)[:3]]
    with watching() as seen:
        torch.testing.assert_close(
            compiled(attend)(*arguments), attend(*arguments), rtol=0, atol=4e-3
        )
    assert seen.skips


@pytest.mark.slow
def test_exact_precision_multiplies_what_is_masked():
    q, k, v, *others = (x.detach() for x in inputs(LENGTH))
    v[..., -1, :] = torch.nan
    assert compiled(window, precision="exact")(q, k, v, *others).isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("length", [LENGTH, 192])
def test_float32_stays_within_its_buffers(length):
    arguments = inputs(length, dtype=torch.float32)
    got = derivatives(compiled(fused_padded, target="cpu:check"), arguments, order=1)
    expected = derivatives(fused_padded, arguments, order=1)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_bank_of_keys_is_read_before_it_is_replaced():
    def forward(self, x):
        keys = self.bank.clone()
        self.bank.copy_(x.detach().mean(0))
        return scores(self.project(x), keys).softmax(-1) @ keys

    model = Formula(forward, project=nn.Linear(WIDTH, WIDTH))
    model.register_buffer("bank", normal(HEADS, LENGTH, WIDTH))
    batches = [(normal(2, HEADS, LENGTH, WIDTH),) * 2 for _ in range(2)]
    twins = Twins(model, F.mse_loss, batches[0], target="cpu")
    for batch in batches:
        twins.check_step(*batch)
    assert ".block" in twins.step.explain()


def flat(logits, y):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten())


def shifted(logits, y):
    return F.cross_entropy(logits[:, :-1].reshape(-1, logits.shape[-1]), y[:, 1:].reshape(-1))


def classes_first(logits, y):
    return F.cross_entropy(logits.transpose(1, 2), y, label_smoothing=0.1)


def capped_with_z_loss(logits, y):
    logits = 5 * torch.tanh(logits / 5)
    return flat(logits, y) + 1e-2 * logits.logsumexp(-1).square().mean()


def picked(logits, y):
    return -logits.log_softmax(-1).gather(-1, y.clamp(min=0)[..., None]).mean()


def shifted_and_picked(logits, y):
    return picked(logits[:, :-1], y[:, 1:])


def focal(logits, y):
    losses = F.cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "width"),
    [
        *((form, 16) for form in (flat, shifted, classes_first, picked)),
        *((form, 136) for form in (flat, capped_with_z_loss, shifted_and_picked, focal)),
    ],
)
def test_a_head_never_holds_all_its_logits(form, width):
    classes, length = 1103, 301

    def batch(size):
        y = torch.randint(classes, (size, length))
        return normal(size, length, 4), y.masked_fill(y < 100, -100)

    model = nn.Sequential(nn.Linear(4, width), nn.Linear(width, classes))
    twins = Twins(model, form, batch(1), target="cpu")
    for size in (1, 4):
        with watching(batch=size) as seen:
            twins.check_step(*batch(size))
    assert seen.largest < 2 * length * classes


@pytest.mark.slow
def test_logits_that_are_asked_for_are_whole():
    model, x, y = nn.Linear(8, 999).double(), normal(3, 200, 8), torch.randint(999, (3, 200))
    expected = model(x).detach()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step = pb.train_step(model, lambda logits, y: (flat(logits, y), logits), optimizer, (x, y))
    assert_close(step(x, y)[1], expected)
