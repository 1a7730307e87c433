"""Complex tensors in steps, files and `torch.compile`, against eager torch."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from eager_training import Formula, Twins, assert_close, eager_step, normal, sgd, weight
from through_dynamo import compiled, fresh, slow_but  # noqa: F401
from torch import fft, nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import pullback as pb

slow = pytest.mark.slow


def waves(*shape):
    return torch.randn(shape, dtype=torch.complex128)


def uneven_loss(result, _=None):
    parts = [
        torch.stack([y.real, y.imag]) if y.is_complex() else y for y in pytree.tree_leaves(result)
    ]
    cells = torch.cat([y.flatten().double() for y in parts])
    return cells @ torch.arange(1, cells.shape[0] + 1, dtype=torch.float64).sin()


def written(z):
    y = torch.zeros_like(z)
    y[:, 1:3] = z[:, :2].conj()
    y[:, 0] = 1 - 2j
    y[:, 3].imag.copy_(z[:, 0].real)
    y[..., :2] *= z[..., 2:4]
    torch.view_as_real(y)[..., 4, 0] += 1
    return y, y.conj().imag


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z.exp()

    @staticmethod
    def backward(ctx, grad):
        return 2j * grad


def with_inner_gradient(z):
    (slope,) = torch.autograd.grad(fft.fft(z).sqrt().abs().sum(), z, create_graph=True)
    return slope


def spectrogram(z):
    x, window = z.real.flatten(1), torch.hann_window(6, dtype=torch.float64)
    spectra = torch.stft(x, 8, 2, 6, window, normalized=True, return_complex=True)
    return spectra, torch.istft(spectra * spectra.abs(), 8, 2, 6, window, length=23)


FORMULAS = {
    "arithmetic": lambda z: (z * z.flip(-1) - 2j, 1 / z, z / z.real, (1 + 1j) ** z, z**3, z**1.5),
    "parts": lambda z: (z.abs(), z.angle(), z.sgn(), torch.polar(z.real, z.imag), z.conj()),
    "at zero": lambda z: (lambda y: (y.abs(), y.angle(), y**2.0, y.sgn()))(z - z.detach()),
    "far out": lambda z: ((z * 1e200).abs() / 1e200, z * 1e200 / (z.roll(1, 1) * 1e200)),
    "functions": lambda z: (z.exp(), z.log(), z.sqrt(), z.tanh(), z.sigmoid(), z.sin(), z.log1p()),
    "products": lambda z: (z @ z.mH, torch.einsum("bij,bkj->bki", z, z), z.prod(1)),
    "convolution": lambda z: F.conv1d(z, z.sum(0).expand(2, 4, 5)[..., :3], z.sum((0, 1))[:2]),
    "masks": lambda z: (z[z.real > 0].sum(), z.masked_fill(z.imag > 0, 2j), z[:, [0, 2], 1:]),
    "writes": written,
    "casts": lambda z: (z.real.to(z.dtype) * z, z + z.real, z == z.conj(), z.real * 1j),
    "fft": lambda z: (fft.fft(z, 7, 1, "ortho"), fft.ifft2(z), fft.hfft(z), fft.fftshift(z, 1)),
    "real fft": lambda z: (fft.rfft2(z.real, (3, 40)), fft.irfft2(z), fft.ihfft(z.imag)),
    "stft": spectrogram,
    "custom backward": Doubled.apply,
    "checkpoint": lambda z: checkpoint(lambda y: fft.fft(y.exp()), z, use_reentrant=False),
    "second derivative": with_inner_gradient,
}


@pytest.mark.parametrize("name", slow_but(FORMULAS, "real fft"))
def test_values_and_gradients_in_a_step(name):
    zeros = nn.Parameter(waves(4, 5) * 0)
    model = Formula(lambda m, z: FORMULAS[name](z + m.shift), shift=zeros)
    twins = Twins(model, uneven_loss, (waves(3, 4, 5), torch.zeros(3)))
    twins.check_step(waves(4, 4, 5).conj(), torch.zeros(4))
    assert "[batch, " in twins.step.explain()


def outcome(function, z):
    leaf = z.clone().requires_grad_()
    given = leaf.clone().conj() if z.is_conj() else leaf.clone()
    results = function(given)
    uneven_loss([results, given]).backward()
    return results, given, leaf.grad


IN_ONE_GRAPH = {
    **{name: FORMULAS[name] for name in ("arithmetic", "writes", "fft", "stft", "custom backward")},
    "views": lambda z: (z.real, z.conj().imag, z.mT.conj(), z * 2),
    "views of a result": lambda z: (
        y := z.real.repeat(1, 1, 2),
        torch.view_as_complex(y[..., 2:4]),
    ),
    "in place": lambda z: (z.mul_(1j) + 1, z.conj()[..., :2].add_(2j) * 1),
}


@pytest.mark.parametrize("name", slow_but(IN_ONE_GRAPH, "views"))
def test_torch_compile(name):
    ours = compiled(IN_ONE_GRAPH[name])
    for z in waves(3, 4, 5), waves(2, 5, 4).mT.conj():
        assert_close(outcome(ours, z), outcome(IN_ONE_GRAPH[name], z))


def spectral_layer(m, x):
    modes = fft.rfft2(x)
    mixed = torch.zeros_like(modes)
    mixed[:, :, :2, :3] = torch.einsum("bixy,ioxy->boxy", modes[:, :, :2, :3], m.mixing)
    return fft.irfft2(mixed * m.turns, x.shape[-2:]) * m.gain


def neural_operator():
    model = Formula(spectral_layer, mixing=nn.Parameter(waves(2, 2, 2, 3)), gain=weight(1))
    model.register_buffer("turns", waves(4))
    return model


def fields(count):
    return normal(count, 2, 4, 6), normal(count, 2, 4, 6)


OPTIMIZERS = {
    "Adam": lambda m: torch.optim.Adam(m.parameters(), 0.1, amsgrad=True, weight_decay=0.1),
    "SGD": sgd,
    "Adagrad": lambda m: torch.optim.Adagrad(m.parameters(), initial_accumulator_value=0.5),
    "RMSprop": lambda m: torch.optim.RMSprop(m.parameters(), momentum=0.5, eps=1e-3),
}


def with_optimizer(name, **options):
    def make(model):
        optimizer = OPTIMIZERS[name](model)
        # Some of the gradient is nothing but rounding, which a small ε would blow up.
        optimizer.param_groups[0]["eps"] = 1e-3
        return optimizer

    return Twins(neural_operator(), F.mse_loss, fields(3), make, **options)


@pytest.mark.parametrize("name", slow_but(OPTIMIZERS, "Adam"))
def test_complex_weights_are_trained(name):
    twins = with_optimizer(name, clip_grad_norm=0.5)
    twins.check_step(*fields(4))
    twins.check_step(*fields(2), after=[fields(3)])


@slow
def test_a_saved_step_takes_and_gives_complex_arrays(tmp_path):
    model = Formula(lambda m, z: fft.fft(z * m.w.T), w=nn.Parameter(waves(3, 2).T))
    batch, path = (waves(4, 3, 2), normal(4)), tmp_path / "step.pbk"
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    step = pb.train_step(model, lambda z, _: (z.abs().sum(), z), optimizer, batch)
    step(*batch)
    step.save(path)
    loaded, other = pb.load(path), copy.deepcopy(model)
    assert_close(tuple(map(torch.as_tensor, loaded(*(x.numpy() for x in batch)))), step(*batch))
    other.load_state_dict(loaded.state_dict())
    assert_close(other.w, model.w)
    loaded.load_state_dict({"w": model.w.detach() * 2j})
    np.testing.assert_array_equal(loaded.state_dict()["w"], model.w.detach() * 2j)


@slow
def test_exports_have_pairs(tmp_path):
    model = Formula(lambda m, z: fft.ifft(z * m.w).abs(), w=nn.Parameter(waves(36).cfloat()))
    batch, path = (waves(3, 36).cfloat(), torch.randn(3, 36)), tmp_path / "model.onnx"
    pb.export_step(model, F.mse_loss, torch.optim.Adam(model.parameters()), batch, path)
    pb.export_gradient(model, F.mse_loss, batch, path)
    fed = {"input": torch.view_as_real(batch[0]).numpy(), "target": batch[1].numpy()}
    _, grad = onnxruntime.InferenceSession(path).run(None, fed)
    F.mse_loss(model(batch[0]), batch[1]).backward()
    np.testing.assert_allclose(grad, torch.view_as_real(model.w.grad), atol=1e-6)


@slow
def test_a_private_step_clips_each_example():
    model, (x, y) = neural_operator(), fields(4)
    eager, total = copy.deepcopy(model), 0
    for row in range(4):
        eager.zero_grad()
        F.mse_loss(eager(x[row : row + 1]), y[row : row + 1]).backward()
        nn.utils.clip_grad_norm_(eager.parameters(), 0.1)
        total += eager.mixing.grad / 4
    privacy = pb.Privacy(noise_multiplier=0, max_grad_norm=0.1, expected_batch_size=4)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    pb.train_step(model, F.mse_loss, optimizer, (x, y), privacy=privacy, target="reference")(x, y)
    torch.testing.assert_close(eager.mixing - model.mixing, total, rtol=1e-4, atol=1e-8)


@slow
def test_a_private_step_refuses_complex_outputs_that_mix_examples():
    model = Formula(lambda m, x: (x - x.mean(0)) * m.w, w=nn.Parameter(waves(3)))
    privacy = pb.Privacy(noise_multiplier=1, max_grad_norm=1, expected_batch_size=4)
    with pytest.raises(pb.PullbackError, match="example"):
        pb.train_step(model, uneven_loss, sgd(model), (normal(4, 3), normal(4)), privacy=privacy)


def test_what_leaves_a_step_is_complex_again():
    def forward(m, x):
        m.latest = z = fft.fft(x * m.w)
        m.mean.lerp_(z.detach().mean(0), 0.5)
        return z

    model = Formula(forward, w=weight(3))
    model.register_buffer("mean", waves(3))
    eager, batch = copy.deepcopy(model), (normal(4, 3), normal(4))
    step = pb.train_step(
        model, lambda z, _: (z.abs().sum(), z.conj()), sgd(model), batch, target="reference"
    )
    _, extra = step(*batch)
    expected = eager(batch[0]).detach()
    assert_close([extra, model.latest, model.mean], [expected.conj(), expected, eager.mean])


@slow
def test_complex_numbers_that_change_in_python():
    def forward(m, x):
        turns = torch.tensor(np.exp(1j * rate * np.arange(3))) + torch.tensor(rate * 1j)
        return x * m.w * rate + turns + torch.tensor(rate, dtype=torch.complex128) + rate * 2j

    model = Formula(forward, w=nn.Parameter(waves(3)))
    rate = 0.5
    twins = Twins(model, uneven_loss, (normal(2, 3), normal(2)))
    for rate in 0.1, 0.2, 0.3:  # noqa: B007
        twins.check_step(normal(2, 3), normal(2))


@slow
def test_a_part_that_is_dropped_still_decays():
    model = Formula(lambda m, x: torch.complex(m.a * x, m.b).real, a=weight(3), b=weight(3))
    Twins(model, uneven_loss, (normal(2, 3), normal(2))).check_step(normal(2, 3), normal(2))


@slow
def test_a_transform_has_a_program_for_each_length(tmp_path):
    model = Formula(lambda m, x: fft.fft(x * m.w).abs(), w=weight(1))
    twins = Twins(model, uneven_loss, (normal(2, 5), normal(2)))
    for length in 5, 6, 7:
        twins.check_step(normal(3, length), normal(3))
    with pytest.raises(pb.UnsupportedError, match="Fourier transform needs a fixed length"):
        axes = {"input": {0: "batch", 1: "length"}}
        pb.export_gradient(
            model, uneven_loss, (normal(2, 5), normal(2)), tmp_path / "m.onnx", dynamic_axes=axes
        )


@slow
def test_a_spectral_loss_takes_any_length():
    def loss(x, y):
        window = torch.hamming_window(8, dtype=x.dtype)
        a, b = (torch.stft(s, 8, window=window, return_complex=True) for s in (x, y))
        return (a.abs().log() - b.abs().log()).abs().mean() + torch.istft(
            a * b, 8, window=window
        ).square().mean()

    model = Formula(lambda m, x: x * m.w, w=weight(1))
    eager, axes = copy.deepcopy(model), {0: "batch", 1: "length"}
    step = pb.train_step(
        model,
        loss,
        sgd(model),
        (normal(2, 20), normal(2, 20)),
        dynamic_axes={"input": axes, "target": axes},
        target="reference",
    )
    batch = normal(3, 31), normal(3, 31)
    assert_close(step(*batch), eager_step(eager, loss, sgd(eager), batch))
    assert_close(model.w, eager.w)
    assert "[batch, length]" in step.explain()


@slow
@pytest.mark.parametrize("n", [1, 7])
def test_windows_and_frequencies(n):
    def tables(x):
        windows = torch.hann_window, torch.hamming_window, torch.blackman_window
        made = [
            window(n, is_periodic, dtype=x.dtype)
            for window in (*windows, torch.bartlett_window)
            for is_periodic in (True, False)
        ]
        steps = fft.fftfreq(n, 0.5, dtype=x.dtype), fft.rfftfreq(n + 1, dtype=x.dtype)
        return [x * y for y in (*made, *steps, torch.hamming_window(n, True, 0.6, dtype=x.dtype))]

    assert_close(compiled(tables)(x := normal(1)), tables(x))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda z: z.asin().real.sum(), pb.UnsupportedError, "aten.asin of complex numbers"),
        (torch.sum, pb.DTypeError, "expected a real loss, got one of torch.complex128"),
        (
            lambda z: torch.istft(z[None], 4, 4, window=normal(4) * 0).sum(),
            pb.PullbackError,
            "istft: expected windows that cover every sample",
        ),
    ],
)
def test_refusals(function, error, message):
    model, batch = Formula(lambda m, z: z * m.w, w=weight(1)), (waves(3, 4), normal(3))
    with pytest.raises(error, match=message):
        pb.train_step(model, lambda z, _: function(z), sgd(model), batch, target="reference")(
            *batch
        )
