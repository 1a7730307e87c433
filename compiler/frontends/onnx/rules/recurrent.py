"""RNN, GRU and LSTM, unrolled over a sequence of fixed length."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from pullback import ops
from pullback.compiler.frontends.onnx.rules.agreement import resized, shaped
from pullback.compiler.frontends.onnx.rules.control import steps
from pullback.compiler.frontends.onnx.rules.indexing import reversed_within
from pullback.compiler.frontends.onnx.rules.site import Site
from pullback.compiler.frontends.onnx.rules.table import choose, rule
from pullback.ir import Tensor, limits
from pullback.ir.errors import UnsupportedError
from pullback.ir.graph import ancestry

Activation: TypeAlias = Callable[[Tensor], Tensor]
Step: TypeAlias = Callable[..., list[Tensor]]
"""From the input's share of each gate and the state to the next state, hidden state first."""

_ACTIVATIONS: dict[str, Activation] = {"relu": ops.relu, "sigmoid": ops.sigmoid, "tanh": ops.tanh}
_IS_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class _Cell:
    """A layer in one direction. Its tensors are split by gate."""

    weights: Tensor
    biases: Tensor
    peepholes: Tensor | None
    activations: Sequence[Activation]

    def recur(self, hidden: Tensor, gate: int) -> Tensor:
        return ops.linear(hidden, self.weights[gate], self.biases[gate])

    def rnn(self, fed: Tensor, hidden: Tensor) -> list[Tensor]:
        return [self.activations[0](fed[0] + self.recur(hidden, 0))]

    def gru(self, fed: Tensor, hidden: Tensor, *, linear_before_reset: int = 0) -> list[Tensor]:
        gate, squash = self.activations
        keep, reset = (gate(fed[i] + self.recur(hidden, i)) for i in range(2))
        past = (
            reset * self.recur(hidden, 2) if linear_before_reset else self.recur(reset * hidden, 2)
        )
        return [(1 - keep) * squash(fed[2] + past) + keep * hidden]

    def lstm(
        self, fed: Tensor, hidden: Tensor, memory: Tensor, *, input_forget: int
    ) -> list[Tensor]:
        gate, squash, read = self.activations

        def opening(i: int, memory: Tensor) -> Tensor:
            total = fed[i] + self.recur(hidden, i)
            return gate(total if self.peepholes is None else total + self.peepholes[i] * memory)

        write = opening(0, memory)
        keep = 1 - write if input_forget else opening(2, memory)
        memory = keep * memory + write * squash(fed[3] + self.recur(hidden, 3))
        return [opening(1, memory) * read(memory), memory]


# Each layer's step, its default activations, and how many tensors its state has.
_LAYERS = {
    "RNN": (_Cell.rnn, ["tanh"], 1),
    "GRU": (_Cell.gru, ["sigmoid", "tanh"], 1),
    "LSTM": (_Cell.lstm, ["sigmoid", "tanh", "tanh"], 2),
}


@rule(_LAYERS)
def _recurrent(
    layer: tuple[Step, list[str], int],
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
    site: Site,
    **options: object,
) -> list[Tensor]:
    """Works on `[batch, time, …]` and `[batch, direction, …]`, which is ONNX's layout 1."""
    method, defaults, count = layer
    names = [name.lower() for name in activations] or defaults * 2
    known = {*_ACTIVATIONS, "linear_before_reset", "input_forget"}
    if refused := [name for name in (*options, *names) if name not in known]:
        raise UnsupportedError(f"with {refused[0]}")

    def swapped(y: Tensor) -> Tensor:
        return y if layout else y.transpose(1, 0, 2)

    def backwards(y: Tensor) -> Tensor:
        return ops.flip(y, 1) if lengths is None else reversed_within(y, lengths)

    x, width = resized(swapped(x), 2, w.shape[2]), r.shape[2]
    shape, gates = (x.shape[0], w.shape[0], width), w.shape[1] // width
    zeros = ops.zeros(shape, x.dtype)
    starts = [zeros if s is None else shaped(swapped(s), shape) for s in (hidden, memory)[:count]]
    biases = ops.zeros((w.shape[0], 2 * w.shape[1]), x.dtype) if bias is None else bias
    runs = []
    for i, is_backwards in enumerate(choose("direction", direction, _IS_BACKWARDS)):
        fed_bias, own_bias = biases[i].reshape(2, w.shape[1])
        cell = _Cell(
            r[i].reshape(gates, width, width),
            own_bias.reshape(gates, width),
            None if peepholes is None else peepholes[i].reshape(3, width),
            [_ACTIVATIONS[name] for name in names[i * len(defaults) :][: len(defaults)]],
        )
        fed = ops.linear(backwards(x) if is_backwards else x, w[i], fed_bias)
        fed = fed.reshape(x.shape[:2], gates, width).transpose(1, 2, 0, 3)
        step, state = partial(method, cell, **options), [start[:, i] for start in starts]
        if site.shared.foreseen is None:
            history, *state = _run(step, fed, state, lengths)
        else:
            site.shared.foreseen += _nodes_per_step(step, fed[0], state) * len(steps(len(fed)))
            limits.NODES.require(site.shared.foreseen, "the model's recurrent layers, unrolled")
            history, state = ops.moveaxis(fed[:, 0], 0, 1), [fed[0, 0]] * count
        runs.append([backwards(history) if is_backwards else history, *state])
    history, *final = (ops.stack(results, -2) for results in zip(*runs, strict=True))
    return [history if layout else history.transpose(1, 2, 0, 3), *map(swapped, final)]


def _nodes_per_step(step: Step, fed: Tensor, state: list[Tensor]) -> int:
    """Those that a second step adds. The first also builds what all steps share."""
    first = step(fed, *state)
    before, after = (ancestry(y.node for y in ys) for ys in (first, step(fed, *first)))
    return len(after) - len(before)


def _run(step: Step, fed: Tensor, state: list[Tensor], lengths: Tensor | None) -> list[Tensor]:
    """Every hidden state, then the last state. Past its length a row yields zeros, and rests."""
    history = []
    for time in steps(len(fed)):
        new = step(fed[time], *state)
        if lengths is None:
            history.append(new[0])
            state = new
        else:
            is_live = resized(lengths, 0, fed.shape[2])[:, None] > time
            history.append(is_live.select(new[0], 0))
            state = list(map(is_live.select, new, state))
    return [ops.stack(history, 1), *state]
