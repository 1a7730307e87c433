"""conv2d_backward against torch's autograd."""

import pytest
import torch
import torch.nn.functional as F
from compilations import compilations, torch_operators
from torch.testing import assert_close

import pullback as pb

OPTIONS = {"stride": (2, 1), "padding": 1, "dilation": (1, 2), "groups": 2}


class Problem:
    def __init__(self, batch=(3,)):
        torch.manual_seed(0)
        shapes = ((*batch, 4, 6, 5), (6, 2, 3, 2), (6,))
        leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        y = F.conv2d(*leaves, **OPTIONS)
        self.dy = torch.randn_like(y)
        self.expected = torch.autograd.grad(y, leaves, self.dy)
        self.x, self.weight, _ = (leaf.detach() for leaf in leaves)
        self.out = [torch.ones_like(grad) for grad in self.expected]

    def run(self, req):
        backward = pb.nn.functional.conv2d_backward
        backward(self.dy, self.x, self.weight, **OPTIONS, out=self.out, req=req)


@pytest.mark.parametrize(
    "req",
    [
        ("write", "write", "write"),
        ("add", "add", "add"),
        ("null", "add", "write"),
        ("write", "null", "add"),
        ("null", "null", "write"),
        ("null", "null", "null"),
    ],
    ids="-".join,
)
@pytest.mark.parametrize("batch", [(3,), (0,), ()], ids=str)
def test_two_calls_on_buffers_of_ones(req, batch):
    problem = Problem(batch)
    problem.run(req)
    problem.run(req)
    for buffer, grad, request in zip(problem.out, problem.expected, req, strict=True):
        wanted = {"write": grad, "add": 1 + 2 * grad, "null": torch.ones_like(grad)}[request]
        assert_close(buffer, wanted)


def test_writing_does_not_read_the_buffer():
    problem = Problem()
    problem.out = [buffer * torch.nan for buffer in problem.out]
    problem.run("write")
    assert_close(problem.out, problem.expected)


def test_a_null_gradient_needs_no_buffer_and_is_not_computed():
    problem = Problem()
    problem.out[0] = problem.out[2] = None
    with compilations() as compiled:
        problem.run(("null", "write", "null"))
    assert_close(problem.out[1], problem.expected[1])
    (program,) = compiled
    assert [node.op.name for node in program.graph.nodes].count("contract") == 1
    read = {node.op.label for node in program.graph.nodes if node.op.name == "input"}
    assert read == {"grad_output", "input"}


@pytest.mark.parametrize("req", ["write", "add"])
def test_dense_buffers_are_filled_without_torch(req):
    problem = Problem()
    problem.out = [torch.zeros_like(buffer) for buffer in problem.out]
    problem.out[0] = problem.out[0].to(memory_format=torch.channels_last)
    versions = [buffer._version for buffer in problem.out]
    assert torch_operators(lambda: problem.run(req)) == set()
    assert_close(problem.out, problem.expected)
    assert all(x._version > old for x, old in zip(problem.out, versions, strict=True))


@pytest.mark.parametrize("req", ["write", "add"])
def test_strided_buffers_may_interleave(req):
    problem = Problem()
    dx, dw, _ = problem.expected
    shared = torch.ones(2 * dw.numel(), dtype=torch.float64)
    problem.out = [
        torch._neg_view(-torch.ones_like(dx)),
        shared[::2].view(dw.shape),
        shared[1:12:2],
    ]
    problem.run(req)
    assert_close(problem.out, [grad + (req == "add") for grad in problem.expected])
    assert shared[13::2].eq(1).all()


@pytest.mark.parametrize(
    ("slot", "buffer", "error", "message"),
    [
        (0, lambda p: p.x, pb.ArgumentError, "dx .* overlaps input"),
        (2, lambda p: p.dy.view(-1)[3:9], pb.ArgumentError, "db .* overlaps grad_output"),
        (2, lambda p: p.out[1].view(-1)[-6:], pb.ArgumentError, "dw .* overlaps db"),
        (2, lambda p: p.out[2][:1].expand(6), pb.ArgumentError, "each element of db"),
        (2, lambda p: p.out[2][:5], pb.ShapeError, r"db of shape \[6\], got \[5\]"),
        (0, lambda p: p.out[0][:2], pb.ShapeError, r"dx of shape \[3, 4, 6, 5\]"),
        (2, lambda p: p.out[2].float(), pb.DTypeError, "torch.float32 for db"),
        (2, lambda p: p.out[2].clone().requires_grad_(), pb.ArgumentError, "requires_grad"),
        (1, lambda p: None, pb.ArgumentError, "a buffer to add dw to"),
    ],
)
def test_a_refused_buffer_leaves_all_unchanged(slot, buffer, error, message):
    problem = Problem()
    watched = [*problem.out, problem.x, problem.dy]
    before = [x.clone() for x in watched]
    problem.out[slot] = buffer(problem)
    with pytest.raises(error, match=message):
        problem.run("add")
    assert_close(watched, before, rtol=0, atol=0)


def test_bad_arguments():
    problem = Problem()
    for req in (("write", "add"), "overwrite"):
        with pytest.raises(pb.ArgumentError, match="'write', 'add' or 'null' for each"):
            problem.run(req)
    problem.dy = problem.dy[:2]
    with pytest.raises(pb.ShapeError, match=r"grad_output of shape \[3, 6, 3, 5\]"):
        problem.run("write")


def test_within_torch_compile():
    problem = Problem()
    torch.compile(problem.run, backend="aot_eager")("write")
    assert_close(problem.out, problem.expected)
