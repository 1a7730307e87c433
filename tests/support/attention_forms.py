"""Attention in many forms, in plain torch, and what a profile tells of how it ran."""

import contextlib
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from eager_training import normal
from torch import nn

from pullback.backends.cpu.profiling import profile
from pullback.ir.kernels.axes import all_axes
from pullback.ir.sizes import evaluate

HEADS, WIDTH = 4, 12


def scores(q, k):
    return q @ k.transpose(-2, -1) / math.sqrt(WIDTH)


def distances(q, k):
    return torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])


def fused(q, k, v, table, ids):
    return F.scaled_dot_product_attention(q, k, v)


def fused_causal(q, k, v, table, ids):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def fused_padded(q, k, v, table, ids):
    """The first queries of the second example see no key."""
    mask = (ids[:, None, None] > 0) & (distances(q, k) >= 0)
    return F.scaled_dot_product_attention(q, k, v, mask)


def fused_grouped(q, k, v, table, ids):
    return F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True)


def one_key_head(q, k, v, table, ids):
    s = scores(q, k[:, :1]).masked_fill(distances(q, k) < 0, -math.inf)
    return s.softmax(-1) @ v[:, :1]


def window(q, k, v, table, ids):
    return torch.where(distances(q, k).abs() <= 20, scores(q, k), -math.inf).softmax(-1) @ v


def documents(q, k, v, table, ids):
    same = ids[:, None, :, None] == ids[:, None, None, :]
    return scores(q, k).masked_fill(~same, -math.inf).softmax(-1) @ v


def finite_fills(q, k, v, table, ids):
    """A row that has only padding behind it spreads over the future too."""
    padding = (ids[:, None, None] == 0).to(q.dtype) * -1e9
    causal = torch.ones(q.shape[-2], k.shape[-2]).tril()
    return (scores(q, k).masked_fill(causal == 0, -1e9) + padding).softmax(-1) @ v


def hidden_fill(q, k, v, table, ids):
    """The same, where no proof can follow the padding's mask."""
    s = scores(q, k).masked_fill(ids[:, None, None] == 0, -1e9) * (2 + table[0, 0] ** 2)
    return s.masked_fill(distances(q, k) < 0, -1e9).softmax(-1) @ v


def capped(q, k, v, table, ids):
    s = 2 * torch.tanh(scores(q, k) / 2)
    return s.masked_fill(distances(q, k) < 0, -math.inf).softmax(-1) @ v


def alibi(q, k, v, table, ids):
    slopes = 2.0 ** -torch.arange(1, HEADS + 1, dtype=q.dtype)
    s = scores(q, k) - slopes[:, None, None] * distances(q, k)
    return s.masked_fill(distances(q, k) < 0, -math.inf).softmax(-1) @ v


def learned_bias(q, k, v, table, ids):
    return (scores(q, k) + table[:, distances(q, k).clamp(-4, 4) + 4]).softmax(-1) @ v


def learned_slopes(q, k, v, table, ids):
    s = scores(q, k) - (table[:, :1, None].square() * distances(q, k) / 99).clamp(max=1)
    return s.masked_fill(distances(q, k) < 0, -math.inf).softmax(-1) @ v


def relative_keys(q, k, v, table, ids):
    """As DeBERTa has them, with the examples and the heads on one axis."""
    shape, (q, k, v) = q.shape, (x.flatten(0, 1) for x in (q, k, v))
    at = (distances(q, k) + 4).clamp(0, 8).expand(len(q), -1, -1)
    s = (scores(q, k) + (q[..., :HEADS] @ table).gather(-1, at)).unflatten(0, shape[:2])
    s = s.masked_fill(~((ids[:, None, None] > 0) & (ids[:, None, :, None] > 0)), -1e9)
    return (s.softmax(-1).flatten(0, 1) @ v).view(shape)


def sigmoid(q, k, v, table, ids):
    return (scores(q, k) - 3).masked_fill(distances(q, k) < 0, -math.inf).sigmoid() @ v


def linear(q, k, v, table, ids):
    return (scores(q, k) * table[:, :1, None]).tril() @ v


def spelled_out(q, k, v, table, ids):
    """The maximum keeps its gradient, which must find it again to the bit."""
    s = scores(q, k).masked_fill(distances(q, k) < 0, -math.inf)
    weights = (s - s.amax(-1, keepdim=True)).exp()
    return weights @ v / weights.sum(-1, keepdim=True)


def keys_first(q, k, v, table, ids):
    weights = torch.einsum("bhsd,bhld->bhsl", k, q).softmax(-2)
    return torch.einsum("bhsl,bhsd->bhld", weights, v)


def merged_heads(q, k, v, table, ids):
    s = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2])
    s = s.masked_fill(ids[:, None, None] == 2, -math.inf).flatten(0, 1)
    return torch.bmm(s.softmax(-1), v.flatten(0, 1)).view(q.shape)


def differential(q, k, v, table, ids):
    hidden = distances(q, k) < 0
    a, b = (scores(x, k).masked_fill(hidden, -math.inf).softmax(-1) for x in (q, q.flip(-1)))
    return (a - table[0, 0] * b) @ v


def narrow_values(q, k, v, table, ids):
    s = scores(q, k).masked_fill(distances(q, k) < 0, -math.inf)
    return s.softmax(-1) @ v[..., :3] + s.logsumexp(-1, keepdim=True)


SKIPPING = [
    fused_causal,
    fused_padded,
    fused_grouped,
    one_key_head,
    window,
    documents,
    finite_fills,
    capped,
    alibi,
    sigmoid,
    linear,
    spelled_out,
    merged_heads,
    differential,
    narrow_values,
]
FORMS = [*SKIPPING, fused, hidden_fill, learned_bias, keys_first]


def inputs(length, batch=2, dtype=torch.float64):
    """q, k, v, a table of biases, and each token's document, where 0 is padding."""
    torch.manual_seed(length)
    shapes = [(batch, HEADS, length, WIDTH)] * 3 + [(HEADS, 9)]
    ids = (torch.arange(length) * 3 // length + 1).repeat(batch, 1)
    ids[1:, : length // 2] = 0
    return [*(torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes), ids]


class Layer(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.project = form, nn.Linear(5, 3 * HEADS * WIDTH)
        self.table, self.out = nn.Parameter(torch.randn(HEADS, 9)), nn.Linear(WIDTH, 2)

    def forward(self, x, ids):
        q, k, v = self.project(x).unflatten(-1, (3, HEADS, WIDTH)).permute(2, 0, 3, 1, 4)
        return self.out(self.form(q, k, v, self.table, ids).mean(1))


def batch_of(length, batch=2):
    return normal(batch, length, 5), inputs(length, batch)[-1], normal(batch, length, 2)


ANY_LENGTH = {name: {0: "batch", 1: "length"} for name in ("input_0", "input_1", "target")}


@dataclass
class Seen:
    """Of the kernels that ran."""

    largest: int = 0
    """The elements of the largest buffer."""
    skips: bool = False


@contextlib.contextmanager
def watching(**named_sizes):
    seen = Seen()
    with profile() as recorded:
        yield seen
    for kernel in (launch.kernel for launch in recorded.medians()):
        seen.skips |= any(str(axis.extent) == "%columns" for axis in all_axes(kernel))
        counts = [x.count for x in kernel.buffers if "%" not in str(x.count)]
        seen.largest = max(seen.largest, *(evaluate(x, named_sizes) for x in counts), 0)
