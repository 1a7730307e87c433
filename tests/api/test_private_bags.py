"""Embedding bags with offsets in a private step, against a loop over the examples in torch."""

import itertools

import numpy as np
import onnxruntime
import pytest
import torch
from eager_training import Formula, assert_close, normal, weight
from private_training import Probe, clipped_sum, flat
from torch import nn
from torch.nn import functional as F

import pullback as pb

LIMIT, ROWS = 0.4, 30
LENGTHS = [3, 0, 7, 1, 2]
QUIET = pb.Privacy(LIMIT, 0, 1)


def examples(lengths):
    """Few distinct rows, so that look-ups meet within a bag and across bags."""
    return [
        (torch.randint(4, (n,)) * 7, normal(n), torch.randint(ROWS, (5 - n % 4,)), normal(3), n % 3)
        for n in lengths
    ]


def collated(items, has_end=False):
    """A list with its weights and offsets, another with its offsets, features and classes."""
    first, weights, second, dense, classes = [*zip(*items, strict=True)] or [()] * 5

    def offsets(lists):
        starts = [0, *itertools.accumulate(map(len, lists))]
        return torch.tensor(starts if has_end else starts[:-1], dtype=torch.int64)

    none = torch.zeros(0, dtype=torch.int64)
    return (
        *(torch.cat([none, *first]), torch.cat([normal(0), *weights]), offsets(first)),
        *(torch.cat([none, *second]), offsets(second)),
        *(torch.cat([normal(0), *dense]).view(-1, 3), torch.tensor(classes, dtype=torch.int64)),
    )


def network(more=lambda m, *_: 0, mode="sum", rows=ROWS, **options):
    def forward(m, a, w, i, b, j, dense):
        pooled = m.bag(a, i, w) * m.other(b, j).cos() + more(m, a, w, i, b, j, dense)
        return m.head(torch.cat([pooled.tanh(), dense], 1))

    torch.manual_seed(0)
    return Formula(
        forward,
        bag=nn.EmbeddingBag(rows, 4, mode="sum", **options),
        other=nn.EmbeddingBag(rows, 4, mode=mode, **options),
        head=nn.Linear(7, 3),
    ).double()


def with_learned_weights():
    model = network(lambda m, a, w, i, *_: m.bag(a % 5, i, m.scales[a].sigmoid() * m.head.bias[0]))
    model.scales = weight(ROWS)
    return model


MODELS = {
    "sum": network,
    "mean": lambda: network(mode="mean"),
    "max": lambda: network(lambda m, a, w, i, *_: m.other(a, i), "max"),
    "with an end": lambda: network(mode="mean", include_last_offset=True),
    "padding": lambda: network(mode="mean", padding_idx=7),
    "one table for both": lambda: network(lambda m, a, w, i, b, j, x: m.bag(b, j).sin()),
    "also padded": lambda: network(lambda m, *x: m.bag((x[-1] > 0).long() * 7)),
    "also multiplied": lambda: network(lambda m, *x: (x[-1] @ m.bag.weight[:, :3].T)[:, :4]),
    "learned weights": with_learned_weights,
}


def expected(model, items):
    rows = [0 * flat(model.parameters())]
    for item in items:
        *inputs, target = collated([item], model.bag.include_last_offset)
        loss = F.cross_entropy(model(*inputs), target)
        rows.append(flat(torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)))
    return clipped_sum(torch.stack(rows).detach(), LIMIT)


def check(model, target="reference", first=LENGTHS):
    has_end = model.bag.include_last_offset
    probe = Probe(model, F.cross_entropy, collated(examples(first), has_end), QUIET, target)
    for lengths in LENGTHS, [], [0], [1], [9, 40, 0], [1, 1, 1]:
        items = examples(lengths)
        assert_close(probe(*collated(items, has_end)), expected(model, items))
    return probe


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("with an end", "max") else pytest.mark.slow)
        for name in MODELS
    ],
)
def test_each_bag_is_an_examples_own(name):
    check(MODELS[name]())


@pytest.mark.slow
@pytest.mark.parametrize("first", [[], [1, 1], [1]])
def test_the_example_batch_may_hide_that_it_is_ragged(first):
    model = Formula(lambda m, a, i: m.bag(a, i), bag=nn.EmbeddingBag(ROWS, 3)).double()
    probe = Probe(model, F.cross_entropy, single(examples(first)), QUIET)
    items, rows = examples(LENGTHS), []
    for *inputs, target in (single([item]) for item in items):
        rows += torch.autograd.grad(F.cross_entropy(model(*inputs), target), model.bag.weight)
    assert_close(probe(*single(items)), clipped_sum(torch.stack(rows).flatten(1), LIMIT))


def single(items):
    a, _, i, *_, classes = collated(items)
    return a, i, classes


@pytest.mark.slow
def test_natively_and_without_a_table_for_each_example():
    model = network(lambda m, a, w, i, b, j, x: m.bag(b, j), rows=3001)
    assert "3001*batch" not in check(model, "cpu").step.explain()


def test_micro_batches_and_the_steps_own_draws():
    model, items = network(), examples(LENGTHS * 4)
    privacy = pb.Privacy(LIMIT, 0, 1, sample_rate=1)
    probe = Probe(model, F.cross_entropy, collated(items), privacy)
    ((*early, last),) = probe.step.batches(items, 1, micro_batch_size=8, collate_fn=collated)
    for batch in early:
        probe.step.accumulate(*batch)
    assert_close(probe(*last), expected(model, items))


def test_examples_are_counted_and_not_look_ups():
    model, items = network(), examples(LENGTHS)
    probe = Probe(model, F.cross_entropy, collated(items), pb.Privacy(LIMIT, 0))
    assert_close(probe(*collated(items)), expected(model, items) / len(items))


@pytest.mark.slow
def test_in_files(tmp_path):
    model, items = network(mode="mean", include_last_offset=True), examples([6, 0, 4])
    example, batch = collated(examples(LENGTHS), True), [x.numpy() for x in collated(items, True)]
    truth, start = expected(model, items).numpy(), flat(model.parameters()).detach().numpy()

    pb.export_gradient(model, F.cross_entropy, example, tmp_path / "bags.onnx", privacy=QUIET)
    session = onnxruntime.InferenceSession(tmp_path / "bags.onnx")
    _, *grads = session.run(
        None, {x.name: y for x, y in zip(session.get_inputs(), batch, strict=True)}
    )
    np.testing.assert_allclose(np.concatenate(grads, None), truth, atol=1e-12)

    optimizer = torch.optim.SGD(model.parameters(), 1)
    pb.train_step(model, F.cross_entropy, optimizer, example, QUIET).save(
        tmp_path / "bags.pbk", entry_points=[]
    )
    (loaded := pb.load(tmp_path / "bags.pbk"))(*batch)
    weights = np.concatenate([*loaded.state_dict().values()], None)
    np.testing.assert_allclose(start - weights, truth, atol=1e-12)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (lambda m, a, w, i, *_: m.bag(a, i, w.softmax(0)), "mixes the examples"),
        (lambda m, a, w, i, *_: m.bag(a, i) * i[:, None], "serve the bags alone"),
        (lambda m, a, w, i, *_: m.bag(a, i) / a.shape[0], "serve the bags alone"),
        (lambda m, a, w, i, b, j, x: m.bag(a, j), "one tensor of offsets"),
    ],
)
def test_what_reaches_across_the_lists_is_refused(more, message):
    with pytest.raises(pb.UnsupportedError, match=message):
        Probe(network(more), F.cross_entropy, collated(examples(LENGTHS)), QUIET)


def test_offsets_that_fall_are_refused():
    a, w, i, *rest = batch = collated(examples(LENGTHS))
    probe = Probe(network(), F.cross_entropy, batch, QUIET)
    with pytest.raises(pb.OutOfRangeError, match="offsets that rise"):
        probe(a, w, i[[0, 3, 2, 1, 4]], *rest)
