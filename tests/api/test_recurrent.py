"""Recurrent layers and packed sequences in steps, against eager torch."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compilations import compilations
from eager_training import Formula, Twins, assert_close, eager_step, normal, sgd
from onnx_running import OnnxFile
from private_training import check_private_step
from through_dynamo import check, fresh, slow_but  # noqa: F401
from torch import nn
from torch.nn.utils.rnn import (
    PackedSequence,
    pack_padded_sequence,
    pad_packed_sequence,
)
from torch.utils import _pytree as pytree

import pullback as pb

AXES = {"input": {0: "batch", 1: "length"}, "target": {0: "batch"}}
LAYERS = {
    "lstm": lambda **k: nn.LSTM(3, 4, **k),
    "deep lstm": lambda **k: nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2, **k),
    "lstm without biases": lambda **k: nn.LSTM(3, 5, bias=False, proj_size=4, **k),
    "gru": lambda **k: nn.GRU(3, 2, 2, bidirectional=True, **k),
    "gru without biases": lambda **k: nn.GRU(3, 4, bias=False, **k),
    "tanh": lambda **k: nn.RNN(3, 2, bidirectional=True, **k),
    "relu": lambda **k: nn.RNN(3, 4, 2, "relu", **k),
}


def summary(outputs, states):
    """Of `[batch, time, 4]` and the last states, a row for each example."""
    last = sum(state.sin().sum((0, 2)) for state in pytree.tree_leaves(states))
    return outputs.sin().sum(1) + last[:, None]


def tagger(layer="lstm"):
    return Formula(lambda m, x: summary(*m.rnn(x)), rnn=LAYERS[layer](batch_first=True))


def sequences(count, length):
    return normal(count, length, 3), normal(count, 4)


def ragged(*lengths, padded=5):
    x, y = sequences(len(lengths), padded)
    lengths = torch.tensor(lengths)
    return x.masked_fill((torch.arange(padded) >= lengths[:, None])[..., None], np.nan), lengths, y


@pytest.mark.parametrize("layer", slow_but(LAYERS, "gru without biases"))
def test_one_program_takes_any_length(layer):
    twins = Twins(tagger(layer), F.mse_loss, sequences(2, 5), dynamic_axes=AXES)
    twins.options = {}
    twins.check_step(*sequences(2, 5))
    with compilations() as programs:
        twins.check_step(*sequences(3, 9))
        twins.check_step(*sequences(1, 1))
    assert not programs


@pytest.mark.slow
def test_given_states_and_unbatched_input():
    def forward(m, x):
        y, states = m.rnn(x[0], (m.h, m.c))
        return y.sum(0) + m.gru(x.transpose(0, 1), states[1][:, None].repeat(1, 2, 1))[1][0]

    states = {name: nn.Parameter(normal(1, 4)) for name in "hc"}
    model = Formula(forward, rnn=nn.LSTM(3, 4), gru=nn.GRU(3, 4), **states)
    Twins(model, F.mse_loss, sequences(2, 5)).check_step(*sequences(2, 5))


@pytest.mark.slow
def test_dropout_acts_between_layers_and_only_in_training():
    layers = nn.RNN(1, 1, 2, "relu", bias=False, dropout=0.25)
    for name, weight in layers.named_parameters():
        nn.init.constant_(weight, "ih" in name)
    model, x = Formula(lambda m, x: m.rnn(x)[0], rnn=layers), torch.ones(40, 50, 1)
    step = pb.train_step(model, lambda y, _: (y.sum(), y), sgd(model), (x, x), target="reference")
    _, y = step.evaluate(x, x)
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert 0.2 < (y == 0).float().mean() < 0.3 and (y[0] != y[1]).any()
    model.eval()
    assert step.evaluate(x, x)[1].unique().tolist() == [1]


def packed(x, lengths, is_sorted=False):
    return pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=is_sorted)


def to_the_longest(m, x, lengths):
    y, states = m.rnn(packed(x, lengths))
    y, lengths = pad_packed_sequence(y, batch_first=True)
    return summary(y, states) / lengths[:, None]


def to_a_total(m, x, lengths):
    y, states = m.rnn(packed(x, lengths))
    return summary(pad_packed_sequence(y, True, 0.5, x.shape[1] + 1)[0], states)


def last_only(m, x, lengths):
    return m.rnn(packed(x, lengths, is_sorted=True))[1][0][-1].repeat(1, 2)


def mean_over_padding(m, x, lengths):
    return pad_packed_sequence(m.rnn(packed(x, lengths))[0], padding_value=2.0)[0].mean(0)


def through_data(m, x, lengths):
    given = packed(x, lengths)
    given = PackedSequence(given.data.tanh(), *given[1:])
    y, states = m.rnn(given, (m.first * x[:, 0, :2], x.new_zeros(4, x.shape[0], 4)))
    order = y.data.cumsum(0).sin().mean() + (y.batch_sizes**2).sum() + y.sorted_indices[:, None]
    return summary(pad_packed_sequence(y, batch_first=True)[0], states) + order / 50


def then_unpacked_layer(m, x, lengths):
    y, _ = pad_packed_sequence(m.rnn(packed(x, lengths))[0], batch_first=True)
    return summary(*m.rnn(y[..., :3]))


PACKED = {
    f.__name__: f
    for f in (
        *(to_the_longest, to_a_total, last_only, mean_over_padding, through_data),
        then_unpacked_layer,
    )
}


def packed_model(name):
    members = {"first": nn.Parameter(normal(4, 1, 2))} if name == "through_data" else {}
    return Formula(PACKED[name], rnn=LAYERS["deep lstm"](batch_first=True), **members)


@pytest.mark.parametrize("name", slow_but(PACKED, "to_the_longest"))
def test_lengths_are_data(name):
    order = (lambda *x: sorted(x, reverse=True)) if name == "last_only" else lambda *x: x
    twins = Twins(packed_model(name), F.mse_loss, ragged(*order(2, 5, 2)))
    twins.check_step(*ragged(*order(2, 5, 2)))
    with compilations() as programs:
        twins.check_step(*ragged(*order(1, 3, 4, 3)))
    assert not programs


@pytest.mark.slow
@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_packed_sequence_as_the_input(is_sorted):
    def forward(m, given):
        y, states = m.rnn(given)
        return summary(pad_packed_sequence(y, batch_first=True)[0], states) + y.data.mean()

    def batch(*lengths):
        x, lengths, y = ragged(*lengths)
        return packed(x, lengths, is_sorted), y

    twins = Twins(Formula(forward, rnn=LAYERS["gru"]()), F.mse_loss, batch(5, 3, 2))
    twins.check_step(*batch(5, 3, 2))
    twins.check_step(*batch(4, 4, 1, 1) if is_sorted else batch(1, 4, 1, 4))


@pytest.mark.slow
def test_bad_lengths_are_named_and_change_nothing():
    twins = Twins(packed_model("last_only"), F.mse_loss, ragged(5, 2))
    for lengths, message in [
        ((6, 2), "lengths from 1 to the padded length, 5.*got 6"),
        ((3, 0), "lengths from 1 to the padded length, 5.*got 0"),
        ((2, 3), "enforce_sorted=False.*got 3"),
    ]:
        with pytest.raises(pb.PullbackError, match=f"pack_padded_sequence: .*{message}"):
            twins(*ragged(*lengths))
    twins.check_step(*ragged(4, 4))


@pytest.mark.parametrize("layer", slow_but(["lstm", "deep lstm", "gru"], "lstm"))
def test_private_steps(layer):
    check_private_step(tagger(layer), F.mse_loss, sequences(5, 4))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["to_the_longest", "to_a_total", "last_only"])
def test_private_steps_on_packed_sequences(name):
    check_private_step(packed_model(name), F.mse_loss, ragged(4, 4, 3, 2, 1))


@pytest.mark.slow
def test_a_recurrence_over_the_examples_is_refused():
    model = Formula(lambda m, x: m.rnn(x)[0].sum(1), rnn=nn.GRU(3, 4))
    with pytest.raises(pb.UnsupportedError, match=r"mixes the examples.*a scan"):
        check_private_step(model, F.mse_loss, sequences(5, 4))
    with pytest.raises(pb.UnsupportedError, match="a scan across the examples"):
        Twins(model, F.mse_loss, sequences(2, 4)).step.accumulate(*sequences(2, 4))


@pytest.mark.slow
def test_micro_batches_take_one_pass():
    twins = Twins(tagger(), F.mse_loss, sequences(2, 4))
    with compilations() as programs:
        twins.check_step(*sequences(2, 4), after=[sequences(3, 4)])
    assert sum("scan(" in str(program.stage.graph) for program in programs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["to_the_longest", "to_a_total", "mean_over_padding"])
def test_micro_batches_of_packed_sequences(name):
    twins = Twins(packed_model(name), F.mse_loss, ragged(2, 5))
    twins.check_step(*ragged(1, 2), after=[ragged(3, 4, 1)])


@pytest.mark.slow
def test_micro_batches_of_a_model_that_fixes_their_size():
    def forward(m, x):
        return summary(*m.rnn(x, x.new_ones(4, len(x), 2)))

    twins = Twins(
        Formula(forward, rnn=LAYERS["gru"](batch_first=True)), F.mse_loss, sequences(3, 4)
    )
    twins.check_step(*sequences(3, 4), after=[sequences(3, 4)])


@pytest.mark.slow
def test_a_gradient_penalty_and_a_branch_on_the_output():
    def forward(m, x):
        y = summary(*m.rnn(x := x.clone().requires_grad_()))
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y + slope.square().sum() if y.isfinite().all() else -y

    model = Formula(forward, rnn=nn.LSTM(3, 4, batch_first=True))
    Twins(model, F.mse_loss, sequences(2, 3)).check_step(*sequences(2, 3))


@pytest.mark.slow
def test_one_saved_step_trains_at_lengths_5_and_2000(tmp_path):
    model = Formula(lambda m, x: m.rnn(x)[0].mean(1), rnn=nn.LSTM(3, 4, batch_first=True)).double()
    twin = copy.deepcopy(model)
    step = pb.train_step(model, F.mse_loss, sgd(model), sequences(2, 5), dynamic_axes=AXES)
    step.save(tmp_path / "step.pbk", entry_points=[])
    saved, optimizer = pb.load(tmp_path / "step.pbk"), sgd(twin)
    for batch in (sequences(2, 5), sequences(3, 2000), sequences(1, 1), sequences(2, 5)):
        loss = saved(*(x.numpy() for x in batch))
        assert_close(torch.tensor(loss), eager_step(twin, F.mse_loss, optimizer, batch))


@pytest.mark.slow
def test_an_exported_gradient_runs_in_onnxruntime_at_any_length(tmp_path):
    model, path = tagger("deep lstm").double(), tmp_path / "gradient.onnx"
    pb.export_gradient(model, F.mse_loss, sequences(2, 5), path, dynamic_axes=AXES)
    file = OnnxFile(path)
    for x, y in (sequences(1, 1), sequences(3, 300)):
        found, loss = file(x.numpy(), y.numpy()), F.mse_loss(model(x), y)
        names, weights = zip(*model.named_parameters(), strict=True)
        for name, grad in zip(names, torch.autograd.grad(loss, weights), strict=True):
            assert_close(torch.tensor(found[f"{name}_grad"]), grad)


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["deep lstm", "gru"])
def test_torch_compile_with_allow_rnn(layer):
    with torch._dynamo.config.patch(allow_rnn=True):
        check(LAYERS[layer](batch_first=True).double(), [normal(2, 3, 3)], [normal(4, 2, 3)])
