"""A private step's random numbers follow from nothing that a program or a file knows."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from eager_training import Formula
from torch import nn
from torch.nn import functional as F

import pullback as pb
from pullback.backends.runtime.bundle import read_bundle
from pullback.backends.runtime.interface import Role

WIDTH = 400
BATCH = torch.ones(2, WIDTH), torch.zeros(2)


def total(y, _):
    return y.sum()


def dropping():
    """Each step takes 1 from a weight for each example that keeps it."""
    model = Formula(lambda m, x: F.dropout(x * m.w, 0.5), w=nn.Parameter(torch.zeros(WIDTH)))
    return model, torch.optim.SGD(model.parameters(), lr=0.5)


def counts(seed, micro_batches=1):
    model, optimizer = dropping()
    privacy = pb.Privacy(1e9, 0, 1, seed=seed)
    step = pb.train_step(model, total, optimizer, BATCH, privacy, "reference")
    torch.manual_seed(0)
    for _ in range(micro_batches - 1):
        step.accumulate(*BATCH)
    step(*BATCH)
    step.evaluate(*BATCH)
    return -model.w.detach()


def test_dropout_ignores_torchs_seed_unless_privacy_has_one():
    assert (counts(None) != counts(None)).sum() > WIDTH / 3
    assert torch.equal(counts(5), counts(5))


def test_examples_and_micro_batches_have_masks_of_their_own():
    assert set(counts(None, micro_batches=2).tolist()) == {0, 1, 2, 3, 4}


def test_a_saved_step_stores_no_key_and_draws_256_bits(tmp_path):
    model, optimizer = dropping()
    step = pb.train_step(model, total, optimizer, BATCH, pb.Privacy(1e3, 1e-6, 1))
    step.save(path := tmp_path / "step.pbk", entry_points=[])
    bundle = read_bundle(path)
    secrets = {x.name: str(x.type) for x in bundle.interface.having(Role.SECRET)}
    assert secrets == {"random/key": "int64[4]", "privacy/key": "int64[4]"}
    assert not bundle.interface.having(Role.KEY) and not secrets.keys() & bundle.state.keys()
    weights = []
    for loaded in pb.load(path), pb.load(path):
        loaded(*(x.numpy() for x in BATCH))
        weights.append(loaded.state_dict()["w"])
    (masks, others), (noise, more) = np.round(weights), weights - np.round(weights)
    assert (masks != others).sum() > WIDTH / 3 and abs(np.corrcoef(noise, more)[0, 1]) < 0.4


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model, optimizer = dropping()
    path, privacy = tmp_path_factory.mktemp("keys") / "step.onnx", pb.Privacy(1e3, 1e-5, 1, seed=3)
    pb.export_step(model, total, optimizer, BATCH, path, privacy=privacy)
    session = onnxruntime.InferenceSession(path)
    assert [x.name for x in session.get_inputs()] == ["input", "target", "random_key"]
    assert [y.name for y in session.get_outputs()] == ["loss", "w_next", "private_steps_next"]

    def run(**given):
        fed = {"input": BATCH[0].numpy(), "target": BATCH[1].numpy(), "random_key": np.array(7)}
        return session.run(None, fed | given)[1:]

    return run


def assert_unrelated(one, other):
    for part in np.round, lambda x: x - np.round(x):  # the masks, and the noise
        assert abs(np.corrcoef(part(one), part(other))[0, 1]) < 0.25


def test_an_exported_step_never_repeats_itself_under_one_key(exported):
    first, steps = exported()
    second, later = exported(private_steps=steps)
    assert (steps, later) == (1, 2) and np.array_equal(first, exported()[0])
    assert_unrelated(first, second)


@pytest.mark.parametrize("word", range(3))
def test_an_exported_step_takes_a_longer_key(exported, word):
    assert_unrelated(exported()[0], exported(random_key_rest=np.eye(3, dtype="int64")[word])[0])


def test_an_export_that_is_given_64_bits_has_the_rest_of_a_key(tmp_path):
    model, defaults = nn.Linear(2, 1), []
    for path in tmp_path / "a.onnx", tmp_path / "b.onnx":
        batch, privacy = (torch.ones(3, 2), torch.ones(3, 1)), pb.Privacy(1, 1)
        pb.export_gradient(model, total, batch, path, privacy=privacy, check=False)
        (rest,) = (x for x in onnx.load(path).graph.initializer if x.name == "random_key_rest")
        defaults += onnx.numpy_helper.to_array(rest).tolist()
    assert len(set(defaults)) == 6
