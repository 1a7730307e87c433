"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from pullback import ops
from pullback.compiler.frontends.onnx.rules.agreement import resized, shaped
from pullback.compiler.frontends.onnx.rules.table import choose, rule
from pullback.ir import Tensor
from pullback.ir.errors import UnsupportedError
from pullback.ops.recurrent import check_lengths, gates, recur

Activation: TypeAlias = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Activation] = {"relu": ops.relu, "sigmoid": ops.sigmoid, "tanh": ops.tanh}
_IS_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class _Cell:
    """A layer in one direction. Its steps get the input's share of the gates, with its bias."""

    weight: Tensor
    bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[Activation]

    def rnn(self, fed: Tensor, hidden: Tensor) -> list[Tensor]:
        return [self.activations[0](fed + ops.linear(hidden, self.weight, self.bias))]

    def gru(self, fed: Tensor, hidden: Tensor, *, linear_before_reset: int = 0) -> list[Tensor]:
        (gate, squash), given, split = self.activations, gates(fed, 3), 2 * hidden.shape[1]
        if linear_before_reset:
            own = gates(ops.linear(hidden, self.weight, self.bias), 3)
        else:
            own = gates(ops.linear(hidden, self.weight[:split], self.bias[:split]), 2)
        keep, reset = (gate(given[i] + own[i]) for i in range(2))
        if linear_before_reset:
            past = reset * own[2]
        else:
            past = ops.linear(reset * hidden, self.weight[split:], self.bias[split:])
        return [(1 - keep) * squash(given[2] + past) + keep * hidden]

    def lstm(
        self, fed: Tensor, hidden: Tensor, memory: Tensor, *, input_forget: int
    ) -> list[Tensor]:
        gate, squash, read = self.activations
        sums = gates(fed + ops.linear(hidden, self.weight, self.bias), 4)

        def opening(i: int, memory: Tensor) -> Tensor:
            return gate(sums[i] if self.peepholes is None else sums[i] + self.peepholes[i] * memory)

        write = opening(0, memory)
        keep = 1 - write if input_forget else opening(2, memory)
        memory = keep * memory + write * squash(sums[3])
        return [opening(1, memory) * read(memory), memory]


# Each layer's step, its default activations, and how many tensors its state has.
_LAYERS = {
    "RNN": (_Cell.rnn, ["tanh"], 1),
    "GRU": (_Cell.gru, ["sigmoid", "tanh"], 1),
    "LSTM": (_Cell.lstm, ["sigmoid", "tanh", "tanh"], 2),
}


@rule(_LAYERS)
def _recurrent(
    layer: tuple[Callable[..., list[Tensor]], list[str], int],
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: str,
    activations: Sequence[str] = (),
    hidden_size: int = 0,
    layout: int = 0,
    **options: object,
) -> list[Tensor]:
    """Works on `[time, batch, …]` and `[direction, batch, …]`, which is ONNX's layout 0."""
    method, defaults, count = layer
    names = [name.lower() for name in activations] or defaults * 2
    known = {*_ACTIVATIONS, "linear_before_reset", "input_forget"}
    if refused := [name for name in (*options, *names) if name not in known]:
        raise UnsupportedError(f"with {refused[0]}")

    def swapped(y: Tensor) -> Tensor:
        return y.transpose(1, 0, 2) if layout else y

    x, width = resized(swapped(x), 2, w.shape[2]), r.shape[2]
    shape = w.shape[0], x.shape[1], width
    zeros = ops.zeros(shape, x.dtype)
    starts = [zeros if s is None else shaped(swapped(s), shape) for s in (hidden, memory)[:count]]
    biases = ops.zeros((w.shape[0], 2 * w.shape[1]), x.dtype) if bias is None else bias
    if lengths is not None:
        lengths = check_lengths(shaped(lengths, shape[1:2]), 0, x.shape[0], "sequence_lens")
    runs = []
    for i, is_backwards in enumerate(choose("direction", direction, _IS_BACKWARDS)):
        fed_bias, own_bias = biases[i].reshape(2, w.shape[1])
        cell = _Cell(
            r[i],
            own_bias,
            None if peepholes is None else peepholes[i].reshape(3, width),
            [_ACTIVATIONS[name] for name in names[i * len(defaults) :][: len(defaults)]],
        )
        step, state = partial(method, cell, **options), [start[i] for start in starts]
        runs.append(recur(step, state, x, w[i], fed_bias, lengths, is_backwards))
    history, *final = (ops.stack(results, -3) for results in zip(*runs, strict=True))
    if lengths is not None:
        # In onnxruntime, an empty sequence does not hand on its first state.
        final = [ops.where(lengths[:, None] > 0, y, 0) for y in final]
    return [history.transpose(2, 0, 1, 3) if layout else history, *map(swapped, final)]
