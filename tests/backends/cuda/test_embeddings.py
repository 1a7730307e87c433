"""Tables that update themselves, or only some of their rows, under the checking simulator."""

import contextlib
from unittest import mock

import pytest
import torch
from compilations import compilations
from eager_training import Formula, Twins, assert_close, normal
from torch import nn
from torch.nn.functional import mse_loss

import pullback as pb
from pullback.compiler import driver
from pullback.compiler.jit.dispatcher import Dispatcher

pytestmark = pytest.mark.slow

TARGET = "cuda-sim:check"


@contextlib.contextmanager
def layers_on(target):
    """A layer takes no target, but prepares for the device of its tensors."""
    prepare = Dispatcher.prepare
    with (
        mock.patch.object(Dispatcher, "prepare", lambda *given: prepare(*given[:3], target)),
        mock.patch.object(driver, "target_for", lambda _, device_type: device_type),
        compilations() as programs,
    ):
        yield
    assert target == "reference" or any("simulated" in x.explain() for x in programs)


def tensor_train(**options):
    torch.manual_seed(0)
    return pb.nn.TTEmbeddingBag(900, 16, [8, 8], [9, 10, 10], [2, 4, 2], **options).double()


@pytest.mark.parametrize(
    "options",
    [
        {"sparse": False, "use_cache": False},
        {"optimizer": pb.nn.OptimType.EXACT_ADAGRAD, "cache_size": 3},
    ],
    ids=["dense", "cached-adagrad"],
)
def test_a_tensor_train_bag_matches_reference(options):
    def trained_on(target):
        bag, results = tensor_train(**options), []
        with layers_on(target):
            for count in (40, 0, 23):
                indices = torch.randint(30, (count,)) * 30
                results.append(bag(indices, torch.tensor([0, count // 4, count // 4, count])))
                (results[-1] * normal(3, 16)).sum().backward()
                if "cache_size" in options:
                    bag.cache_populate()
        return results, bag.state_dict(), [x.grad for x in bag.parameters()]

    assert_close(trained_on(TARGET), trained_on("reference"))


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adagrad])
def test_a_step_updates_the_touched_rows_of_a_table(optimizer):
    torch.manual_seed(0)
    model = Formula(lambda self, x: self.table(x).sum(1), table=nn.Embedding(20_000, 6))
    batches = [(torch.randint(9, (n, 4)) * 500, normal(n, 6)) for n in (5, 8)]
    twins = Twins(model, mse_loss, batches[0], lambda m: optimizer(m.parameters(), 0.1), TARGET)
    assert "overwriting" in twins.step.explain()
    for batch in batches:
        twins.check_step(*batch)
