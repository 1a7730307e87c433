"""A backend that hands some subgraphs to a library, played here by `reference`."""

from unittest import mock

import numpy as np
import pytest
import torch
from eager_training import Twins, assert_same, normal, state_of
from torch import nn

import pullback as pb
from pullback import ir
from pullback.backends import Claim
from pullback.backends.cpu import CpuBackend
from pullback.backends.reference import ReferenceBackend
from pullback.compiler import driver
from pullback.ir import primitives as p


class Library(ReferenceBackend):
    def __init__(self):
        self.compiled = []

    def compile(self, stage):
        self.compiled.append([x.op.name for x in stage.graph.nodes if x.inputs])
        return super().compile(stage)


class Claiming(CpuBackend):
    def __init__(self, operands_of):
        super().__init__()
        self.operands_of, self.library = operands_of, Library()

    def claim(self, node):
        operands = self.operands_of(node)
        return None if operands is None else Claim(operands, self.library)

    def installed(self):
        return mock.patch.object(driver, "backend_for", return_value=self)


def products(node):
    return node.inputs if isinstance(node.op, p.Contract) else None


def activated_products(node):
    return products(node.inputs[0]) if node.op == p.Elementwise("tanh") else None


def graph_of(function, **shapes):
    return ir.trace(function, {k: ir.TensorType(v, np.dtype(float)) for k, v in shapes.items()})


def test_a_claim_may_span_nodes_that_others_use_and_take_any_layout():
    def function(x, w):
        scale = x.sum(0)
        inner = (x * scale) @ w
        return pb.ops.tanh(pb.ops.tanh(inner) @ w) * scale, inner, pb.ops.tanh(w @ w)

    backend = Claiming(activated_products)
    graph = graph_of(function, x=(ir.named("n"), 9), w=(9, 9))
    with backend.installed():
        program = driver.compile_graph(graph, input_layouts=[(0, 1), (1, 0)])
    assert backend.library.compiled == [["contract", "tanh"]] * 3
    assert program.explain().count("reduce [9] over [n]: sum") == 1, "it is carried, not repeated"
    for rows in (0, 5):
        arrays = [np.random.default_rng(0).random(shape) / 9 for shape in ((rows, 9), (9, 9))]
        expected = driver.compile_graph(graph, "reference")(*arrays)
        for got, wanted in zip(program(*arrays), expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-12)


def test_a_step_with_claims_updates_only_after_its_checks():
    torch.manual_seed(0)
    backend, x, labels = Claiming(products), normal(5, 4), torch.randint(3, (5,))
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    with backend.installed():
        twins = Twins(model, nn.functional.cross_entropy, (x, labels))
    assert len(backend.library.compiled) == 5
    twins.check_step(x, labels)
    before = state_of(twins.model, twins.optimizer)
    with pytest.raises(pb.OutOfRangeError):
        twins.step(x, labels + 3)
    assert_same(state_of(twins.model, twins.optimizer), before)
    twins.check_step(x[:3], labels[:3])


def test_a_claim_that_forgets_an_operand_is_refused():
    backend = Claiming(lambda node: node.inputs[:1])
    with backend.installed(), pytest.raises(pb.VerificationError, match="leave out the input w"):
        driver.compile_graph(graph_of(pb.ops.matmul, x=(2, 2), w=(2, 2)))
