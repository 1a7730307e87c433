"""Operators that are scans: recurrent layers, CTC, running products and torch's own `scan`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import RULES, direct, rule, with_an_axis
from pullback.compiler.transforms.autodiff import gradients
from pullback.compiler.transforms.data_sizes import upper_bound
from pullback.compiler.transforms.padding.scope import data_of
from pullback.ir import (
    Composite,
    Size,
    Tensor,
    TensorType,
    as_tensor,
    iota,
    loops,
    placeholder,
    sizes,
)
from pullback.ir.errors import UnsupportedError
from pullback.ir.graph import ancestry, replace
from pullback.ir.types import finfo
from pullback.ops.ctc import ctc_loss, places_in_list
from pullback.ops.indexing import gather_along
from pullback.ops.loss import reduce_losses
from pullback.ops.pointwise import with_gradient_of
from pullback.ops.recurrent import check_lengths, gates, longest, recur
from pullback.ops.reduction import reverse_order
from pullback.ops.running import logcumsumexp, running_argmax


def _lstm(
    weight: Tensor, projection: Tensor | None, fed: Tensor, hidden: Tensor, memory: Tensor
) -> list[Tensor]:
    write, keep, news, read = gates(fed + ops.linear(hidden, weight), 4)
    memory = ops.sigmoid(keep) * memory + ops.sigmoid(write) * ops.tanh(news)
    hidden = ops.sigmoid(read) * ops.tanh(memory)
    return [hidden if projection is None else ops.linear(hidden, projection), memory]


def _gru(weight: Tensor, bias: Tensor | None, fed: Tensor, hidden: Tensor) -> list[Tensor]:
    given, own = gates(fed, 3), gates(ops.linear(hidden, weight, bias), 3)
    reset, keep = (ops.sigmoid(given[i] + own[i]) for i in range(2))
    news = ops.tanh(given[2] + reset * own[2])
    return [news + keep * (hidden - news)]


def _rnn(
    activation: Callable[[Tensor], Tensor], weight: Tensor, fed: Tensor, hidden: Tensor
) -> list[Tensor]:
    return [activation(fed + ops.linear(hidden, weight))]


def _cell(kind: str, weights: Sequence[Tensor], has_biases: bool) -> tuple[Any, Tensor | None]:
    """Of one layer in one direction; and the bias that joins the input's product."""
    _, own, *rest = weights
    if kind == "gru":  # Its reset gate scales the state's bias too.
        fed_bias, own_bias = rest or (None, None)
        return functools.partial(_gru, own, own_bias), fed_bias
    bias = rest[0] + rest[1] if has_biases else None
    if kind == "lstm":
        return functools.partial(_lstm, own, rest[-1] if len(rest) % 2 else None), bias
    return functools.partial(_rnn, ops.tanh if kind == "rnn_tanh" else ops.relu, own), bias


@rule("pullback::recurrent")
def _recurrent(
    key: Tensor,
    outs: object,
    kind: str,
    lengths: Tensor | None,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    is_bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    directions = [False, True] if is_bidirectional else [False]
    each = len(weights) // (layers * len(directions))
    x = x.transpose(1, 0, 2) if batch_first else x
    finals: list[list[Tensor]] = []
    for layer in range(layers):
        if layer and training and dropout:
            x = ops.dropout(x, ops.derive_key(key, layer), dropout)
        outputs = []
        for reverse in directions:
            own, start = weights[len(finals) * each :][:each], [s[len(finals)] for s in states]
            cell, bias = _cell(kind, own, has_biases)
            y, *last = recur(cell, start, x, own[0], bias, lengths, reverse)
            outputs.append(y)
            finals.append(last)
        x = ops.concat(outputs, 2) if is_bidirectional else outputs[0]
    return [x.transpose(1, 0, 2) if batch_first else x, *map(ops.stack, zip(*finals, strict=True))]


def _as_exported(kind: str, key: Tensor, outs: object, x: Tensor, state: Any, *rest: Any) -> Any:
    """A program that `torch.export` has saved holds torch's own operators."""
    return _recurrent(key, outs, kind, None, x, state if kind == "lstm" else [state], *rest)


for _kind in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    rule(f"{_kind}.input")(functools.partial(_as_exported, _kind))

direct("pullback::longest", longest)


@rule("pullback::lengths")
def _lengths(out: TensorType, lengths: Tensor, most: Size, is_sorted: bool, user: str) -> Tensor:
    lengths = check_lengths(lengths, 1, most, user)
    if not is_sorted:
        return lengths
    message = f"{user}: expected lengths that do not rise, or else enforce_sorted=False"
    before = ops.pad(lengths, [(1, -1)])
    return ops.check(lengths, (iota(lengths.shape[0]) == 0) | (lengths <= before), message)


@rule("ctc_loss.IntList pullback::ctc_loss pullback::ctc_loss.IntList")
def _ctc_loss(
    out: TensorType,
    scores: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[Size],
    target_lengths: Tensor | Sequence[Size],
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Tensor:
    scores = scores[:, None] if scores.ndim == 2 else scores
    steps, counts = map(_as_vector, (input_lengths, target_lengths))
    if targets.ndim == 1:
        targets, counts = _apart(targets, counts, target_lengths, scores.shape[0])
    losses = ctc_loss(scores, targets, steps, counts, blank, "none")
    # torch's gradient has the term exp(scores) too, which a log_softmax before it takes out again.
    # Where no alignment exists, it is NaN.
    is_live, is_void = (iota(scores.shape[0])[:, None] < steps)[..., None], losses == math.inf
    mass = ops.exp(ops.where(is_live, scores, -math.inf)).sum((0, 2))
    mass = mass if zero_infinity else mass * ops.where(is_void, math.nan, 1)
    losses = with_gradient_of(losses, losses + mass)
    losses = ops.where(is_void, 0, losses) if zero_infinity else losses
    how = ("none", "mean", "sum")[reduction]
    if how == "mean":
        losses = losses / ops.maximum(counts, 1).astype(losses.dtype)
    return reduce_losses(losses, how).reshape(out.shape)


def _as_vector(lengths: Tensor | Sequence[Size]) -> Tensor:
    if isinstance(lengths, Tensor):
        return lengths.reshape(lengths.size)
    if len(set(lengths)) == 1:
        return ops.full(len(lengths), lengths[0])
    is_fixed = all(isinstance(n, int) for n in lengths)
    return as_tensor(lengths, "int64") if is_fixed else ops.stack(lengths)  # type: ignore[arg-type]


def _apart(
    targets: Tensor, counts: Tensor, given: Tensor | Sequence[Size], time: Size
) -> list[Tensor]:
    """Targets that lie end to end, as padded rows; and their lengths there."""
    (total,) = targets.shape
    if not isinstance(given, Tensor) and all(isinstance(n, int) for n in given):
        width: Size | None = max([0, *map(int, given)])
    else:
        # No alignment exists for more labels than steps, however many more.
        width = upper_bound(sizes.minimum(total, time + 1) if isinstance(total, int) else time + 1)
    if width is None:
        raise UnsupportedError("over a number of steps that has no upper bound")
    counts = counts.astype("int64")
    rows = ops.gather(targets, places_in_list(counts, as_tensor(total), width))
    return [rows, ops.minimum(counts, width)]


@Composite
def _logcumsumexp(x: Tensor, axis: int) -> Tensor:
    return logcumsumexp(x, axis)


@_logcumsumexp.backward
def _rounded_like_torch(grad: Tensor, x: Tensor, axis: int) -> Tensor:
    """torch takes the cotangent's logarithm, which loses digits beside large x.

    That has no derivative at zero, so higher derivatives are those of the scan's own gradient.
    """

    def part(grad: Tensor) -> Tensor:
        logs = ops.where(grad > 0, ops.log(grad), as_tensor(finfo(x.dtype).min))
        later = logcumsumexp(ops.flip(logs - logcumsumexp(x, axis), axis), axis)
        return ops.exp(ops.flip(later, axis) + x)

    own = placeholder("x", x.shape, x.dtype)
    (exact,) = gradients([logcumsumexp(own, axis)], [grad], [own])
    exact = Tensor(*replace([exact.node], {own.node: x.node}))
    return with_gradient_of(part(grad) - part(-grad), exact)


direct("logcumsumexp", lambda x, dim: _logcumsumexp(with_an_axis(x), dim).reshape(x.shape))


def _running_extreme(
    order: Callable[[Tensor], Tensor], outs: Sequence[TensorType], x: Tensor, dim: int
) -> list[Tensor]:
    index = running_argmax(order(with_an_axis(x)), dim)
    return [y.reshape(x.shape) for y in (gather_along(with_an_axis(x), index, dim), index)]


rule("cummax")(functools.partial(_running_extreme, lambda x: x))
rule("cummin")(functools.partial(_running_extreme, reverse_order))

rule("pullback::turn")(lambda out, x, steps: RULES["pullback::variable"](out, x))


@rule("pullback::scan")
def _scan(
    outs: object,
    results: Sequence[Tensor],
    turns: Sequence[Tensor],
    init: Sequence[Tensor],
    xs: Sequence[Tensor],
) -> list[Tensor]:
    """The body has run once, from the `turns`, which stand for the carries and the slices."""
    nodes, marks = [y.node for y in results], {x.node for x in turns}
    for datum in set().union(*map(data_of, ancestry(nodes))):
        if not marks.isdisjoint(ancestry([datum.source])):
            raise UnsupportedError("whose body has a size or an integer that depends on its data")

    def step(carries: Sequence[Tensor], slices: Sequence[Tensor]) -> Any:
        pairs = zip(turns, (*carries, *slices), strict=True)
        ys = list(map(Tensor, replace(nodes, {old.node: new.node for old, new in pairs})))
        return ys[: len(init)], ys[len(init) :]

    finals, ys = loops.scan(step, init, xs, xs[0].shape[0])
    return [*finals, *ys]
