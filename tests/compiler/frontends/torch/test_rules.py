"""Every rule's values and gradients against eager torch, at a batch size other than the traced."""

import math

import pytest
import torch
import torch.nn.functional as F
from eager_training import Formula, Twins, moved, normal, sgd, weight
from scipy import stats
from torch import nn

import pullback as pb

on_each_device = pytest.mark.usefixtures("each_device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def uneven_loss(result, _):
    """Weighs each cell differently, so that one in the wrong place shows."""
    parts = [y.flatten() for y in (result if isinstance(result, tuple | list) else [result])]
    cells = torch.cat(parts).double()
    return cells @ torch.arange(1, cells.shape[0] + 1, dtype=torch.float64).sin()


def check(function, shape=(4, 5, 6), make_input=normal):
    """Adding a parameter of zeros exposes the gradient of the input, and keeps its values."""
    model = Formula(
        lambda m, x: m.inner(x + m.shift), inner=function, shift=nn.Parameter(torch.zeros(shape))
    )
    twins = Twins(model, uneven_loss, (normal(3, *shape), torch.zeros(3)))
    twins.check_step(make_input(4, *shape), torch.zeros(4))
    assert "[batch, " in twins.step.explain()


def at_kinks(*shape):
    kinks = torch.tensor([-800, -3, -1, -0.5, 0, 0.5, 1, 2, 3, 6, 21, 800], dtype=torch.float64)
    return kinks.repeat(math.prod(shape) // len(kinks)).reshape(shape)


def with_ties(*shape):
    return torch.randint(-1, 2, shape).double()


ACTIVATIONS = {
    "relu": lambda x: (F.relu(x), F.relu6(x), F.leaky_relu(x, 0.2), F.threshold(x, 0.5, -2)),
    "hard": lambda x: (F.hardtanh(x), F.hardswish(x), F.hardsigmoid(x.detach()) * x),
    "elu": lambda x: (F.elu(x, 0.7), F.selu(x), F.celu(x, 1.5)),
    "smooth": lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mish(x)),
    "soft": lambda x: (F.softplus(x), F.softplus(x, 2, 3), F.logsigmoid(x), F.softsign(x)),
    "squash": lambda x: (x.tanh(), x.sigmoid(), F.tanhshrink(x), F.glu(x, 1), F.glu(x)),
    "clamp": lambda x: (x.clamp(-1, 2), x.clamp(min=0), x.clamp_max(1), x.clip(x[:1], x[:1] + 1)),
    "extrema": lambda x: (x.maximum(x.flip(-1)), torch.min(x, -x), x.abs(), x.clamp_min(0)),
    "prelu": nn.PReLU(4),
    "in place": lambda x: (
        F.relu(x * 1, True),
        F.relu6(x * 1, True),
        F.silu(x * 1, True),
        F.elu(x * 1, inplace=True),
        F.hardswish(x * 1, True),
        F.leaky_relu(x * 1, inplace=True),
    ),
}


@on_each_device
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_at_their_kinks(name):
    check(ACTIVATIONS[name], make_input=at_kinks)


def test_a_size_may_be_divided_by_one_that_is_negative():
    def forward(m, x):
        n = x.shape[0]
        return x @ m.w * (7 // (5 - 2 * n) + n * n % (n - 20)) / 20

    # numpy would divide rightly whatever the IR's rule.
    model, example = Formula(forward, w=weight(3, 3)), (normal(4, 3), normal(4, 3))
    twins = Twins(model, F.mse_loss, example, target="cpu")
    for size in (4, 2, 25):
        twins.check_step(normal(size, 3), normal(size, 3))


def test_hardsigmoid_has_a_slope_of_one_sixth():
    # torch's own float64 gradient uses a float32 sixth, so the formula is the oracle.
    model = Formula(lambda m, x: F.hardsigmoid(m.w * x), w=nn.Parameter(torch.ones(4).double()))
    batch = torch.tensor([[-4, -1, 2, 4.0]]).double(), torch.zeros(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=6)
    pb.train_step(model, lambda y, _: y.sum(), optimizer, batch, target="reference")(*batch)
    assert model.w.tolist() == pytest.approx([1, 2, -1, 1], abs=1e-15)


FUNCTIONS = {
    "arithmetic": lambda x: (2 - x, x / (x * x + 1), -x * 0.1, x.add(x[0], alpha=3), 1 / (x + 9)),
    "powers": lambda x: (x**2, x**3.0, x.abs() ** 1.5, 2**x, x.abs() ** x, x.square()),
    "functions": lambda x: (x.exp(), x.expm1(), x.sin(), x.cos(), x.erf(), x.sub(1, alpha=2)),
    "positive": lambda x: [
        f(x * x + 1)
        for f in (torch.log, torch.log1p, torch.log2, torch.log10, torch.sqrt, torch.rsqrt)
    ],
    "steps": lambda x: (x.floor() * x, x.ceil(), x.round(), x.sign(), (x * 9).long() // 2),
    "fused": lambda x: (x.lerp(x * x, 0.3), x.addcmul(x, x, value=2), x.addcdiv(x, x.exp())),
    "masks": lambda x: (
        torch.where((x > 0) & ~(x >= 1) | (x < -1), x, 0.5),
        x.masked_fill((x <= x[0]).logical_or(x.isnan()), 2) * (x != 0) * (x == x).double(),
    ),
    "sizes as numbers": lambda x: (x / x.shape[0], x * x.numel() ** -0.5, x * (1 / x.size(0))),
    "reshapes": lambda x: (x.view(x.size(0), -1), x.reshape(-1, 10), x.unflatten(1, (2, 2))),
    "axes": lambda x: (x.permute(0, 3, 1, 2), x.mT, x.movedim(1, -1).flatten(1), x[0, 0].t()),
    "units": lambda x: (x[:, None].squeeze(1), x[:, :1].expand(-1, 3, -1, -1), x[:, :1].squeeze()),
    "slices": lambda x: (
        x[:, 1:3],
        x[..., ::2],
        x[:, -1],
        x[:, :, -3:-1],
        x[1:],
        x[-1],
        x[:, 3:99],
    ),
    "splits": lambda x: (*x.chunk(3, 2), *x.split([1, 3], 1), *x.unbind(1), x.narrow(1, 1, 2)),
    "joins": lambda x: (
        torch.cat([x, x[:, :1] * 2], 1),
        torch.stack([x, -x], 2),
        torch.cat([x, x]),
    ),
    "copies": lambda x: (x.repeat(1, 2, 1, 2), x.roll((1, -2), (1, 3)), x.mT.contiguous().clone()),
    "shuffle": lambda x: F.pixel_shuffle(x, 2),
    "padding": lambda x: [
        F.pad(x, (1, -2, 0, 3), value=0.3),
        *(F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")),
    ],
    "new tensors": lambda x: (
        x * torch.tensor([1.0, 2, 3, 4, 5, 6]) + torch.ones_like(x) + x.new_zeros(6),
        x * torch.arange(1, 4, 0.5) * torch.full((6,), 2) + torch.arange(2, 8) + torch.ones(1),
    ),
    "sums": lambda x: (x.sum(), x.mean(), x.sum((1, 3), True), x.mean(0), x.logsumexp(-1)),
    "spreads": lambda x: (x.var(), x.var(1, unbiased=False), x.std((0, 2), keepdim=True)),
    "norms": lambda x: (x.norm(), x.norm(1, 1), x.norm(3, -1), (x * 0).norm(), F.normalize(x)),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(-1), F.softmin(x, 2)),
    "products": lambda x: (
        x @ x.mT,
        x[0, 0].mm(x[1, 0].T),
        x[:, 0].bmm(x[:, 1].mT),
        torch.addmm(x[0, 0, 0, :5], x[0, 0], x[0, 1].T, beta=2, alpha=3),
    ),
    "einsum": lambda x: torch.einsum("nchw,ndhw->ncd", x, x),
    "indexing": lambda x: (
        x[:, [2, -1, 2]],
        x[:, [0, 1], :, [3, 3]],
        x[torch.arange(x.shape[0]), x[:, :, 0, 0].argmax(1)],
        x.index_select(2, torch.tensor([4, 0, 4])),
        x.gather(1, x.argmax(1, keepdim=True)[:, :, :2]),
    ),
    "upsampling": lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, (7, 4))),
    "interpolation": lambda x: (
        F.interpolate(x, scale_factor=1.7),
        F.interpolate(x, (3, 9), mode="nearest-exact"),
        F.interpolate(x, scale_factor=(2.5, 0.7), mode="bilinear"),
        F.interpolate(x, (8, 4), mode="bicubic", align_corners=True),
        F.interpolate(x, (2, 9), mode="bilinear", antialias=True),
        F.interpolate(x, (2, 4), mode="bicubic", antialias=True),
        F.interpolate(x[:, None], (3, 7, 7), mode="trilinear"),
    ),
    "trigonometry": lambda x: (
        *(x.tan(), x.atan(), x.atan2(x.flip(1)), x.sinh(), x.cosh(), x.asinh(), x.sinc()),
        *(f(x.sin() * 0.9) for f in (torch.asin, torch.acos, torch.atanh)),
        (x * x + 2).acosh() + x.hypot(x[0]) + x.logaddexp(x[0]),
    ),
    "rounding division": lambda x: (x % 0.3, x.fmod(x[0]), x.frac(), (x * 9).long().fmod(-4)),
    "bits": lambda x: [x * ((n ^ 5) & ~n | n << 2 >> 1) for n in [(x * 9).long()]],
    "triangles": lambda x: (x.tril(), x.triu(2), x.diagonal(1, 1, 3), x[:, 0].diag_embed(-1)),
    "patches": lambda x: (
        x.unfold(2, 3, 2),
        F.fold(F.unfold(x, 3, padding=1, stride=2), (5, 6), 3, padding=1, stride=2),
        F.pixel_unshuffle(x[:, :, 1:], 2),
        F.channel_shuffle(x, 2),
    ),
    "order": lambda x: (*x.sort(1), *x.topk(2), *x.kthvalue(2, 2), x.argmin(1)),
    "running": lambda x: (x.cumsum(0), x.cumsum(2), x.cumprod(-1), x.prod(1)),
    "scattering": lambda x: (
        x.scatter(1, x.argsort(1)[:, :2], x[:, 2:]),
        x.scatter_add(-1, (x > 0).long(), x),
        x.scatter_reduce(2, (x > 0).long(), x.exp(), "amax"),
        x.index_add(1, torch.tensor([0, 0, 3, 1]), x, alpha=2),
        x.index_fill(2, torch.tensor([1, 1]), x[0, 0, 0, 0]),
        x.index_put((x > 0,), x[0, 0, 0, 0]),
        x.index_put((torch.tensor([[0], [1]]), torch.tensor([3, 3, -1])), x[0, 0], accumulate=True),
        x.masked_scatter(x > 0, x.exp()),
        F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    ),
    "average pooling": lambda x: (
        F.avg_pool2d(x, 2),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.avg_pool1d(x[:, 0], 3, 2),
        F.avg_pool3d(x[:, None], 2),
    ),
    "adaptive average pooling": lambda x: (
        *(F.adaptive_avg_pool2d(x, size) for size in (1, (5, 3), (3, 4), (7, None))),
        F.adaptive_avg_pool1d(x[:, 0], 4),
        F.adaptive_avg_pool3d(x[:, None], 2),
    ),
    "idle dropout": lambda x: (F.dropout(x, 0.0), F.dropout2d(x, 0.5, False), F.alpha_dropout(x)),
}


@on_each_device
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    check(FUNCTIONS[name])


MAXIMA = {
    "reductions": lambda x: (x.max(), x.min(), x.amax((1, 2)), x.amin(1), (x > 0).any(1)),
    "skipping NaN": lambda x: (x.fmax(x.flip(1) + 0.5), x.fmin(x.detach().flip(2).sqrt() - 0.5)),
    "with positions": lambda x: (*x.max(1), *x.min(-1, keepdim=True), x.argmax()),
    "pooling": lambda x: (
        F.max_pool2d(x, 2),
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x, (2, 3), 2, (0, 1), (2, 1), ceil_mode=True),
        F.max_pool1d(x[:, 0], 2, 1),
        F.max_pool3d(x[:, None], 2),
    ),
    "adaptive pooling": lambda x: (
        *(F.adaptive_max_pool2d(x, size) for size in (1, (3, 4))),
        F.adaptive_max_pool1d(x[:, 0], 4),
    ),
}


@on_each_device
@pytest.mark.parametrize("name", MAXIMA)
def test_maxima_break_ties_as_torch_does(name):
    check(MAXIMA[name], make_input=with_ties)


def scrambled(layer):
    """Weights of one and biases of zero would hide a mix-up."""
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


LAYERS = {
    "linear": (lambda: nn.Linear(6, 3), (4, 6)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, 2, 1, groups=2), (4, 9)),
    "conv2d": (lambda: nn.Conv2d(4, 4, (3, 2), (2, 1), 1, (1, 2), 4, False), (4, 7, 6)),
    "conv2d same": (lambda: nn.Conv2d(2, 3, 3, padding="same", dilation=2), (2, 5, 6)),
    "conv2d reflect": (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), (2, 5, 6)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2, padding=(1, 0, 1)), (2, 3, 4, 3)),
    "transposed 1d": (lambda: nn.ConvTranspose1d(2, 3, 3, 2), (2, 5)),
    "transposed 2d": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, 2, dilation=2), (4, 3, 4)),
    "transposed 3d": (lambda: nn.ConvTranspose3d(2, 1, 2, 2), (2, 2, 3, 2)),
    "batch norm 1d": (lambda: nn.BatchNorm1d(4, momentum=0.3), (4,)),
    "batch norm 2d": (lambda: nn.BatchNorm2d(4, affine=False), (4, 3, 2)),
    "batch norm eval": (lambda: nn.BatchNorm2d(4).eval(), (4, 3, 2)),
    "batch norm untracked": (lambda: nn.BatchNorm1d(4, track_running_stats=False).eval(), (4, 3)),
    "group norm": (lambda: nn.GroupNorm(2, 6), (6, 3, 2)),
    "instance norm": (lambda: nn.InstanceNorm2d(4, affine=True), (4, 3, 2)),
    "instance norm tracked": (lambda: nn.InstanceNorm1d(4, track_running_stats=True), (4, 3)),
    "lstm": (
        lambda: Formula(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(3, 2, batch_first=True)),
        (4, 3),
    ),
    "gru": (lambda: Formula(lambda m, x: m.gru(x.transpose(0, 1))[0], gru=nn.GRU(3, 2)), (2, 3)),
    "lstm cell": (lambda: nn.LSTMCell(3, 2), (3,)),
    "lstm cell without biases": (lambda: nn.LSTMCell(3, 2, bias=False), (3,)),
    "gru cell": (lambda: nn.GRUCell(3, 2), (3,)),
    "rnn cell": (lambda: nn.RNNCell(3, 2), (3,)),
    "transformer": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), (5, 4)),
    "rms norm": (lambda: nn.RMSNorm((3, 2)), (4, 3, 2)),
    "layer norm": (lambda: nn.LayerNorm((3, 2)), (4, 3, 2)),
    "pullback's conv2d": (lambda: pb.nn.Conv2d(2, 3, 3, padding=1), (2, 5, 6)),
}


@on_each_device
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    make, shape = LAYERS[name]
    check(scrambled(make()), shape)


@on_each_device
def test_an_lstm_in_float32():
    """On a CPU, torch would hand it to oneDNN."""
    model = Formula(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(3, 2, batch_first=True))
    batch = torch.randn(4, 5, 3), torch.randn(4, 5, 2)
    expected = F.mse_loss(model(batch[0]), batch[1])
    model, batch = moved(model, Twins.device), moved(batch, Twins.device)
    step = pb.train_step(model, F.mse_loss, sgd(model), batch, target="reference")
    torch.testing.assert_close(step(*batch).cpu(), expected)


@on_each_device
def test_embedding_keeps_its_padding_row_still():
    batch = torch.tensor([[0, 1, 1], [2, 1, 4]]), normal(2, 3, 2)
    Twins(scrambled(nn.Embedding(5, 2, padding_idx=1)), F.mse_loss, batch).check_step(*batch)


@on_each_device
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags(mode):
    bags = nn.EmbeddingBag(5, 2, mode=mode, padding_idx=1)
    batch = torch.tensor([0, 1, 4, 4, 2, 1, 3]), torch.tensor([0, 4, 4, 5]), normal(4, 2)
    twins = Twins(scrambled(bags), F.mse_loss, batch)
    twins.check_step(*batch)
    for offsets in ([1, 4, 4, 5], [0, 4, 3, 5], [0, 4, 4, 8]):
        with pytest.raises(IndexError, match="offsets that rise from 0"):
            twins(batch[0], torch.tensor(offsets), batch[2])


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: F.dropout(x, 0.3),
        lambda x: F.dropout2d(x.view(-1, 10, 2, 2), 0.3).mean((2, 3)),
        lambda x: F.alpha_dropout(x, 0.3, training=True),
        lambda x: F.feature_alpha_dropout(x.view(-1, 10, 2, 2), 0.3, training=True).mean((2, 3)),
        lambda x: torch.rand_like(x) + torch.randn_like(x),
        lambda x: x.clone().uniform_(2, 5) * x.clone().normal_(1, 2) + torch.normal(x, 3),
        lambda x: x.bernoulli() + x.clone().bernoulli_(0.2) + torch.randint(-2, 3, x.shape),
        lambda x: x.clone().exponential_(2),
        lambda x: (torch.randperm(x.shape[0]) - torch.arange(x.shape[0])).double(),
        lambda x: F.scaled_dot_product_attention(*[x.view(-1, 4, 1)] * 3, dropout_p=0.3),
    ],
)
def test_random_operators_have_torchs_distributions(draw):
    x = torch.rand(8000, dtype=torch.float64)
    ours = torch.compile(draw, backend="pullback", fullgraph=True, options={"target": "reference"})
    assert stats.ks_2samp(ours(x).flatten(), draw(x).flatten()).pvalue > 1e-3


@pytest.mark.parametrize("kind", [nn.Dropout2d, nn.AlphaDropout, nn.FeatureAlphaDropout])
def test_dropout_needs_no_check_at_run_time(kind):
    model, batch = nn.Sequential(nn.Conv2d(2, 2, 1), kind(0.3)), [torch.ones(4, 2, 3, 3)] * 2
    step = pb.train_step(model, F.mse_loss, sgd(model), batch, target="reference")
    assert "random(" in step.explain() and "check(" not in step.explain()


@on_each_device
def test_own_operator_keeps_its_backward_rule():
    @pb.op
    def reversed_gradient(x):
        return x * 2

    reversed_gradient.backward(lambda grad, x: -grad)
    check(lambda x: reversed_gradient(x))


def classes(count):
    return torch.tensor([2, 0, 1, 3, 1][:count])


def pixel_classes(count):
    return torch.randint(4, (count, 3))


def probabilities(count):
    return torch.rand(count, 4, dtype=torch.float64)


WEIGHTS = torch.tensor([0.5, 1, 2, 3], dtype=torch.float64)
LOSSES = {
    "classes": (F.cross_entropy, classes),
    "weights": (nn.CrossEntropyLoss(WEIGHTS, ignore_index=1), classes),
    "smoothing": (nn.CrossEntropyLoss(WEIGHTS, ignore_index=1, label_smoothing=0.2), classes),
    "summed": (nn.CrossEntropyLoss(reduction="sum", label_smoothing=0.1), classes),
    "unreduced": (lambda x, y: F.cross_entropy(x, y, reduction="none").square().sum(), classes),
    "soft targets": (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.2), probabilities),
    "pixels": (
        lambda x, y: F.cross_entropy(x[..., None] * y[:, None], y, WEIGHTS.to(x.device)),
        pixel_classes,
    ),
    "unbatched": (lambda x, y: F.cross_entropy(x[0], y[0]), classes),
    "nll": (lambda x, y: F.nll_loss(x.log_softmax(1), y, WEIGHTS.to(x), ignore_index=0), classes),
    "one hot": (lambda x, y: (x * F.one_hot(y, 4)).sum(), classes),
    "mse": (lambda x, y: F.mse_loss(x, y) + F.mse_loss(y, x, reduction="sum"), probabilities),
    "l1": (lambda x, y: F.l1_loss(x, y) + F.smooth_l1_loss(x, y, beta=0.5), probabilities),
    "huber": (nn.HuberLoss(delta=0.7), probabilities),
    "kl": (lambda x, y: F.kl_div(x.log_softmax(1), y, reduction="batchmean"), probabilities),
    "bce": (lambda x, y: F.binary_cross_entropy(x.sigmoid(), y, WEIGHTS.to(x)), probabilities),
    "bce certain": (lambda x, y: F.binary_cross_entropy(x.clamp(0, 1), y), probabilities),
    "bce logits": (nn.BCEWithLogitsLoss(WEIGHTS, pos_weight=WEIGHTS.flip(0)), probabilities),
}


@on_each_device
@pytest.mark.parametrize("name", LOSSES)
def test_losses(name):
    loss_fn, make_target = LOSSES[name]
    model = Formula(lambda m, x: x @ m.w, w=weight(3, 4))
    twins = Twins(model, loss_fn, (normal(2, 3), make_target(2)))
    twins.check_step(normal(5, 3), make_target(5))


def test_a_batch_of_ignored_classes_has_no_gradient():
    model, batch = nn.Linear(3, 4).double(), (normal(2, 3), torch.tensor([-100, -100]))
    before = model.weight.detach().clone()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    loss = pb.train_step(model, F.cross_entropy, optimizer, batch, target="reference")(*batch)
    assert loss.isnan()
    assert torch.equal(model.weight, before)
