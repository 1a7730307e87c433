"""What `torch.compile` runs in torch, and that the rest stays compiled and right around it."""

import copy
import random
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from compilations import torch_operators
from eager_training import assert_close, normal
from through_dynamo import check, compiled, fresh, outcome, slow_but  # noqa: F401
from torch import nn
from torch.utils.checkpoint import checkpoint

import pullback as pb


@torch.library.custom_op("tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, grad: 3 * grad * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


class Sandwich(nn.Module):
    def __init__(self, filling):
        super().__init__()
        self.first, self.filling = nn.Linear(4, 4).double(), filling
        self.last = nn.Conv1d(1, 2, 3).double()

    def forward(self, x):
        return self.last(self.filling(self.first(x).tanh())[:, None])


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(w.message) for w in caught if "pullback cannot" in str(w.message)]


def check_cut(function, *calls, listed="cube", **options):
    (warning,) = warnings_of(lambda: check(function, *calls, fullgraph=False, **options))
    assert listed in warning and "test_cuts.py:" in warning


def hooked(x):
    early = x * 2
    x.register_hook(torch.neg)
    return early + x


def autocast(x):
    with torch.autocast("cpu"):
        low = torch.prelu(x.float(), torch.ones(1) / 3)
        low = torch.prelu(low + torch.special.airy_ai(torch.zeros(1)), torch.ones(1) / 3)
    return low.double()


FILLINGS = {
    "tests.cube": lambda x: cube(x),
    "asin of complex": lambda x: torch.fft.fft(x).asin().abs(),
    "float8_e5m2": lambda x: x.to(torch.float8_e5m2).double(),
    "airy_ai": autocast,
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "hook": hooked,
}


@pytest.mark.parametrize("listed", slow_but(FILLINGS, "tests.cube", "asin of complex", "hook"))
def test_the_products_around_it_stay_compiled(listed):
    model, x = Sandwich(FILLINGS[listed]), normal(3, 4)
    ours = compiled(copy.deepcopy(model), fullgraph=False)
    (warning,) = warnings_of(lambda: assert_close(outcome(ours, [x]), outcome(model, [x])))
    assert listed in warning and "test_cuts.py:" in warning
    used = torch_operators(lambda: outcome(ours, [x]))
    assert not [name for name in used if "conv" in name or "mm" in name or "tanh" in name]
    torch.compiler.reset()
    with pytest.raises(pb.UnsupportedError, match=listed):
        compiled(model)(x)


@pytest.mark.slow
def test_a_checkpoint_is_cut_in_turn():
    model = Sandwich(lambda x: cube(x))

    def function(x):
        return checkpoint(model, x.sin(), use_reentrant=False)

    ours, x = compiled(function, fullgraph=False), normal(3, 4)
    with pytest.warns(match="cube"):
        assert_close(outcome(ours, [x]), outcome(function, [x]))
    assert not [name for name in torch_operators(lambda: outcome(ours, [x])) if "conv" in name]


@pytest.mark.slow
def test_one_warning_serves_all_sizes():
    def function(x):
        rows = x.shape[0]
        return cube(x.flatten() * 2).view(rows, -1).softmax(1) / rows + torch.ones(x.size())

    check_cut(function, [normal(3, 4)], [normal(5, 4)], [normal(6, 2)], [normal(7, 3)])


def test_one_warning_serves_all_graphs_of_a_call():
    def function(x):
        y = cube(x * 2)
        torch._dynamo.graph_break()
        return y.to(torch.float8_e5m2).double() + 1

    check_cut(function, [normal(3)], listed="float8_e5m2")


def views_and_writes(x, w):
    y = (x + 0) @ w
    row, columns = y[0], y[:, :2]
    z = cube(y + 1)
    row.mul_(2)
    packed = columns.contiguous()
    x[1:].add_(z[1:])
    cube(packed + 1)
    packed.add_(1)
    return y @ w, row, packed, z


def written_later(x, w):
    y = cube(x) + 0
    grown = cube(y + 1) + y.exp()
    y = y.add_(cube(grown.tanh()))
    return y * w


def written_in_torch(x, w):
    with torch.no_grad():
        scale = x * w
        half = scale[:2]
        double_(half)
        total = scale.sum()
    return x * scale * total, half


def transposed_in_place(x, w):
    y = cube(x @ w)
    y.t_()
    return cube(y + 1) * y


def grad_modes(x, w):
    with torch.no_grad():
        fixed = cube(x * w) + w
        with torch.enable_grad():
            free = cube(x + w) * w
        fixed = fixed * free
    with torch.inference_mode():
        count = cube(x * 2).gt(0).sum()
    return fixed, free, x * w + count.clone()


def parts(x, w):
    first, second = (x @ w).chunk(2, 1)
    values, order = cube(first).sort(0)
    return torch.cat([values * second[:, :1], second], 1), order


@pytest.mark.parametrize(
    "function",
    [views_and_writes, written_later, written_in_torch, transposed_in_place, grad_modes, parts],
)
@pytest.mark.parametrize("dynamic", slow_but([False, True], False))
def test_writes_views_and_modes_hold_across_cuts(function, dynamic):
    check_cut(function, [normal(3, 3) / 3, normal(3, 3) / 3], listed="tests.", dynamic=dynamic)


@pytest.mark.parametrize("overlaps_first", [False, True])
def test_inputs_that_overlap(overlaps_first):
    def function(a, b):
        return a.mul_(2) @ b

    def run():
        for overlaps in (overlaps_first, not overlaps_first):
            x, twin = (torch.arange(8.0) for _ in range(2))
            start = 1 if overlaps else 4
            got = ours(x[:4], x[start : start + 4])
            assert_close((got, x), (function(twin[:4], twin[start : start + 4]), twin))

    ours = compiled(function, fullgraph=False)
    (warning,) = warnings_of(run)
    assert "memory" in warning


@pytest.mark.parametrize("is_captured", slow_but([False, True], False))
def test_sizes_from_data(is_captured):
    model = Sandwich(lambda x: x[x[:, 0].gt(0).nonzero()[:, 0]])
    calls = [[torch.cat([x, -x])] for x in (normal(3, 4) * 9, normal(3, 4) * 9)]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=is_captured):
        check_cut(model, *calls, listed="nonzero")


@pytest.mark.filterwarnings("ignore:pullback cannot")
def test_an_error_in_torch_leaves_the_grad_mode():
    def function(x):
        with torch.no_grad():
            return torch.linalg.lu_factor_ex(x.to(torch.float8_e5m2).double(), check_errors=True)

    with pytest.raises(RuntimeError, match="lu_factor"):
        compiled(function, fullgraph=False)(torch.zeros(2, 2))
    assert torch.is_grad_enabled()


def test_random_numbers_differ_between_regions_and_follow_the_seed():
    def function(x):
        first = F.dropout(x, 0.5)
        return first, F.dropout(cube(x), 0.5)

    ours, x = compiled(function, fullgraph=False), torch.ones(200, requires_grad=True)
    with pytest.warns(match="cube"):
        torch.manual_seed(1)
        first, second = ours(x)
    (first + second).sum().backward()
    assert torch.equal(x.grad, first + 3 * second) and not torch.equal(first, second)
    torch.manual_seed(1)
    assert torch.equal(ours(x)[1], second)


VALUES = ["{} @ {}", "{} * {}", "{} + {}", "{}.tanh()", "cube({} / 2)", "{}.clone()", "{}.detach()"]
VALUES += ["{}.T", "{}.contiguous()", "{}[1].expand(3, 3)", "{}.flatten().view(3, 3)"]
WRITES = [
    "{}.add_({} / 2)",
    "{}[0].mul_(2)",
    "{}[:, 1] = {}[2] + 1",
]
WRITES += ["{}[1:].scatter_reduce_(1, torch.eye(2, 3).long(), {}.cos(), 'prod')", "{}.t_()"]


def random_program(seed):
    draw, names, lines = random.Random(seed), ["x", "w"], ["def function(x, w):"]
    for i in range(9):
        is_write = draw.random() < 0.3
        code = draw.choice(WRITES if is_write else VALUES).format(*draw.choices(names[-4:], k=2))
        # Under no_grad, torch gives a view a flag for a gradient that never comes.
        is_view = re.search(r"\.T|expand|view|t_", code)
        prefix = "with torch.no_grad(): " if draw.random() < 0.25 and not is_view else ""
        lines.append(f"    {prefix}{code}" if is_write else f"    {prefix}v{i} = {code}")
        names += [] if is_write else [f"v{i}"]
    return "\n".join([*lines, f"    return {', '.join(names[-3:])}"])


def check_random_program(seed):
    """False if eager torch refuses the program."""
    scope, inputs = {"torch": torch, "cube": cube}, [normal(3, 3) / 2, normal(3, 3) / 2]
    exec(random_program(seed), scope)
    try:
        expected = outcome(scope["function"], inputs)
    except (RuntimeError, AttributeError):
        return False
    torch.compiler.reset()
    assert_close(outcome(compiled(scope["function"], fullgraph=False), inputs), expected)
    return True


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:pullback cannot")
def test_random_programs_of_views_writes_and_cuts():
    assert sum(map(check_random_program, range(30))) > 10
