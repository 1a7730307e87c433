"""What a model means in eager torch, it means in a step; or else it is refused."""

import random

import pytest
import torch
import torch.nn.functional as F
from compilations import compilations
from eager_training import Formula, Twins, assert_close, eager_step, moved, normal, sgd, weight
from torch import nn

import pullback as pb
from pullback.compiler.frontends.torch.capture import Objective
from pullback.compiler.frontends.torch.importer import import_loss

pytestmark = pytest.mark.usefixtures("each_device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def batch(count=4):
    return normal(count, 3), normal(count, 3)


def with_weights(function, **members):
    return Formula(function, a=weight(3, 3), b=weight(3), **members)


def check(model, sizes=(4, 5), example=4):
    twins = Twins(model, F.mse_loss, batch(example))
    for size in sizes:
        twins.check_step(*batch(size))
    return twins


def refusal(model, loss_fn=F.mse_loss):
    with pytest.raises(pb.UnsupportedError) as caught:
        objective = Objective(moved(model.double(), Twins.device), loss_fn)
        import_loss(objective, moved(batch(), Twins.device))
    return str(caught.value)


def without_gradient(m, x):
    h = x @ m.a
    with torch.no_grad():
        scale = (h * m.b).abs()
        scale += 1
        same = h.double()  # returns h itself, with its gradient
        view = h[:, :1]
        with torch.enable_grad():
            inner = h * 2
    return same * scale + inner + view


def through_views(m, x):
    h = x @ m.a
    row = h.view(-1)
    h[:, :2] *= 3
    h[0] = m.b
    h.t()[1].add_(x[:, 0])
    F.dropout(h, 0.0).relu_()
    return h + row.view_as(h)


def through_views_and_copies(m, x):
    """The same call is a view or a copy, by the strides of its input."""
    h = x @ m.a
    square = h.t() @ h
    for y in (square, square.t(), square):
        y.reshape(-1).mul_(0.5)
    return h @ square


def into_new_tensors(m, x):
    out, mask = torch.zeros_like(x), torch.ones(3, dtype=torch.bool)
    before = out.detach()
    mask[1] = False
    out[:, 1:] = (x @ m.a)[:, :2]
    out += m.b
    return (out * mask + before).unsqueeze_(1).squeeze_(1)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x @ m.a * (x @ m.a).detach() + m.b.detach(),
        lambda m, x: x @ m.a * m.a.data[0] + m.b.sign(),
        without_gradient,
        through_views,
        through_views_and_copies,
        into_new_tensors,
    ],
    ids=["detach", "data", "no_grad", "views", "copies", "new tensors"],
)
def test_gradient_flow_and_writes_in_place(function):
    check(with_weights(function))


def test_frozen_unused_and_tied_parameters():
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    second.weight = first.weight
    first.bias.requires_grad_(False)
    model = Formula(lambda m, x: m.second(m.first(x)), first=first, second=second, idle=weight(2))
    imported = import_loss(Objective(model.double(), F.mse_loss), batch()).model
    assert sorted(imported.state) == ["first.bias", "first.weight", "idle", "second.bias"]
    assert sorted(imported.trained) == ["first.weight", "second.bias"]
    check(model)


def test_buffers_written_in_every_way():
    def forward(m, x):
        h = x @ m.a
        with torch.no_grad():
            m.written.mul_(0.5).add_(h.mean(0))
        m.assigned = 0.9 * m.assigned + h.detach().sum(0)
        m.by_data.data[1:] += h[0, 1:]
        return h + m.written + m.assigned + m.by_data

    model = with_weights(forward)
    for name in ("written", "assigned", "by_data"):
        model.register_buffer(name, normal(3))
    check(model)


@pytest.mark.parametrize("momentum", [None, 0.2])
def test_batch_norm_used_twice(momentum):
    norm = nn.BatchNorm1d(3, momentum=momentum)
    check(with_weights(lambda m, x: m.norm(m.norm(x @ m.a).exp()), norm=norm), sizes=(4, 5, 3))


def test_loss_function_that_closes_over_tensors():
    def train(compiled):
        torch.manual_seed(0)
        model, temperature, scale = nn.Linear(3, 3).double(), weight(1), normal(3)
        bias = model.bias

        def loss_fn(y, target):
            penalty = sum(p.square().sum() for p in model.parameters()) + bias.abs().sum()
            return F.mse_loss(y * temperature * (scale * 2), target) + 0.1 * penalty

        optimizer = torch.optim.SGD([*model.parameters(), temperature], lr=0.1)
        data = batch()
        step = pb.train_step(model, loss_fn, optimizer, data, target="reference")
        for _ in range(2):
            step(*data) if compiled else eager_step(model, loss_fn, optimizer, data)
            scale.mul_(0.5)
        return model.state_dict(), temperature

    assert_close(train(compiled=True), train(compiled=False))


def test_parameter_that_only_a_list_holds():
    def train(compiled):
        torch.manual_seed(0)
        model = Formula(lambda m, x: x @ m.loose[0], loose=[weight(3, 3)])
        optimizer, data = torch.optim.SGD(model.loose, lr=0.1), batch()
        step = pb.train_step(model, F.mse_loss, optimizer, data, target="reference")
        step(*data) if compiled else eager_step(model, F.mse_loss, optimizer, data)
        return model.loose

    assert_close(train(compiled=True), train(compiled=False))


def test_forward_hooks_and_parametrizations():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), nn.Tanh())
    model[1].register_forward_hook(lambda module, inputs, y: y * 2)
    check(model)


def test_spectral_norm_writes_its_vectors_through_out():
    check(nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)))


def test_several_inputs_and_one_without_a_batch_axis():
    model = with_weights(lambda m, x, z, shared: x @ m.a + z * shared)
    twins = Twins(model, F.mse_loss, (normal(4, 3), normal(4, 1), normal(3), normal(4, 3)))
    twins.check_step(normal(2, 3), normal(2, 1), normal(3), normal(2, 3))


def bags(count, lookups, tables=1, last=True):
    offsets = torch.randint(lookups + 1, (tables * count + 1,)).sort().values
    offsets[0], offsets[-1] = 0, lookups
    return torch.randint(7, (lookups,)), offsets[: None if last else -1]


@pytest.mark.slow
@pytest.mark.parametrize(("tables", "last"), [(1, False), (1, True), (3, True)])
@pytest.mark.parametrize("dense_first", [False, True])
def test_several_first_axes_vary_without_a_new_compilation(tables, last, dense_first):
    def forward(m, *inputs):
        x, *sparse = inputs if dense_first else (inputs[2], *inputs[:2])
        y = m.bags(*sparse)
        return x @ m.a + y.view(tables, y.shape[0] // tables, 3).sum(0)

    def draw(count, lookups):
        (x, y), sparse = batch(count), bags(count, lookups, tables, last)
        return (x, *sparse, y) if dense_first else (*sparse, x, y)

    model = with_weights(forward, bags=nn.EmbeddingBag(7, 3, include_last_offset=last))
    twins = Twins(model, F.mse_loss, draw(4, 9))
    with compilations() as programs:
        for count, lookups in [(4, 9), (4, 30), (7, 7), (2, 1), (1, 5)]:
            twins.check_step(*draw(count, lookups))
    assert not programs
    with pytest.raises(pb.ShapeError, match="expected shape"):
        twins(*draw(4, 9)[:-1], normal(5, 3))


def test_a_flattened_target_and_a_branch_on_another_length():
    def forward(m, x, extra):
        return (x @ m.a + extra.sum() * (2 if extra.shape[0] > 6 else 1)).flatten()

    twins = Twins(with_weights(forward), F.mse_loss, (normal(4, 3), normal(5), normal(12)))
    with compilations() as programs:
        for count, length in [(2, 6), (5, 3), (2, 7), (3, 9)]:
            twins.check_step(normal(count, 3), normal(length), normal(3 * count))
    assert len(programs) == 1


def test_importing_leaves_the_model_alone():
    def forward(m, x):
        m.latest = m.norm(x @ m.a)
        m.history.append(m.latest)
        return m.latest

    model = with_weights(forward, norm=nn.BatchNorm1d(3).double(), latest=None, history=[])
    history, tensors = model.history, model.state_dict(keep_vars=True)
    values, generator = {k: v.clone() for k, v in tensors.items()}, torch.get_rng_state()
    import_loss(
        Objective(model, F.mse_loss), (torch.ones(4, 3).double(), torch.ones(4, 3).double())
    )
    assert model.latest is None and model.history is history and not history
    for name, x in model.state_dict(keep_vars=True).items():
        assert x is tensors[name] and torch.equal(x, values[name]) and x.grad is None
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.slow
@pytest.mark.parametrize("example", [1, 4])
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x @ m.a * (2 if x.shape[0] == 1 else 1),
        lambda m, x: x @ m.a * (2 if x.shape[0] > 4 else 1),
        lambda m, x: x @ m.a * (2 if x.shape[0] % 2 else 1),
        lambda m, x: x @ m.a / len(x),
        lambda m, x: x @ m.a + x.view(-1, 6).sum() if x.shape[0] % 2 == 0 else x @ m.a,
        lambda m, x: torch.stack([row @ m.a for row in x]),
        lambda m, x: x @ m.a + (x @ m.a)[:3].sum(0),
        lambda m, x: x @ m.a + (x @ m.a).squeeze().sum(0),
    ],
    ids=["one", "large", "odd", "len", "pairs", "loop", "slice", "squeeze"],
)
def test_model_that_depends_on_the_batch_size(function, example):
    check(with_weights(function), sizes=(4, 1, 5, 2), example=example)


@pytest.mark.slow
@pytest.mark.parametrize("example", [3, 12])
def test_an_index_that_depends_on_a_size_may_count_from_the_end(example):
    def forward(m, x):
        n, h = x.shape[0], (x @ m.a).flatten()
        starts = [-n, -(n // 2), n - 5, n // 4 - 1, 1 - 4 * n]
        parts = [h[start:] for start in starts] + [h[-2 * n : -n], h[-n::2], h[-n][None]]
        g = h.clone()
        g[-n:] = 0
        parts += [g, *h.tensor_split([-n])]
        sums = [part @ torch.arange(part.shape[0]).double().cos() for part in parts]
        return x * sum(sums) / 20

    check(with_weights(forward), sizes=(example, 2, 4, 7), example=example)


def test_unsupported_operators_are_listed_together_with_their_places():
    model = nn.Sequential(
        nn.Linear(3, 3),
        Formula(lambda m, x: torch.special.airy_ai(x.nextafter(x).frexp()[0])),
        nn.Sequential(nn.RReLU(), nn.RReLU()),
    )
    message = refusal(model, lambda y, target: torch.special.bessel_j0(y - target).mean())
    for name in ("nextafter", "frexp", "special_airy_ai", "rrelu", "special_bessel_j0"):
        assert f"aten.{name}" in message
    for place in ("model.1 (Formula)", "model.2.0 (RReLU)", "model.2.1", "the loss function"):
        assert place in message
    assert f"{Formula.forward.__code__.co_filename}:" in message


def clamped_unseen(m, x):
    h = (x @ m.a).tanh()
    with torch.no_grad():
        h.data.clamp_(0, 1)
    return h


def inferred(m, x):
    with torch.inference_mode():
        scale = m.b * 2
    return x @ m.a + scale


def counting(m, x):
    m.calls += 1
    return x @ m.a * m.calls


def recurrent(m, x):
    m.hidden = m.hidden + x.mean(0)
    return x @ m.a + m.hidden


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (clamped_unseen, "under no_grad"),
        (inferred, "inference_mode"),
        (lambda m, x: x @ m.a + m.b.data.mul_(2), "writes to a parameter"),
        (counting, "model.calls"),
        (recurrent, "model.hidden"),
        (lambda m, x: x @ m.a * random.random(), "random numbers"),
        (lambda m, x: x @ m.a + x.clone().random_(), "aten.random_"),
        (lambda m, x: x @ m.a * x[x > 0].prod(), "aten.prod over a size that depends on data"),
    ],
)
def test_what_a_trace_would_lose_is_refused(function, reason):
    model = with_weights(function, calls=0, hidden=normal(3))
    assert reason in refusal(model)
    assert model.calls == 0


@pytest.mark.parametrize(
    "register",
    [
        lambda layer: layer.register_full_backward_hook(lambda *_: None),
        lambda layer: layer.register_full_backward_pre_hook(lambda *_: None),
        lambda layer: layer.weight.register_hook(torch.neg),
        lambda layer: layer.weight.register_post_accumulate_grad_hook(lambda _: None),
        lambda _: nn.modules.module.register_module_full_backward_hook(lambda *_: None),
    ],
)
def test_backward_hooks_are_refused_even_if_added_later(register):
    twins = check(nn.Sequential(nn.Linear(3, 3)), sizes=[4])
    with register(twins.model[0]), pytest.raises(pb.UnsupportedError, match="backward hook"):
        twins(*batch())
    twins.check_step(*batch())


@pytest.mark.parametrize(
    ("loss_fn", "example", "error", "message"),
    [
        (nn.MSELoss(reduction="none"), batch(), pb.ShapeError, "one element"),
        (F.mse_loss, (normal(4, 5), normal(4, 3)), pb.ShapeError, r"\[4, 5\]"),
        (F.mse_loss, normal(4, 3), pb.ArgumentError, "followed by the target"),
        (F.mse_loss, (normal(4, 3), [1, 2]), pb.DTypeError, r"batch\[1\].*list"),
        (F.mse_loss, (normal(4, 3).to(torch.float8_e5m2), normal(4, 3)), pb.DTypeError, "float8"),
        (F.mse_loss, (normal(4, 3).float(), normal(4, 3)), pb.PullbackError, "(?i)float"),
        (F.mse_loss, batch(0), pb.ShapeError, "at least one example"),
    ],
)
def test_bad_examples(loss_fn, example, error, message):
    model = nn.Linear(3, 3).double()
    with pytest.raises(error, match=message):
        pb.train_step(model, loss_fn, sgd(model), example, target="reference")


def test_a_module_that_is_held_twice_is_one_child():
    def forward(m, x):
        for layer in m.layers.children():
            x = layer(x)
        return m.layers(x) if m.layers[0] is m.layers[1] else x

    layer, example = nn.Linear(3, 3), (normal(2, 3), normal(2, 3))
    model = Formula(forward, layers=nn.Sequential(layer, layer))
    Twins(model, torch.nn.functional.mse_loss, example).check_step(*example)


def test_a_module_may_be_moved_to_where_it_is():
    example = normal(2, 3), normal(2, 3)
    model = Formula(lambda m, x: m.layer.to(x.dtype)(x), layer=nn.Linear(3, 3))
    Twins(model, torch.nn.functional.mse_loss, example).check_step(*example)
    model = Formula(lambda m, x: m.layer.float()(x.float()), layer=nn.Linear(3, 3))
    with pytest.raises(pb.UnsupportedError, match="converting a module"):
        Twins(model, torch.nn.functional.mse_loss, example)
