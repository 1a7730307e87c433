"""What people write themselves. Noise that a model would draw comes with the batch instead."""

# dict(…) holds keywords here.
# ruff: noqa: C408

import math

import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.ao import quantization
from torch.ao.nn import intrinsic

from tests.zoo.problem import (
    BATCH,
    CLASSES,
    LENGTH,
    WIDTH,
    WORDS,
    Family,
    Problem,
    classes,
    classifier,
    images,
    tokens,
    unpadded,
)

BY_HAND = Family()


class Net(nn.Module):
    """Layers by name, and a forward pass that takes the net as its first argument."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def mlp(inputs, outputs, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(inputs, WIDTH), activation(), nn.Linear(WIDTH, outputs))


def itself(loss, _):
    return loss


def per_token(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


@BY_HAND
def vae():
    def forward(net, x, noise):
        mean, log_variance = net.encoder(x).chunk(2, -1)
        posterior = distributions.Normal(mean, (log_variance / 2).exp())
        likelihood = distributions.Bernoulli(logits=net.decoder(mean + posterior.scale * noise))
        divergence = distributions.kl_divergence(posterior, distributions.Normal(0.0, 1.0))
        return (divergence.sum(-1) - likelihood.log_prob(x).sum(-1)).mean()

    net = Net(forward, encoder=mlp(12, 8), decoder=mlp(4, 12))
    return Problem(net, itself, (torch.rand(BATCH, 12).round(), torch.randn(BATCH, 4), None))


@BY_HAND
def vq_vae():
    """Its codebook follows moving averages, which it keeps in buffers."""

    def forward(net, x):
        z = net.encoder(x).permute(0, 2, 3, 1)
        flat = z.reshape(-1, 4)
        chosen = F.one_hot(torch.cdist(flat, net.codes).argmin(1), 6).type_as(z)
        quantized = (chosen @ net.codes).view_as(z)
        with torch.no_grad():
            net.counts.mul_(0.9).add_(chosen.sum(0), alpha=0.1)
            net.sums.lerp_(chosen.T @ flat, 0.1)
            net.codes.copy_(net.sums / net.counts[:, None])
        decoded = net.decoder((z + (quantized - z).detach()).permute(0, 3, 1, 2))
        return F.mse_loss(decoded, x) + 0.25 * F.mse_loss(z, quantized.detach())

    codes = torch.randn(6, 4)
    buffers = dict(codes=codes, sums=codes.clone(), counts=torch.ones(6))
    layers = dict(encoder=nn.Conv2d(3, 4, 4, 2, 1), decoder=nn.ConvTranspose2d(4, 3, 4, 2, 1))
    net = Net(forward, **layers, **{name: nn.Buffer(x) for name, x in buffers.items()})
    return Problem(net, itself, (images(8), None))


@BY_HAND
def wgan_gp():
    def forward(net, real, fake, share):
        between = (share * real + (1 - share) * fake).requires_grad_(True)
        score = net.critic(between)
        (slope,) = torch.autograd.grad(score, between, torch.ones_like(score), create_graph=True)
        penalty = ((slope.flatten(1).norm(2, dim=1) - 1) ** 2).mean()
        return net.critic(fake).mean() - net.critic(real).mean() + 10 * penalty

    critic = nn.Sequential(
        nn.Conv2d(3, 4, 4, 2, 1),
        nn.InstanceNorm2d(4, affine=True),
        nn.LeakyReLU(0.2),
        nn.Conv2d(4, 1, 4),
    )
    batch = images(8), images(8), torch.rand(BATCH, 1, 1, 1), None
    return Problem(Net(forward, critic=critic), itself, batch)


@BY_HAND
def spectral_norm_gan():
    def forward(net, noise, real):
        fake = net.generator(noise).detach()
        return F.relu(1 - net.critic(real)).mean() + F.relu(1 + net.critic(fake)).mean()

    generator = nn.Sequential(nn.ConvTranspose2d(4, 3, 8), nn.BatchNorm2d(3), nn.Tanh())
    first = nn.utils.spectral_norm(nn.Conv2d(3, 4, 4, 2, 1))
    last = nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 1, 4))
    net = Net(forward, generator=generator, critic=nn.Sequential(first, nn.LeakyReLU(0.2), last))
    return Problem(net, itself, (torch.randn(BATCH, 4, 1, 1), images(8), None))


@BY_HAND
def ddpm_unet():
    def forward(net, x, time, noise):
        kept = net.kept[time].view(-1, 1, 1, 1)
        rates = torch.exp(-math.log(10000) * torch.arange(4, dtype=x.dtype) / 4)
        angles = time[:, None] * rates
        clock = net.clock(torch.cat([angles.sin(), angles.cos()], -1))
        fine = net.enter(kept.sqrt() * x + (1 - kept).sqrt() * noise) + clock[..., None, None]
        coarse = net.down(F.silu(net.norm(fine)))
        cells = coarse.flatten(2).transpose(1, 2)
        coarse = coarse + net.attention(cells, cells, cells)[0].transpose(1, 2).view_as(coarse)
        return net.leave(torch.cat([F.interpolate(coarse, scale_factor=2), fine], 1))

    net = Net(
        forward,
        kept=nn.Buffer((1 - torch.linspace(1e-4, 0.02, 100)).cumprod(0)),
        clock=mlp(8, 8, nn.SiLU),
        enter=nn.Conv2d(3, 8, 3, padding=1),
        norm=nn.GroupNorm(2, 8),
        down=nn.Conv2d(8, 8, 3, 2, 1),
        attention=nn.MultiheadAttention(8, 2, batch_first=True),
        leave=nn.Conv2d(16, 3, 3, padding=1),
    )
    noise = images(8)
    return Problem(net, F.mse_loss, (images(8), torch.randint(100, (BATCH,)), noise, noise.clone()))


@BY_HAND
def real_nvp():
    def forward(net, x):
        volume = torch.zeros(len(x), dtype=x.dtype)
        for coupling in net.couplings:
            kept, moved = x.chunk(2, 1)
            scale, shift = coupling(kept).chunk(2, 1)
            x = torch.cat([moved * scale.tanh().exp() + shift, kept], 1)
            volume += scale.tanh().sum(1)
        prior = distributions.MultivariateNormal(x.new_zeros(4), torch.eye(4, dtype=x.dtype))
        return -(prior.log_prob(x) + volume).mean()

    net = Net(forward, couplings=nn.ModuleList([mlp(2, 4), mlp(2, 4)]))
    return Problem(net, itself, (torch.randn(BATCH, 4), None))


@BY_HAND
def pinn():
    """Burgers' equation."""

    def slope(y, x):
        return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]

    def forward(net, x, t):
        x, t = x.clone().requires_grad_(), t.clone().requires_grad_()
        u = net.field(torch.cat([x, t], 1))
        u_x = slope(u, x)
        return (slope(u, t) + u * u_x - 0.01 * slope(u_x, x)).square().mean()

    net = Net(forward, field=mlp(2, 1, nn.Tanh))
    return Problem(net, itself, (torch.rand(BATCH, 1), torch.rand(BATCH, 1), None))


@BY_HAND
def fourier_neural_operator():
    def forward(net, x):
        x = net.lift(x)
        modes = torch.fft.rfft(x)[..., :3]
        mixed = torch.einsum("bim,iom->bom", modes, torch.view_as_complex(net.mixing))
        return net.project(F.gelu(x + torch.fft.irfft(mixed, n=x.shape[-1])))

    mixing = nn.Parameter(torch.randn(4, 4, 3, 2) / 4)
    net = Net(forward, lift=nn.Conv1d(1, 4, 1), mixing=mixing, project=nn.Conv1d(4, 1, 1))
    return Problem(net, F.mse_loss, (torch.randn(BATCH, 1, 8), torch.randn(BATCH, 1, 8)))


@BY_HAND
def nerf():
    def forward(net, origins, directions, depths):
        points = origins[:, None] + directions[:, None] * depths[..., None]
        waves = [f(2.0**k * points) for k in range(2) for f in (torch.sin, torch.cos)]
        raw = net.field(torch.cat(waves, -1))
        gaps = F.pad(depths.diff(), (0, 1), value=1e10)
        opacity = 1 - torch.exp(-F.relu(raw[..., 3]) * gaps)
        clear = torch.cat([torch.ones_like(opacity[:, :1]), 1 - opacity + 1e-10], -1)
        weights = opacity * torch.cumprod(clear, -1)[:, :-1]
        return (weights[..., None] * raw[..., :3].sigmoid()).sum(1)

    rays = torch.randn(BATCH, 3), torch.randn(BATCH, 3), torch.rand(BATCH, 6).cumsum(1)
    return Problem(Net(forward, field=mlp(12, 4)), F.mse_loss, (*rays, torch.rand(BATCH, 3)))


@BY_HAND
def ppo():
    def loss_fn(output, target):
        (policy, value), (action, old, advantage, returns) = output, target
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        ratio = (policy.log_prob(action) - old).exp()
        gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        return -gain + 0.5 * F.mse_loss(value, returns) - 0.01 * policy.entropy().mean()

    def forward(net, state):
        return distributions.Categorical(logits=net.actor(state)), net.critic(state).squeeze(-1)

    net = Net(forward, actor=mlp(4, CLASSES, nn.Tanh), critic=mlp(4, 1, nn.Tanh))
    target = classes(), -1 - torch.rand(BATCH), torch.randn(BATCH), torch.randn(BATCH)
    return Problem(net, loss_fn, (torch.randn(BATCH, 4), target))


@BY_HAND
def dqn():
    def forward(net, state, action, reward, following, goes_on):
        future = torch.zeros_like(reward)
        with torch.no_grad():
            future[goes_on] = net.target(following[goes_on]).max(1).values
        value = net.online(state).gather(1, action[:, None]).squeeze(1)
        return F.smooth_l1_loss(value, reward + 0.99 * future)

    net = Net(forward, online=mlp(4, CLASSES), target=mlp(4, CLASSES))
    moves = torch.randn(BATCH, 4), classes(), torch.randn(BATCH), torch.randn(BATCH, 4)
    return Problem(net, itself, (*moves, torch.tensor([True, False, True]), None))


def on_a_graph(net):
    """Only some of the nodes have labels."""

    def loss_fn(logits, target):
        labels, is_known = target
        return F.nll_loss(logits.log_softmax(1)[is_known], labels[is_known])

    target = torch.randint(CLASSES, (9,)), torch.arange(9) % 3 > 0
    return Problem(net, loss_fn, (torch.randn(9, 4), torch.randint(9, (2, 20)), target))


@BY_HAND
def gcn():
    def forward(net, x, edges):
        loops = torch.arange(x.size(0)).repeat(2, 1)
        source, sink = torch.cat([edges, loops], 1)
        scale = torch.bincount(sink, minlength=x.size(0)).to(x.dtype).pow(-0.5)
        messages = net.layer(x)[source] * (scale[source] * scale[sink])[:, None]
        return net.head(x.new_zeros(x.size(0), 8).index_add_(0, sink, messages).relu())

    return on_a_graph(Net(forward, layer=nn.Linear(4, 8), head=nn.Linear(8, CLASSES)))


@BY_HAND
def gat():
    def forward(net, x, edges):
        (source, sink), h = edges, net.layer(x)
        scores = F.leaky_relu(net.score(torch.cat([h[source], h[sink]], 1)), 0.2).squeeze(1)
        blank = x.new_zeros(x.size(0))
        top = blank.scatter_reduce(0, sink, scores.detach(), "amax", include_self=False)
        weights = (scores - top[sink]).exp()
        weights = weights / blank.scatter_add(0, sink, weights)[sink]
        return torch.zeros_like(h).index_add(0, sink, weights[:, None] * h[source])

    return on_a_graph(Net(forward, layer=nn.Linear(4, CLASSES), score=nn.Linear(2 * CLASSES, 1)))


def recurrent(forward):
    lstm = nn.LSTM(8, 4, batch_first=True, bidirectional=True)
    return Net(forward, embed=nn.Embedding(WORDS, 8, 0), lstm=lstm, head=nn.Linear(8, CLASSES))


@BY_HAND
def lstm_tagger():
    net = recurrent(lambda net, ids: net.head(net.lstm(net.embed(ids))[0]))
    return Problem(net, per_token, (tokens(4), classes(4).masked_fill(~unpadded(4), -100)))


@BY_HAND
def packed_lstm():
    def forward(net, ids, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(net.embed(ids), lengths, batch_first=True)
        _, (last, _) = net.lstm(packed)
        return net.head(torch.cat([last[0], last[1]], 1))

    return Problem(recurrent(forward), F.cross_entropy, (tokens(4), unpadded(4).sum(1), classes()))


@BY_HAND
def gru_with_attention():
    def forward(net, source, target):
        memory, (state,) = net.encoder(net.embed(source))
        logits = []
        for word in net.embed(target).unbind(1):
            weights = net.score(torch.tanh(memory + state[:, None])).softmax(1)
            state = net.decoder(torch.cat([word, (weights * memory).sum(1)], 1), state)
            logits.append(net.head(state))
        return torch.stack(logits, 1)

    net = Net(
        forward,
        embed=nn.Embedding(WORDS, 8),
        encoder=nn.GRU(8, 8, batch_first=True),
        score=nn.Linear(8, 1),
        decoder=nn.GRUCell(16, 8),
        head=nn.Linear(8, WORDS),
    )
    return Problem(net, per_token, (tokens(4), tokens(2), tokens(2)))


@BY_HAND
def crnn_with_ctc():
    def forward(net, x):
        columns = net.features(x).mean(2).permute(2, 0, 1)
        return net.head(net.gru(columns)[0]).log_softmax(2)

    def loss_fn(log_probs, target):
        labels, lengths = target
        return F.ctc_loss(log_probs, labels, torch.full_like(lengths, len(log_probs)), lengths)

    features = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
    net = Net(forward, features=features, gru=nn.GRU(4, 4), head=nn.Linear(4, CLASSES + 1))
    return Problem(net, loss_fn, (images(8), (classes(2) + 1, torch.tensor([2, 1, 2]))))


@BY_HAND
def nn_transformer():
    def forward(net, source, target):
        ahead = nn.Transformer.generate_square_subsequent_mask(target.size(1)).isinf()
        hidden = net.transformer(
            net.embed(source),
            net.embed(target),
            tgt_mask=ahead,
            src_key_padding_mask=source == 0,
            tgt_key_padding_mask=target == 0,
            memory_key_padding_mask=source == 0,
        )
        return net.head(hidden).transpose(1, 2)

    transformer = nn.Transformer(WIDTH, 2, 1, 1, 24, dropout=0.0, batch_first=True)
    embed, head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
    net = Net(forward, embed=embed, transformer=transformer, head=head)
    batch = tokens() * unpadded(), tokens(5) * unpadded(5), tokens(5) * unpadded(5)
    return Problem(net, nn.CrossEntropyLoss(ignore_index=0, label_smoothing=0.1), batch)


@BY_HAND
def gpt_with_experts():
    """Tied embeddings, causal attention, and a loop over the experts."""

    def forward(net, ids):
        x = net.embed(ids) + net.positions[: ids.size(1)]
        heads = net.qkv(net.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        rows = (x + mixed.transpose(1, 2).flatten(2)).flatten(0, 1)
        weights, chosen = net.router(rows).softmax(1).topk(2)
        y = rows.clone()
        for number, expert in enumerate(net.experts):
            row, rank = torch.where(chosen == number)
            y[row] += weights[row, rank, None] * expert(rows[row])
        return F.linear(y.view_as(x), net.embed.weight)

    net = Net(
        forward,
        embed=nn.Embedding(WORDS, 8),
        positions=nn.Parameter(torch.zeros(LENGTH, 8)),
        norm=nn.RMSNorm(8),
        qkv=nn.Linear(8, 24),
        router=nn.Linear(8, 3),
        experts=nn.ModuleList(mlp(8, 8, nn.GELU) for _ in range(3)),
    )
    return Problem(net, per_token, (tokens(), tokens()))


@BY_HAND
def dlrm():
    def forward(net, dense, indices, offsets):
        vectors = torch.stack([net.bottom(dense), *(bag(indices, offsets) for bag in net.bags)], 1)
        first, second = torch.tril_indices(3, 3, -1)
        pairs = torch.bmm(vectors, vectors.transpose(1, 2))[:, first, second]
        return net.top(torch.cat([vectors[:, 0], pairs], 1)).squeeze(1)

    bags = nn.ModuleList(nn.EmbeddingBag(WORDS, 4, mode=mode) for mode in ("sum", "mean"))
    net = Net(forward, bottom=mlp(6, 4), bags=bags, top=mlp(7, 1))
    inputs = torch.randn(BATCH, 6), torch.randint(WORDS, (8,)), torch.tensor([0, 3, 4])
    return Problem(net, F.binary_cross_entropy_with_logits, (*inputs, torch.rand(BATCH).round()))


@BY_HAND
def simclr():
    def forward(net, first, second):
        z = F.normalize(net.encoder(torch.cat([first, second])), dim=1)
        similarity = (z @ z.T / 0.5).fill_diagonal_(-math.inf)
        return F.cross_entropy(similarity, torch.arange(z.size(0)).roll(first.size(0)))

    encoder = nn.Sequential(nn.Flatten(), nn.Linear(48, 8), nn.BatchNorm1d(8), mlp(8, 4))
    return Problem(Net(forward, encoder=encoder), itself, (images(4), images(4), None))


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None


@BY_HAND
def domain_adversarial():
    def forward(net, x):
        features = net.features(x)
        return net.label(features), net.domain(ReverseGradient.apply(features, 0.3))

    net = Net(forward, features=mlp(6, 8), label=mlp(8, CLASSES), domain=mlp(8, 2))
    return Problem(
        net,
        lambda outputs, targets: sum(map(F.cross_entropy, outputs, targets)),
        (torch.randn(BATCH, 6), (classes(), classes() % 2)),
    )


@BY_HAND
def unet_3d_with_dice():
    def forward(net, x):
        fine = net.enter(x)
        return net.leave(torch.cat([net.up(F.max_pool3d(fine, 2)), fine], 1))

    def loss_fn(logits, labels):
        chances, truth = logits.softmax(1), F.one_hot(labels, CLASSES).movedim(-1, 1)
        overlap, total = (x.sum((0, 2, 3, 4)) for x in (chances * truth, chances + truth))
        return 1 - (2 * overlap / (total + 1e-5)).mean() + F.cross_entropy(logits, labels)

    enter = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.InstanceNorm3d(4), nn.PReLU())
    up, leave = nn.ConvTranspose3d(4, 4, 2, 2), nn.Conv3d(8, CLASSES, 1)
    batch = torch.randn(BATCH, 1, 4, 4, 4), classes(4, 4, 4)
    return Problem(Net(forward, enter=enter, up=up, leave=leave), loss_fn, batch)


@BY_HAND
def quantization_aware_cnn():
    def forward(net, x):
        weight = torch.fake_quantize_per_tensor_affine(net.conv.weight, 0.01, 0, -128, 127)
        x = F.conv2d(x, weight, net.conv.bias).relu()
        return net.head(torch.fake_quantize_per_tensor_affine(x, 0.02, 0, 0, 255).mean((2, 3)))

    return classifier(Net(forward, conv=nn.Conv2d(3, 4, 3), head=nn.Linear(4, CLASSES)), 8)


@BY_HAND
def cnn_with_observers():
    block = intrinsic.ConvBnReLU2d(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU())
    net = nn.Sequential(quantization.QuantStub(), block, nn.Flatten(), nn.Linear(144, CLASSES))
    net.qconfig = quantization.get_default_qat_qconfig("x86")
    return classifier(quantization.prepare_qat(net), 8)
