"""The CTC loss, against torch's."""

import pytest
import torch
import torch.nn.functional as F
from compilations import compilations
from eager_training import Formula, Twins, assert_close, normal, weight
from private_training import check_private_step
from through_dynamo import fresh  # noqa: F401
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import pullback as pb

# Repeated labels, an empty target, and one that just fits.
LABELS = torch.tensor([[1, 1, 2, -100], [3, 2, 3, 1], [-100] * 4, [2, 2, -100, -100]])
STEPS, COUNTS = torch.tensor([6, 5, 2, 3]), torch.tensor([3, 4, 0, 2])
TOO_FEW = torch.tensor([6, 3, 0, 2])


def results(function, scores):
    loss = function(scores := scores.clone().requires_grad_())
    return loss, torch.autograd.grad(loss, scores, torch.ones_like(loss).cumsum(-1))


def stepped(function, scores):
    """The same from a step, in which the scores are the weight."""
    model = Formula(lambda m, x: function(m.scores), scores=nn.Parameter(scores.clone()))
    optimizer, nothing = torch.optim.SGD(model.parameters(), 0, 0.5), torch.zeros(1)

    def loss_fn(loss, _):
        return (loss * torch.ones_like(loss).cumsum(-1)).sum(), loss

    step = pb.train_step(model, loss_fn, optimizer, (nothing, nothing), target="reference")
    return step(nothing, nothing)[1], (optimizer.state[model.scores]["momentum_buffer"],)


CASES = {
    "mean": lambda x: F.ctc_loss(x, LABELS, STEPS, COUNTS),
    "no alignment": lambda x: F.ctc_loss(x, LABELS, TOO_FEW, COUNTS, reduction="none"),
    "zero_infinity": lambda x: nn.CTCLoss(0, "sum", True)(x, LABELS, TOO_FEW, COUNTS),
    "concatenated": lambda x: F.ctc_loss(x, LABELS[LABELS > 0] - 1, STEPS, COUNTS, 3, "none"),
    "tuples": lambda x: F.ctc_loss(x, LABELS[LABELS > 0].int(), (6, 5, 2, 3), (3, 4, 0, 2)),
    "more labels than steps": lambda x: F.ctc_loss(
        x[:2], LABELS[LABELS > 0], STEPS * 0 + 2, torch.tensor([1, 6, 1, 1]), zero_infinity=True
    ),
    "unbatched": lambda x: F.ctc_loss(x[:, 0], LABELS[1], STEPS[0], COUNTS[1], reduction="none"),
}


@pytest.mark.parametrize(
    "name", [x if x == "no alignment" else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_the_loss_and_torchs_gradient_even_of_scores_that_are_not_normalised(name):
    scores = normal(6, 4, 4)
    got, expected = stepped(CASES[name], scores), results(CASES[name], scores)
    torch.testing.assert_close(got, expected, rtol=1e-9, atol=1e-11, equal_nan=True)


def test_the_operator_has_the_true_gradient():
    def loss(scores):
        return pb.ops.ctc_loss(scores, LABELS.numpy(), STEPS.numpy(), COUNTS.numpy())

    scores, direction = normal(6, 4, 4), normal(6, 4, 4)
    grad = pb.compile(pb.grad(loss), target="reference")(scores.numpy())
    ahead, behind = (CASES["mean"](scores + step * direction).item() for step in (1e-6, -1e-6))
    assert (grad * direction.numpy()).sum() == pytest.approx((ahead - behind) / 2e-6, rel=1e-6)


def recogniser(is_packed=False):
    def forward(m, x, steps):
        if is_packed:
            x, _ = m.rnn(pack_padded_sequence(x, steps, batch_first=True, enforce_sorted=False))
            x, steps = pad_packed_sequence(x, batch_first=True)
        return (x @ m.w).log_softmax(2).transpose(0, 1), steps

    return Formula(forward, w=weight(3, 4), **{"rnn": nn.GRU(3, 3)} if is_packed else {})


def transcribed(output, labels):
    return F.ctc_loss(output[0], labels, output[1], (labels > 0).sum(1))


def speech(rows=slice(None), steps=STEPS):
    return normal(4, 7, 3)[rows], steps[rows], LABELS[rows]


@pytest.mark.slow
@pytest.mark.parametrize("is_packed", [False, True])
def test_steps_of_every_kind(is_packed):
    twins = Twins(recogniser(is_packed), transcribed, speech())
    twins.check_step(*speech())
    with compilations() as programs:
        twins.check_step(*speech(slice(1, 4), STEPS + 1))
    assert not programs
    twins.check_step(*speech(slice(2)), after=[speech(slice(1, 4))])
    check_private_step(recogniser(is_packed), transcribed, speech())


@pytest.mark.slow
def test_micro_batches_of_concatenated_targets():
    def loss_fn(output, target):
        return F.ctc_loss(output[0], target, output[1], output[2])

    def batch(rows):
        x, steps, labels = speech(rows)
        return x, steps, COUNTS[rows], labels[labels > 0]

    model = Formula(lambda m, x, steps, counts: (*m.net(x, steps), counts), net=recogniser())
    twins = Twins(model, loss_fn, batch(slice(4)))
    twins.check_step(*batch(slice(2)), after=[batch(slice(1, 4))])
    with pytest.raises(pb.ArgumentError, match="target_lengths that add up"):
        twins(*batch(slice(2))[:3], LABELS[1])


@pytest.mark.slow
def test_bad_input_is_named():
    twins = Twins(recogniser(), transcribed, speech())
    with pytest.raises(pb.OutOfRangeError, match=r"input_lengths: .* padded length, 7.*got 8"):
        twins(*speech(steps=STEPS + 2))
    with pytest.raises(pb.OutOfRangeError, match=r"targets: expected an index in \[0, 4\).*got 4"):
        twins(*speech()[:2], LABELS + 1)
    assert_close(twins.model.w, twins.eager_model.w)


def test_one_program_takes_any_length_after_a_convolution():
    def forward(m, x):
        scores = m.conv(x).permute(2, 0, 1).log_softmax(2)
        return scores, torch.full(x.shape[:1], scores.shape[0])

    model, axes = Formula(forward, conv=nn.Conv1d(1, 4, 6, 2)), {"input": {2: "samples"}}
    twins = Twins(model, transcribed, (normal(4, 1, 20), LABELS), dynamic_axes=axes)
    with compilations() as programs:
        twins.check_step(normal(4, 1, 27), LABELS)
    assert not programs
