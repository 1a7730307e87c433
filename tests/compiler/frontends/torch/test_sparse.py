"""Sparse matrices that a model holds or assembles, against eager torch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from eager_training import Formula, assert_close, eager_step, normal, sgd, weight
from through_dynamo import slow_but

import pullback as pb

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def matrix(seed=0, layout=torch.sparse_coo, count=9):
    """As COO it is unsorted, and has entries twice."""
    torch.manual_seed(seed)
    indices = torch.stack([torch.randint(5, (count,)), torch.randint(4, (count,))])
    entries = torch.sparse_coo_tensor(indices.repeat(1, 2), normal(2 * count), (5, 4))
    return entries if layout == torch.sparse_coo else entries.to_sparse(layout=layout)


def batch(size):
    return normal(size, 4), normal(size, 5)


class Pair:
    """As `Twins`, but the matrix is shared, since torch cannot copy each layout."""

    def __init__(self, product, held, how="buffer"):
        self.held = held
        read = (lambda m: self.held) if how == "closure" else (lambda m: m.held)
        self.model = Formula(lambda m, x: product(read(m), x @ m.w), w=weight(4, 4))
        self.eager = copy.deepcopy(self.model)
        for model in self.model, self.eager:
            if how != "closure":
                (model.register_buffer if how == "buffer" else model.__setattr__)("held", held)
        self.step = pb.train_step(
            self.model, F.mse_loss, sgd(self.model), batch(3), target="reference"
        )
        self.optimizer = sgd(self.eager)

    def check(self, size=6):
        given = batch(size)
        assert_close(self.step(*given), eager_step(self.eager, F.mse_loss, self.optimizer, given))
        assert_close(self.model.w, self.eager.w)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "layout"),
    [("buffer", torch.sparse_coo), ("attribute", torch.sparse_csr), ("closure", torch.sparse_csr)],
)
def test_a_step_follows_its_matrix(how, layout):
    pair = Pair(lambda a, x: torch.sparse.mm(a, x.T).T, matrix(0, layout), how)
    pair.check()
    pair.held.mul_(2)
    pair.check()
    pair.held = pair.model.held = pair.eager.held = matrix(1, layout)
    pair.check()
    if layout == torch.sparse_coo:
        pair.held.copy_(matrix(2, count=3))
        pair.check()


PRODUCTS = {
    "operator": lambda a, x: (a @ x.T).T + x @ a.t() + a @ x[0],
    "functions": lambda a, x: (torch.spmm(a, x.T) + torch.mm(a, x.T) * a.matmul(x.T)).T,
    "linear": lambda a, x: F.linear(x, a) + torch.sparse.addmm(x[:, 0], a, x.T).T,
    "converted": lambda a, x: x @ a.to(x.device).float().double().transpose(0, 1) * a.shape[0],
    "dense": lambda a, x: x @ a.to_dense().T if a.is_sparse else None,
    "assembled": lambda a, x: (
        x @ torch.sparse_coo_tensor(torch.tensor([[0, 3, 3, 1], [4, 2, 2, 0]]), x[0], (4, 5))
    ),
}


@pytest.mark.parametrize("name", slow_but(PRODUCTS, "operator"))
def test_spellings(name):
    Pair(PRODUCTS[name], matrix()).check()


@pytest.mark.slow
def test_by_columns_and_without_entries():
    Pair(lambda a, x: (a @ x.T).T, matrix(layout=torch.sparse_csc)).check()
    Pair(lambda a, x: (a @ x.T).T, matrix(count=0)).check()


@pytest.mark.parametrize(
    ("product", "message"),
    [
        (lambda a, x: x @ a.mul_(2).T, "mul_ of a sparse tensor"),
        (lambda a, x: x @ (a @ a.T).to_dense(), "two sparse matrices"),
        (lambda a, x, kept=[]: kept.append(a.t()) or x @ a.T, "keeping or returning a sparse"),
        (lambda a, x: x @ a, "depth of 5, got torch.float64 with 4"),
    ],
)
def test_refusals(product, message):
    held = matrix()
    with pytest.raises(pb.PullbackError, match=message):
        Pair(product, held, "closure")
    assert_close(held, matrix())
