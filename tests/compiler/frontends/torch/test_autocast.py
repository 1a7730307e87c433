"""Autocast and TF32 for tensors on `cuda`, whose lists and switches are not the CPU's."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torchvision
from compilations import compilations
from eager_training import Formula
from through_dynamo import compiled, fresh  # noqa: F401
from torch import nn

import pullback as pb
from pullback.compiler.passes.inline import inline_calls
from pullback.ir import primitives as p
from pullback.ir.loops import all_nodes


@pytest.fixture
def autocast(cuda):
    """`torch.autocast` would turn itself off without a real GPU."""
    with mock.patch.object(torch.cuda.amp.common, "amp_definitely_not_available", bool):
        yield torch.autocast("cuda", torch.float16)


def results_of(m, x):
    y = m.layer(x)
    images = F.conv2d(y[:, None], m.filters, padding="same")
    softened = y.cumsum(-1), y.exp(), y.sum(1), F.layer_norm(y, [8]), F.interpolate(images, 4)
    loss = F.cross_entropy(y[:, 0], x[:, 0].argmax(1))
    return [y, images, y.tanh(), *softened, torch.einsum("ble,bme->blm", y, x), loss]


@pytest.mark.slow
def test_operators_get_the_dtypes_of_cudas_lists(autocast):
    filters = nn.Parameter(torch.randn(2, 1, 3, 3))
    model = Formula(results_of, layer=nn.Linear(8, 8), filters=filters).cuda()
    x, optimizer = torch.randn(3, 5, 8).cuda(), torch.optim.SGD(model.parameters(), 0)
    with autocast:
        step = pb.train_step(
            model, lambda y, _: (y[-1], y), optimizer, (x, None), target="reference"
        )
        found = step(x, None)[1]
        with torch.no_grad():
            expected = model(x)
    assert [y.dtype for y in found] == [y.dtype for y in expected]
    assert {y.dtype for y in expected} == {torch.float16, torch.float32}
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs.cpu(), rtol=2e-3, atol=2e-3)
    assert step.loss_scale is not None


def test_a_number_that_changes_leaves_the_dtype_to_autocast(autocast):
    def forward(m, x):
        y = m.layer(x).sum(dtype=torch.float16).abs()
        return y**m.number, y * m.number

    model, x = Formula(forward, layer=nn.Linear(8, 8)).cuda(), torch.randn(3, 8).cuda()
    model.number, optimizer = 0.5, torch.optim.SGD(model.parameters(), 0)
    with autocast:
        step = pb.train_step(
            model, lambda y, _: (y[0], y), optimizer, (x, None), target="reference"
        )
        model.number = 0.3
        assert [y.dtype for y in step(x, None)[1]] == [torch.float32, torch.float16]


def has_16_bits(node):
    while isinstance(node.op, p.Reshape | p.Transpose | p.Broadcast | p.Slice | p.Flip | p.Window):
        (node,) = node.inputs
    return isinstance(node.op, p.Cast) and node.inputs[0].dtype.itemsize == 2


def attending(m, x):
    query, key, value = m.layer(x)[:, None].chunk(3, -1)
    return F.scaled_dot_product_attention(query, key, value, dropout_p=0.1, is_causal=True)


def deforming(m, x, deform=torchvision.ops.deform_conv2d):
    images = m.layer(x).view(-1, 3, 5, 4)
    offset = m.layer.bias[:2, None, None].expand(images.shape[0], 2, 5, 4)
    return deform(images, offset, m.layer.weight[:, :3, None, None])


def counts_of_products(forward, dtype, device="cpu"):
    """In a step: how many have 16-bit operands, and how many there are. Two are the layer's."""
    model = Formula(forward, layer=nn.Linear(8, 12)).to(device, dtype)
    batch = torch.randn(3, 5, 8).to(device, dtype), None
    optimizer, train_step = torch.optim.SGD(model.parameters(), 0.1), pb.train_step
    with compilations() as programs:
        train_step(model, lambda y, _: y.square().sum(), optimizer, batch, None, "reference")
    products = [x for x in all_nodes(inline_calls(programs[-1].graph)) if type(x.op) is p.Contract]
    return sum(all(map(has_16_bits, x.inputs)) for x in products), len(products)


def test_inner_products_have_operands_for_tensor_cores():
    assert counts_of_products(attending, torch.bfloat16) == (8, 8)
    # The sampler's weighted sums stay in float32.
    assert counts_of_products(deforming, torch.bfloat16) == (5, 8)


@pytest.mark.slow
def test_on_a_gpu_the_layers_products_do_too(autocast):
    def convolving(m, x):
        return pb.nn.functional.conv2d(m.layer(x)[:, None], m.layer.weight[:2, :4].view(2, 1, 2, 2))

    deforming_here = functools.partial(deforming, deform=pb.nn.functional.deform_conv2d)
    with autocast:
        assert counts_of_products(convolving, torch.float32, "cuda") == (5, 5)
        assert counts_of_products(deforming_here, torch.float32, "cuda") == (5, 8)


def trained(target, privacy=None):
    model, batch = nn.Linear(4, 3), (torch.randn(2, 4), torch.randn(2, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = pb.train_step(model, F.mse_loss, optimizer, batch, privacy, target)
    return lambda: step(*batch)


def called(function):
    return lambda: function(torch.ones(2, 2))


PROGRAMS = {
    "step": lambda target: trained(target),
    "function": lambda target: called(pb.compile(lambda x: x @ x + 7, target=target)),
    "torch.compile": lambda target: called(compiled(lambda x: x @ x + 9, target)),
}


def switches_compiled_for(run):
    """After a first call, while one switch is turned on and off."""
    run()
    with compilations() as programs:
        try:
            for is_on in (True, True, False, True):
                torch.backends.cuda.matmul.allow_tf32 = is_on
                run()
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False
    return [(x.stage.options.tf32_matmul, x.stage.options.tf32_convolution) for x in programs]


@pytest.mark.slow
@pytest.mark.parametrize("kind", PROGRAMS)
def test_each_call_follows_the_switches_for_tf32(kind):
    assert switches_compiled_for(PROGRAMS[kind]("cuda-sim")) == [(True, False)]


@pytest.mark.slow
def test_a_private_step_and_a_cpu_heed_no_switch():
    for run in (trained("cuda-sim", pb.Privacy(1, 1)), trained("cpu")):
        assert switches_compiled_for(run) == []
