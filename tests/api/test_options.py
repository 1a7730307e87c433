"""`precision` and `tune`, wherever something is compiled."""

import numpy as np
import pytest
import torch
from compilations import compilations
from torch.nn.functional import mse_loss

import pullback as pb
from pullback.backends.cpu import machine, tuning


def small_integers(*shape):
    return torch.randint(-3, 4, shape).float()


def layer(kind=torch.nn.Conv2d, **options):
    torch.manual_seed(0)
    made = kind(32, 32, 3, padding=1, bias=False, **options)
    made.weight.data = small_integers(32, 32, 3, 3)
    return made


def through_a_layer(x, **options):
    layer(pb.nn.Conv2d, **options)(x).sum().backward()


def through_an_operator(x, **options):
    pb.op(lambda x, w: pb.ops.conv2d(x, w, padding=1), **options)(
        x, layer().weight
    ).sum().backward()


def through_a_step(x, **options):
    model = layer()
    pb.train_step(model, mse_loss, torch.optim.SGD(model.parameters()), (x, x), **options)


def through_torch_compile(x, **options):
    torch.compile(layer(), backend="pullback", options=options)(x).sum().backward()


def through_conv2d_backward(x, **options):
    dw = torch.empty_like(weight := layer().weight.detach())
    wanted = {"out": (None, dw, None), "req": ("null", "write", "null")}
    pb.nn.functional.conv2d_backward(x, x, weight, padding=1, **wanted, **options)


PATHS = [
    through_a_layer,
    through_an_operator,
    through_a_step,
    through_torch_compile,
    through_conv2d_backward,
]


@pytest.mark.parametrize("path", PATHS)
def test_exact_reaches_every_pass(path):
    with compilations() as programs:
        path(small_integers(4, 32, 20, 20 + PATHS.index(path)), precision="exact")
    assert programs and not any("transformed" in program.explain() for program in programs)


def test_exact_adds_up_the_very_products_and_keeps_a_nan_within_its_window():
    x, weight = small_integers(4, 32, 20, 20), layer().weight.detach()
    expected = torch.conv2d(x.double(), weight.double(), padding=1).float()
    fast = pb.nn.functional.conv2d(x, weight, padding=1)
    assert 0 < (fast - expected).abs().max() <= 1e-4 * expected.abs().max()
    x[0, 0, 9, 9] = expected[0, :, 8:11, 8:11] = torch.nan
    found = pb.nn.functional.conv2d(x, weight, padding=1, precision="exact")
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("options", [{"precision": "high"}, {"tune": "yes"}])
def test_bad_options_are_refused(path, options):
    with pytest.raises(pb.ArgumentError, match=rf"{next(iter(options))}: expected .* got '"):
        path(small_integers(1, 32, 4, 4), **options)


def loss(weight, x, rows):
    return pb.ops.sum(pb.ops.tanh(pb.ops.take(x, rows) @ weight))


@pytest.mark.parametrize("winner", range(len(tuning.CANDIDATES)))
def test_whichever_candidate_wins_is_right_and_is_kept(winner, tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path))
    timed, rounds = tuning._timed, []

    def rigged(stages, plan):
        rounds.append(timed(stages, plan))
        assert all(min(seconds.values()) > 0 for seconds in rounds[-1])
        return [dict.fromkeys(seconds, i != winner) for i, seconds in enumerate(rounds[-1])]

    monkeypatch.setattr(tuning, "_timed", rigged)
    rng = np.random.default_rng(0)
    arrays = rng.normal(0, 0.1, (24, 70 + winner)), rng.standard_normal((1, 24)), np.zeros(90, int)
    tuned = pb.compile(pb.grad(loss), tune=True)
    expected = pb.compile(pb.grad(loss), "reference")(*arrays)
    np.testing.assert_allclose(tuned(*arrays), expected, rtol=1e-10)
    program = tuned.latest.dispatcher.latest_compiled()
    again = pb.compiler.driver.compile_graph(program.graph, options=program.stage.options)
    assert len(rounds) == 1 and again.explain() == program.explain()


def test_another_machine_cannot_be_tuned_for():
    other = next(name for name, known in machine.MACHINES.items() if known.mismatch)
    with pytest.raises(pb.UnsupportedError, match=f"tune=True times code for cpu:{other} here"):
        pb.compile(lambda x: x * 2, f"cpu:{other}", tune=True)(np.ones(3))
