"""`torch.compile(backend="pullback")` against eager torch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compilations import compilations, torch_operators
from eager_training import assert_close, normal
from through_dynamo import check, compiled, fresh, outcome  # noqa: F401
from torch import nn
from torch.utils.checkpoint import checkpoint

import pullback as pb


def cnn():
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)).double()


def test_changing_shapes_share_one_program_for_each_pass():
    model = cnn()
    ours = torch.compile(copy.deepcopy(model), backend="pullback", dynamic=True)
    with compilations() as programs:
        for shape in [(3, 2, 6, 8), (5, 2, 9, 4), (7, 2, 6, 8)]:
            x = normal(*shape)
            assert_close(outcome(ours, [x]), outcome(model, [x]))
    assert len(programs) == 2
    used = torch_operators(lambda: ours(x.clone().requires_grad_().clone()).sum().backward())
    assert not [name for name in used if "conv" in name or "mm" in name or "norm" in name]


def test_sizes_that_an_operator_must_know_are_compiled_one_by_one():
    model = nn.Sequential(nn.Conv2d(2, 2, 3), nn.AdaptiveAvgPool2d(3)).double()
    check(model, *([normal(n, 2, size, size)] for n, size in [(3, 7), (4, 9), (5, 9), (1, 9)]))


def test_attention_with_changing_lengths():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True).double()
    check(layer, [normal(2, 5, 8)], [normal(3, 7, 8)], [normal(4, 6, 8)])


@pytest.mark.parametrize("dynamic", [None, True])
def test_numbers_that_change(dynamic):
    def function(x, scale, count):
        return (x * scale + count)[:, : abs(count)] / x.shape[0]

    calls = [(normal(3, 9), scale, n) for scale, n in [(0.5, 2), (0.7, 3), (0.9, 4), (0.5, -3)]]
    check(function, *calls, dynamic=dynamic)


def without_gradient(x, w):
    with torch.no_grad():
        scale = x * w
    return x * scale, scale, (w * 2).detach(), x.argmax()


def writes(x, w):
    y = (x + 1) * w
    x[1:].mul_(w[1:]).sin_()
    return x * y


def breaks(x, w):
    y = x + w * w
    row, column = y[0], x[:, 1]
    torch.compiler.disable(lambda: (row.mul_(2), column.add_(1)))()
    with torch.no_grad():
        z = y * 3
        torch._dynamo.graph_break()
        z = z * w
    return y + x + z, row


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [without_gradient, writes, breaks, lambda x, w: (x, x.T, w)])
def test_gradient_flow_writes_and_views(function, dynamic):
    check(function, [normal(3, 4), normal(3, 4)], fullgraph=function is not breaks, dynamic=dynamic)


def test_an_unused_result_leaves_its_inputs_without_a_gradient():
    x, w = normal(3).requires_grad_(), normal(3).requires_grad_()
    used, _ = compiled(lambda x, w: (x.exp(), w.log() * x))(x, w)
    used.sum().backward()
    assert_close((x.grad, w.grad), (x.exp(), None))


def test_inference():
    model, x = cnn().eval(), normal(3, 2, 6, 6)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(y := compiled(model)(x), model(x))
            assert not torch.is_grad_enabled() and not y.requires_grad


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_the_fused_layers_of_inference(options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options).double().eval()
    x, padding = normal(3, 5, 8), torch.arange(5) >= torch.tensor([[5], [2], [4]])
    causal = torch.ones(5, 5, dtype=torch.bool).triu(1)

    def function():
        attended = layer.self_attn(x, x, x, key_padding_mask=padding)
        return attended, layer(x), layer(x, causal), layer(x, causal, padding)

    with torch.no_grad():
        assert_close(compiled(function)(), function())


@pytest.mark.parametrize("dynamic", [False, True])
def test_masks_and_items_within_one_graph(dynamic):
    def function(x, w):
        y, is_kept = x * 2, x[:, 0] > 0
        y[is_kept] = x[is_kept] @ w
        return y * x.max().item()

    check(function, [normal(5, 3), normal(3, 3)], [normal(5, 3), normal(3, 3)], dynamic=dynamic)


def test_a_checkpoint():
    check(lambda x: checkpoint(torch.sin, x, use_reentrant=False), [normal(5, 2, 4)])


def test_dropout_has_one_mask_for_both_passes_and_follows_the_seed():
    drop, x = compiled(lambda x: F.dropout(x, 0.5)), torch.ones(200, requires_grad=True)
    torch.manual_seed(3)
    first, second = drop(x), drop(x)
    first.sum().backward()
    torch.manual_seed(3)
    assert torch.equal(x.grad, first) and torch.equal(drop(x), first)
    assert not torch.equal(first, second)


def test_own_operators_keep_their_backward_rules():
    @pb.op
    def twice(x):
        return x * 2

    twice.backward(lambda grad, x: -grad)
    check(lambda x: twice(x.exp()) * x, [normal(3)])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (nn.Sequential(nn.Tanh(), nn.RReLU()), r"aten.rrelu\w*\n +in \w+.1 \(RReLU\)"),
        (lambda x: torch.special.airy_ai(x).frexp(), r"(?s)airy_ai.*test_dynamo.py:\d+.*frexp"),
        (lambda x: x.to(torch.float8_e5m2).double(), "float8_e5m2"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(pb.UnsupportedError, match=message):
        compiled(function)(normal(3).requires_grad_())


def test_writing_to_inputs_that_overlap_is_refused():
    x = normal(4)
    with pytest.raises(pb.UnsupportedError, match="overlaps another"):
        compiled(lambda a, b: a.mul_(2) + b)(x[:3], x[1:])


def test_a_bad_index_raises_and_writes_nothing():
    def function(count, table, index):
        count += 1
        return table[index]

    count = torch.zeros(())
    with pytest.raises(IndexError, match="got 7"):
        compiled(function)(count, normal(3), torch.tensor([0, 7]))
    assert count == 0
