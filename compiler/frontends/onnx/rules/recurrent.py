"""RNN, GRU and LSTM, unrolled over a sequence of fixed length."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from pullback import ops
from pullback.compiler.frontends.onnx.rules.agreement import resized, shaped
from pullback.compiler.frontends.onnx.rules.control import steps
from pullback.compiler.frontends.onnx.rules.indexing import reversed_within
from pullback.compiler.frontends.onnx.rules.table import choose, rule
from pullback.ir import Tensor
from pullback.ir.errors import UnsupportedError
from pullback.ir.graph import ancestry

if TYPE_CHECKING:
    from pullback.compiler.frontends.onnx.translate import Site

Activation: TypeAlias = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Activation] = {"relu": ops.relu, "sigmoid": ops.sigmoid, "tanh": ops.tanh}
_IS_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class _Direction:
    """What a cell needs in one direction. Weights and biases are split by gate."""

    number: int
    weights: Tensor
    biases: Tensor
    activations: Sequence[Activation]

    def recur(self, hidden: Tensor, gate: int) -> Tensor:
        return ops.linear(hidden, self.weights[gate], self.biases[gate])


# (direction, the input's share of each gate, *state) to the next state, hidden state first.
Cell: TypeAlias = Callable[..., list[Tensor]]


@rule("RNN")
def _rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    site: Site,
    **options: Any,
) -> list[Tensor]:
    def cell(own: _Direction, fed: Tensor, hidden: Tensor) -> list[Tensor]:
        return [own.activations[0](fed[0] + own.recur(hidden, 0))]

    return _unrolled(cell, ["tanh"], x, w, r, bias, lengths, [hidden], site, **options)


@rule("GRU")
def _gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    linear_before_reset: int,
    site: Site,
    **options: Any,
) -> list[Tensor]:
    def cell(own: _Direction, fed: Tensor, hidden: Tensor) -> list[Tensor]:
        gate, squash = own.activations
        keep, reset = (gate(fed[i] + own.recur(hidden, i)) for i in range(2))
        past = reset * own.recur(hidden, 2) if linear_before_reset else own.recur(reset * hidden, 2)
        return [(1 - keep) * squash(fed[2] + past) + keep * hidden]

    return _unrolled(cell, ["sigmoid", "tanh"], x, w, r, bias, lengths, [hidden], site, **options)


@rule("LSTM")
def _lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int,
    site: Site,
    **options: Any,
) -> list[Tensor]:
    def cell(own: _Direction, fed: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
        gate, squash, read = own.activations

        def opening(i: int, memory: Tensor) -> Tensor:
            total = fed[i] + own.recur(hidden, i)
            if peepholes is not None:
                total += peepholes[own.number].reshape(3, -1)[i] * memory
            return gate(total)

        write = opening(0, memory)
        keep = 1 - write if input_forget else opening(2, memory)
        memory = keep * memory + write * squash(fed[3] + own.recur(hidden, 3))
        return [opening(1, memory) * read(memory), memory]

    defaults = ["sigmoid", "tanh", "tanh"]
    return _unrolled(cell, defaults, x, w, r, bias, lengths, [hidden, memory], site, **options)


def _unrolled(
    cell: Cell,
    defaults: list[str],
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    site: Site,
    *,
    direction: str,
    activations: Sequence[str] = (),
    hidden_size: int = 0,
    layout: int = 0,
    **others: object,
) -> list[Tensor]:
    """Works on `[batch, time, …]` and `[batch, direction, …]`, which is ONNX's layout 1."""
    names = [name.lower() for name in activations] or defaults * 2
    if refused := [*others, *(name for name in names if name not in _ACTIVATIONS)]:
        raise UnsupportedError(f"with {refused[0]}")

    def swapped(y: Tensor) -> Tensor:
        return y if layout else y.transpose(1, 0, 2)

    x, width = resized(swapped(x), 2, w.shape[2]), r.shape[2]
    shape, gates = (x.shape[0], w.shape[0], width), w.shape[1] // width
    starts = [
        ops.zeros(shape, x.dtype) if s is None else shaped(swapped(s), shape) for s in initial
    ]
    biases = ops.zeros((w.shape[0], 2 * w.shape[1]), x.dtype) if bias is None else bias
    runs = []
    for number, is_backwards in enumerate(choose("direction", direction, _IS_BACKWARDS)):
        fed_bias, own_bias = biases[number].reshape(2, w.shape[1])
        own = _Direction(
            number,
            r[number].reshape(gates, width, width),
            own_bias.reshape(gates, width),
            [_ACTIVATIONS[name] for name in names[number * len(defaults) :][: len(defaults)]],
        )
        fed = ops.linear(_reversed(x, lengths) if is_backwards else x, w[number], fed_bias)
        fed = fed.reshape(x.shape[:2], gates, width).transpose(1, 2, 0, 3)
        state = [start[:, number] for start in starts]
        if site.translator.is_rehearsal:
            site.translator.foresee(
                _nodes_per_step(cell, own, fed[0], state) * len(steps(len(fed)))
            )
            history, state = ops.moveaxis(fed[:, 0], 0, 1), [fed[0, 0]] * len(state)
        else:
            history, *state = _run(cell, own, fed, state, lengths)
        runs.append([_reversed(history, lengths) if is_backwards else history, *state])
    history, *final = (ops.stack(results, -2) for results in zip(*runs, strict=True))
    return [history if layout else history.transpose(1, 2, 0, 3), *map(swapped, final)]


def _nodes_per_step(cell: Cell, own: _Direction, fed: Tensor, state: list[Tensor]) -> int:
    """Those that a second step adds. The first also builds what all steps share."""
    first = cell(own, fed, *state)
    before, after = (ancestry(y.node for y in ys) for ys in (first, cell(own, fed, *first)))
    return len(after) - len(before)


def _run(
    cell: Cell, own: _Direction, fed: Tensor, state: list[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    """Every hidden state, then the last state. Past its length a row yields zeros, and rests."""
    history = []
    for step in steps(len(fed)):
        new = cell(own, fed[step], *state)
        if lengths is None:
            history.append(new[0])
            state = new
        else:
            is_live = resized(lengths, 0, fed.shape[2])[:, None] > step
            history.append(is_live.select(new[0], 0))
            state = list(map(is_live.select, new, state))
    return [ops.stack(history, 1), *state]


def _reversed(x: Tensor, lengths: Tensor | None) -> Tensor:
    return ops.flip(x, 1) if lengths is None else reversed_within(x, lengths)
