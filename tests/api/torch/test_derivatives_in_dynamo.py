"""Higher derivatives, torch.func and whole training steps through `torch.compile`."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from compilations import compilations, torch_operators
from eager_training import assert_close, normal
from through_dynamo import check, compiled, fresh, slow_but  # noqa: F401
from torch import func, nn

import pullback as pb

pytestmark = pytest.mark.filterwarnings("error:pullback cannot")


def critic():
    layers = nn.Conv1d(2, 3, 2), nn.GroupNorm(1, 3), nn.Tanh(), nn.Flatten(), nn.Linear(9, 1)
    return nn.Sequential(*layers).double()


def derivatives(function, x, weights, order):
    """Of a penalty on the gradient, of a penalty on that one's gradient, and so on."""
    loss = function(x * 1).sin().sum()
    for _ in range(order - 1):
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    return torch.autograd.grad(loss, [x, *weights], allow_unused=True)


@pytest.mark.parametrize(("order", "is_frozen"), [(2, False), (3, True)])
def test_gradient_penalties(order, is_frozen):
    model = critic()
    model[0].requires_grad_(not is_frozen)  # Then the input is not saved.
    ours = compiled(model, dynamic=True)
    weights = [w for w in model.parameters() if w.requires_grad]
    for count in (3, 5):
        x = normal(count, 2, 4).requires_grad_()
        assert_close(*(derivatives(f, x, weights, order) for f in (ours, model)))


def test_backward_rules_hold_in_a_second_derivative():
    @pb.op
    def square(x):
        return x * x

    square.backward(lambda grad, x: -grad * x)

    def function(x):
        return (square(x) @ x.T).sum(0).exp()

    x = (normal(2, 3) / 2).requires_grad_()
    assert_close(*(derivatives(f, x, [], 2) for f in (compiled(function), function)))


def test_an_input_that_the_backward_pass_does_not_read_is_not_kept():
    x, w = normal(3, 4).requires_grad_(), normal(4, 2)
    hidden = x * 2
    y = compiled(lambda x: (x @ w).tanh())(hidden)
    memory = weakref.ref(hidden.untyped_storage())
    del hidden
    gc.collect()
    assert memory() is None and y.requires_grad


def energy(x, w):
    y = x.clone()
    y[..., 1] += x[..., 0].square()
    with torch.no_grad():
        scale = x.abs().sum()
    return (y @ w).sin().sum() * scale


def field(w):
    return lambda x: F.gelu(x @ w).softmax(-1)


def pulled(x, w):
    y, pull = func.vjp(field(w), x)
    return y, pull(y * 2)


def without_grad(transform):
    return lambda x, w: torch.no_grad()(transform)(x, w)


TRANSFORMS = {
    "grad": func.grad_and_value(energy, (0, 1)),
    "vjp": pulled,
    "jvp": lambda x, w: func.jvp(field(w), (x,), (x.cos(),)),
    "vmap": func.vmap(lambda x, w: (field(w)(x), w.sum(0)), (0, None), 1),
    "per example": func.vmap(func.grad(energy, 1), (0, None)),
    "jacrev": lambda x, w: func.jacrev(field(w))(x[0]),
    "hessian": lambda x, w: func.hessian(lambda x: field(w)(x).sum())(x[0]),
    "grad of grad": func.grad(lambda x, w: func.grad(energy)(x, w).square().sum(), 1),
}


@pytest.mark.parametrize("name", slow_but(TRANSFORMS, "grad", "vmap", "jvp"))
def test_transforms(name):
    check(lambda x, w: TRANSFORMS[name](x, w), [normal(2, 3), normal(3, 3)])
    assert torch._C._autograd._saved_tensors_hooks_is_enabled()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grad", "vjp", "jvp", "hessian"])
def test_transforms_under_no_grad(name):
    x, w = normal(2, 3).requires_grad_(), normal(3, 3).requires_grad_()

    def function(x, w):
        with torch.no_grad():
            results = TRANSFORMS[name](x, w)
        return results, x * w[0]

    check(function, [x.detach(), w.detach()])


@pytest.mark.slow
def test_per_example_gradients_of_a_module_at_any_batch_size():
    model = critic()
    weights = {name: w.detach() for name, w in model.named_parameters()}

    def loss(weights, x):
        return func.functional_call(model, weights, (x[None],)).square().sum()

    function = func.vmap(func.grad(loss), (None, 0))
    ours = compiled(function)
    for count in (2, 3, 5):
        assert_close(ours(weights, x := normal(count, 2, 4)), function(weights, x))
    assert not [name for name in torch_operators(lambda: ours(weights, x)) if "conv" in name]


@pytest.mark.slow
def test_a_transform_that_cannot_be_compiled_runs_in_torch_as_a_whole():
    def function(x, w):
        return func.vmap(func.grad(lambda x: x.diag().matrix_exp().sum()))(x @ w) @ w

    with pytest.warns(match="matrix_exp"):
        check(function, [normal(2, 3), normal(3, 3)], fullgraph=False)


class Bessel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.special.bessel_j0(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0]


@pytest.mark.slow
def test_a_custom_backward_that_runs_in_torch_has_a_second_derivative():
    def function(x):
        return Bessel.apply(x @ x) @ x

    x = normal(2, 2).requires_grad_()
    with pytest.warns(match="bessel_j0"):
        ours = compiled(function, fullgraph=False)
        assert_close(*(derivatives(f, x, [], 2) for f in (ours, function)))


class Reversal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return -grad


REVERSED = {
    "of a product": func.grad(lambda x: Reversal.apply(x * 2).sin().sum()),
    "of the argument": func.grad(lambda x: Reversal.apply(x).sin().sum()),
    "mapped": lambda x: func.vmap(lambda y: Reversal.apply(y * 2))(x).sin(),
    "of a map": func.grad(lambda x: func.vmap(Reversal.apply)(x).sin().sum()),
    "one of two": func.grad(lambda x: (Reversal.apply(x) * Reversal.apply(x.sin())).sum()),
}


PER_EXAMPLE = pytest.param(
    func.vmap(func.grad(lambda x: Reversal.apply(x).sin())),
    marks=pytest.mark.xfail(
        torch.__version__ >= "2.15",
        raises=torch._dynamo.exc.InternalTorchDynamoError,
        reason="Dynamo fails before it reaches any backend",
    ),
)


@pytest.mark.parametrize(
    "function", [*REVERSED.values(), PER_EXAMPLE], ids=[*REVERSED, "per example"]
)
def test_a_custom_backward_holds_under_a_transform(function):
    def with_gradient(function):
        return (y := function(x)), torch.autograd.grad(y.square().sum(), x)

    x = normal(3).requires_grad_()
    with warnings.catch_warnings(record=True, action="always") as shown:
        assert_close(with_gradient(compiled(function, fullgraph=False)), with_gradient(function))
    assert any("autograd.Function" in str(x.message) for x in shown)


def test_a_dropped_backward_leaves_other_functions_compiled():
    def reversed_sum(x):
        return func.vmap(Reversal.apply)(x).sum()

    x, reversal = normal(3, 2), compiled(func.grad(reversed_sum), fullgraph=False)
    with pytest.warns(match="autograd.Function"):
        reversal(x)
    other = compiled(func.grad(lambda x: x.sin().sum()), fullgraph=False)
    other(x)
    assert "aten::sin" not in torch_operators(lambda: other(x))
    assert_close(reversal(x), func.grad(reversed_sum)(x))


def overwritten(h):
    h[0] = 0
    h[1:].mul_(2)
    return h


@pytest.mark.parametrize(
    "alias", [lambda h: h, torch.Tensor.contiguous, nn.ReLU(True), overwritten]
)
def test_a_result_sees_the_gradient_that_reaches_it_from_another(alias):
    def features_and_scores(x):
        features = alias(h := x.sin())
        return features, h.square()

    def gradients(function):
        (features, scores), seen = function(x), []
        features.register_hook(seen.append)
        return torch.autograd.grad(features.sum() + scores.sum(), [features, x]), seen

    x = normal(3).requires_grad_()
    assert_close(gradients(compiled(features_and_scores)), gradients(features_and_scores))


def test_logits_may_be_overwritten_before_their_loss_is_differentiated():
    def with_loss(x):
        return (logits := x @ x), F.cross_entropy(logits, torch.arange(3))

    def gradient(function):
        logits, loss = function(x)
        logits.detach().zero_()
        return torch.autograd.grad(loss, x)

    x = normal(3, 3).requires_grad_()
    assert_close(gradient(compiled(with_loss)), gradient(with_loss))


def test_a_whole_graph_refuses_a_dropped_backward():
    with pytest.raises(pb.UnsupportedError, match=r"Reversal\.forward"):
        compiled(REVERSED["mapped"])(normal(3))


def test_transforms_of_tensors_that_need_no_gradient():
    x, w = normal(2, 3), normal(3, 3)
    got = compiled(TRANSFORMS["per example"])(x, w)
    assert_close(got, TRANSFORMS["per example"](x, w))
    assert not got.requires_grad


def test_a_penalty_on_a_value_from_before_a_graph_break():
    def function(x, w):
        hidden = (x @ w).tanh()
        score = (hidden @ w).sin().sum() + hidden.sum()
        (slope,) = torch.autograd.grad(score, hidden, create_graph=True)
        return score + slope.square().sum()

    check(function, [normal(2, 3), normal(3, 3)], fullgraph=False)


@pytest.mark.parametrize(
    "kind",
    [
        lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
        pytest.param(lambda weights: torch.optim.AdamW(weights, 0.1), marks=pytest.mark.slow),
        pytest.param(lambda w: torch.optim.RMSprop(w, foreach=True), marks=pytest.mark.slow),
    ],
)
def test_a_whole_step_under_a_scheduler_stops_compiling(kind):
    def loop(model, wrap):
        optimizer = kind(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        counts = []
        with compilations() as programs:
            for x in batches:
                step(x)
                scheduler.step()
                counts.append(len(programs))
        return counts

    model, batches = nn.Linear(3, 2).double(), [normal(4, 3) for _ in range(6)]
    twin = copy.deepcopy(model)
    counts = loop(twin, lambda step: compiled(step, fullgraph=False))
    loop(model, lambda step: step)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=1e-5, atol=1e-5)
    assert counts[1] == counts[-1] > 0


def test_results_that_share_no_work_have_backward_passes_of_their_own():
    def function(x, w):
        sample = (x @ w).tanh()
        return sample, (sample.detach() @ w.T).sin().sum(), (x @ w.T).sum()

    def gradients(function):
        x, w = (leaf.clone().requires_grad_() for leaf in inputs)
        for y in function(x.exp(), w.clone())[1::-1]:
            y.sum().backward()
        return x.grad, w.grad

    inputs = normal(2, 3), normal(3, 3)
    assert_close(gradients(compiled(function, dynamic=True)), gradients(function))


def test_weights_that_are_written_outside_autograd():
    def function(x, w):
        scale = x.sum()
        with torch.no_grad():
            torch._foreach_mul_([w], 0.5)
        return (x @ w) * scale + x.data

    check(function, [normal(2, 3), normal(3, 3)])


def test_a_tensor_from_a_list_that_changes():
    lists = [[2, 0.5], [7, 0.25], [-4, 3.0], [-5, 9.0], [6, -1.0]]
    with compilations() as programs:
        check(lambda x, row: x * torch.tensor(row), *([normal(2), row] for row in lists))
    assert len(programs) <= 4
