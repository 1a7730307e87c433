"""Matrix products and einsum against torch."""

import pytest
import torch
from against_torch import assert_matches_torch, normal

from pullback import ops
from pullback.ir.errors import ArgumentError, ShapeError

EXTENTS = {"b": 2, "i": 3, "j": 4, "k": 5, "l": 1}


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((4,), (4,)),
        ((3, 4), (4,)),
        ((4,), (2, 4, 5)),
        ((3, 4), (4, 5)),
        ((2, 3, 4), (4, 5)),
        ((3, 4), (2, 4, 5)),
        ((2, 1, 3, 4), (6, 4, 5)),
        ((1, 3, 4), (1, 1, 4, 1)),
        ((3, 0), (0, 5)),
    ],
)
def test_matmul(left, right):
    assert_matches_torch(ops.matmul, torch.matmul, normal(*left), normal(*right) + 1)


def test_linear():
    arrays = normal(2, 3, 4), normal(5, 4), normal(5)
    assert_matches_torch(ops.linear, torch.nn.functional.linear, *arrays)


@pytest.mark.parametrize(
    "equation",
    [
        "ij->ji",
        "ijk->j",
        "ij,ij->",
        "i,j->ji",
        "bij,bkj->kbi",
        "ij,jk->i",
        "il, lk -> ki",
        "bi,ijk,bj->bk",
        "ij,ij,ij->j",
        ",i->i",
    ],
)
def test_einsum(equation):
    groups = equation.replace(" ", "").split("->")[0].split(",")
    arrays = [normal(7, *map(EXTENTS.get, labels))[i, ...] for i, labels in enumerate(groups)]
    assert_matches_torch(
        lambda *tensors: ops.einsum(equation, *tensors),
        lambda *tensors: torch.einsum(equation, *tensors),
        *arrays,
    )


@pytest.mark.parametrize(
    ("equation", "error"),
    [
        ("ij,jk", ArgumentError),
        ("ii,jk->k", ArgumentError),
        ("ij,jk->z", ArgumentError),
        ("i,jk->k", ShapeError),
        ("ij,ik->k", ShapeError),
    ],
)
def test_bad_equations(equation, error):
    with pytest.raises(error):
        ops.einsum(equation, normal(2, 3), normal(3, 4))
