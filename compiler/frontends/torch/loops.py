"""Recurrent layers and CTC, as operators of our own that the tracer records whole.

Even on fake tensors, torch's go through every step, and so fix the length. These only make results
of the right shapes, which autograd takes to depend on all that they should.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.utils import rnn
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from pullback.ir.errors import UnsupportedError

Tensors = Sequence[torch.Tensor]

LENGTHS: Any = WeakIdKeyDictionary()
"""Of each padded tensor that a recurrent layer gets in the place of a packed sequence."""


def has_fakes(nest: Any) -> bool:
    return any(isinstance(x, FakeTensor) for x in pytree.tree_leaves(nest))


def define(
    name: str, schema: str, real: Callable[..., Any], fake: Any = None, draws: bool = False
) -> None:
    """To torch it is a composition, so autograd needs no formula for it."""
    tags = [torch.Tag.nondeterministic_seeded] * draws
    torch.library.define(f"pullback::{name}", schema, tags=tags)
    torch.library.impl(
        f"pullback::{name}",
        "CompositeImplicitAutograd",
        lambda *arguments: (fake if fake and has_fakes(arguments) else real)(*arguments),
    )


def following(sources: Tensors, like: torch.Tensor, shape: Sequence[Any]) -> torch.Tensor:
    """A fake result. It is not linear in the sources, so its gradient follows from them too."""
    if not like.is_floating_point():
        return like.new_empty(shape)
    total = like.new_zeros(())
    for x in sources:
        total = total + x.sum().to(like) if x.requires_grad else total
    return like.new_zeros(shape) + total.exp()


def _real_layers(
    kind: str, lengths: torch.Tensor | None, x: torch.Tensor, states: Tensors, *rest: Any
) -> list[torch.Tensor]:
    x, rest = x.to(states[0]), ([weight.to(states[0]) for weight in rest[0]], *rest[1:])
    layers, (*options, batch_first) = getattr(torch, kind), rest
    if lengths is None:
        return list(layers(x, states if kind == "lstm" else states[0], *rest))
    time = x.shape[1 if batch_first else 0]
    packed = rnn.pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False)
    states = [state[:, packed.sorted_indices] for state in states]
    data, *last = layers(*packed[:2], states if kind == "lstm" else states[0], *options)
    y, _ = rnn.pad_packed_sequence(packed._replace(data=data), batch_first, 0, time)
    return [y, *(state[:, packed.unsorted_indices] for state in last)]


def _fake_layers(
    kind: str, _: object, x: torch.Tensor, states: Tensors, weights: Tensors, *options: Any
) -> list[torch.Tensor]:
    *_options, is_bidirectional, batch_first = options
    time, batch = x.shape[1::-1] if batch_first else x.shape[:2]
    torch._check(time > 0, lambda: f"{kind}: expected a sequence of at least one step")
    sources = [x, *states, *weights]
    y = following(sources, states[0], (time, batch, (1 + is_bidirectional) * states[0].shape[2]))
    last = [following(sources, state, state.shape) for state in states]
    return [y.transpose(0, 1) if batch_first else y, *last]


def _fake_ctc(scores: torch.Tensor, targets: torch.Tensor, *arguments: Any) -> torch.Tensor:
    *lengths, _blank, reduction, _zero_infinity = arguments
    counts = [x.numel() if torch.is_tensor(x) else len(x) for x in lengths]
    for count in (*counts, *targets.shape[:-1]):
        is_alike = count == (scores.shape[1] if scores.ndim == 3 else 1)
        torch._check(is_alike, lambda: "ctc_loss: expected lengths and a target for each sequence")
    return following([scores], scores, () if reduction else scores.shape[1:-1])


define(
    "recurrent",
    "(str kind, Tensor? lengths, Tensor x, Tensor[] states, Tensor[] weights, bool has_biases, "
    "int layers, float dropout, bool training, bool bidirectional, bool batch_first) -> Tensor[]",
    _real_layers,
    _fake_layers,
    draws=True,
)
for _name, _lengths in ("ctc_loss", "Tensor"), ("ctc_loss.IntList", "SymInt[]"):
    define(
        _name,
        f"(Tensor log_probs, Tensor targets, {_lengths} input_lengths, {_lengths} target_lengths, "
        "int blank, int reduction, bool zero_infinity) -> Tensor",
        torch.ctc_loss,
        _fake_ctc,
    )


def _layers(kind: str, x: torch.Tensor, state: Any, weights: Any, *options: Any) -> Any:
    if not isinstance(options[0], bool):
        raise UnsupportedError(f"cannot compile torch.{kind} of packed data; call the nn module")
    states, lengths = list(state) if kind == "lstm" else [state], LENGTHS.get(x)
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(x.device.type)
        # Without a vendor's kernel, a gated state meets no product and keeps its dtype.
        is_plain = kind == "lstm" and lengths is None and states[0].shape == states[1].shape
        if x.is_cuda or is_plain or kind.startswith("rnn"):
            states = [own.to(dtype) for own in states]
        x, weights = x.to(dtype), [weight.to(dtype) for weight in weights]
    return tuple(torch.ops.pullback.recurrent(kind, lengths, x, states, weights, *options))


def _ctc_loss(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int | str = 1,
    zero_infinity: bool = False,
) -> Any:
    if isinstance(reduction, str):
        reduction = torch.nn._reduction.get_enum(reduction)
    if torch.is_autocast_enabled(log_probs.device.type) and log_probs.itemsize == 2:
        log_probs = log_probs.float()
    operators = torch.ops.pullback.ctc_loss
    operator = operators.default if torch.is_tensor(input_lengths) else operators.IntList
    lengths = input_lengths, target_lengths
    return operator(log_probs, targets, *lengths, blank, reduction, zero_infinity)


LOOPS: dict[object, Callable[..., Any]] = {
    torch.ctc_loss: _ctc_loss,
    torch.nn.functional.ctc_loss: _ctc_loss,
    **{
        getattr(torch, kind): functools.partial(_layers, kind)
        for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    },
}
"""What a trace calls in the place of those."""
