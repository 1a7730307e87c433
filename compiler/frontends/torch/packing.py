"""Packed sequences, whose lengths are data.

A traced `PackedSequence` is like torch's: `data` is `sorted_by_length(x)[t < length]`, whose
size comes from data. But beside it the padded tensor is kept, in the batch's own order. Recurrent
layers and `pad_packed_sequence` take that, so unless the model itself reads `data`, nothing is
sorted or packed, and each example keeps to its own row.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import rnn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakIdKeyDictionary

from pullback.compiler.frontends.torch.loops import LENGTHS, define, has_fakes
from pullback.compiler.frontends.torch.recording import patched

define(
    "lengths",
    "(Tensor lengths, SymInt most, bool is_sorted, str user) -> Tensor",
    lambda lengths, *_: lengths.clone(),
)
define("longest", "(Tensor lengths) -> Tensor", torch.max)


class _Layout(NamedTuple):
    mask: torch.Tensor
    """`[time, batch]`, with the sequences sorted. It marks the rows of `data`."""
    lengths: torch.Tensor
    """In the order that `unsorted_indices` gives."""
    unsorted_indices: torch.Tensor | None


_layouts: Any = WeakIdKeyDictionary()
"""By `batch_sizes`."""
_padded: Any = WeakIdKeyDictionary()
"""By `data`: its `_stamp`, its layout, and `[time, batch, …]` with zeros for padding."""


@contextlib.contextmanager
def tracing_packed_sequences() -> Iterator[None]:
    replacements: dict[Any, Callable[..., Any]] = {
        rnn.pack_padded_sequence: _pack,
        rnn.pad_packed_sequence: _pad,
        **{layer.forward: _forward for layer in (nn.RNN, nn.LSTM, nn.GRU)},
    }
    with contextlib.ExitStack() as stack:
        for wrapped, replacement in replacements.items():
            # Where a library has put code of its own, packed sequences are refused further down.
            function = inspect.unwrap(wrapped)
            if getattr(function, "__code__", None) and function.__module__.startswith("torch."):
                stack.enter_context(_redirected(function, replacement))
        yield


def is_bypassed(x: torch.Tensor) -> bool:
    """Whether it is `data`, past which the gradient may go."""
    return x in _padded


@contextlib.contextmanager
def _redirected(function: Any, replacement: Callable[..., Any]) -> Iterator[None]:
    """Models import these functions by name, so the code within the function is what changes."""
    original = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__
    )

    def redirect(*args: Any, _to: Any, **kwargs: Any) -> Any:
        return _to(*args, **kwargs)

    with (
        patched(function, "__kwdefaults__", {"_to": functools.partial(replacement, original)}),
        patched(function, "__code__", redirect.__code__),
    ):
        yield


def _pack(
    original: Callable[..., PackedSequence],
    input: torch.Tensor,
    lengths: Any,
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    if not has_fakes([input, lengths]):
        return original(input, lengths, batch_first, enforce_sorted)
    x = input.transpose(0, 1) if batch_first else input
    lengths = lengths.long() if torch.is_tensor(lengths) else torch.tensor(lengths).long()
    if lengths.shape != x.shape[1:2] or not lengths.is_cpu:
        raise ValueError(
            f"pack_padded_sequence: expected {x.shape[1]} lengths on the CPU, "
            f"got {list(lengths.shape)} on {lengths.device}"
        )
    user = "pack_padded_sequence"
    lengths = torch.ops.pullback.lengths(lengths, x.shape[0], enforce_sorted, user)
    x = _filled(x, lengths, 0)
    order = None if enforce_sorted else lengths.sort(descending=True)[1].to(x.device)
    inverse = None if order is None else order.argsort()
    mask = _reordered(_mask(x, lengths), order)
    counts = mask.sum(1).cpu()
    _layouts[batch_sizes := counts[counts > 0]] = layout = _Layout(mask, lengths, inverse)
    return _packed(x, layout, PackedSequence(x, batch_sizes, order, inverse))


def _pad(
    original: Callable[..., Any],
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> Any:
    if not has_fakes(tuple(sequence)):
        return original(sequence, batch_first, padding_value, total_length)
    x, (_, lengths, _) = _unpacked(sequence)
    if total_length is not None:
        user = "pad_packed_sequence with a total_length"
        lengths = torch.ops.pullback.lengths(lengths, total_length, False, user)
        x = nn.functional.pad(x, [0, 0] * (x.ndim - 1) + [0, total_length - x.shape[0]])
    x = _filled(x, lengths, padding_value)
    if total_length is None and sequence.batch_sizes in _layouts:
        longest = torch.ops.pullback.longest(lengths).item()
        torch._check(longest >= 1)
        torch._check(longest <= x.shape[0])
        x = x[:longest]
    x = x.transpose(0, 1) if batch_first else x
    return x if sequence.unsorted_indices is None else x.contiguous(), lengths.clone()


def _forward(original: Callable[..., Any], self: nn.RNNBase, input: Any, hx: Any = None) -> Any:
    if not isinstance(input, PackedSequence) or not has_fakes([*input, *self.parameters()]):
        return original(self, input, hx)
    x, layout = _unpacked(input)
    LENGTHS[x := x.transpose(0, 1) if self.batch_first else x.view_as(x)] = layout.lengths
    y, last = original(self, x, hx)
    return _packed(y.transpose(0, 1) if self.batch_first else y, layout, input), last


def _packed(x: torch.Tensor, layout: _Layout, like: PackedSequence) -> PackedSequence:
    data = _reordered(x, like.sorted_indices)[layout.mask]
    _padded[data] = _stamp(data), layout, x
    return like._replace(data=data)


def _unpacked(sequence: PackedSequence) -> tuple[torch.Tensor, _Layout]:
    data, batch_sizes, _, inverse = sequence
    layout = _layouts.get(batch_sizes)
    if layout is None or layout.unsorted_indices is not inverse:
        count = int(batch_sizes[0]) if inverse is None else inverse.shape[0]
        mask = layout.mask if layout else (torch.arange(count) < batch_sizes[:, None])
        mask = mask.to(data.device)
        layout = _Layout(mask, _reordered(mask, inverse).sum(0).cpu(), inverse)
    stamp, own, x = _padded.get(data, (None, None, None))
    if own is not layout or stamp != _stamp(data):
        x = data.new_zeros(*layout.mask.shape, *data.shape[1:]).index_put((layout.mask,), data)
        x = _reordered(x, inverse)
    return x, layout


def _stamp(data: torch.Tensor) -> tuple[int, bool]:
    """What changes if the model writes to it, or detaches it in place."""
    return data._version, data.requires_grad


def _mask(x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    return (torch.arange(x.shape[0])[:, None] < lengths).to(x.device)


def _filled(x: torch.Tensor, lengths: torch.Tensor, value: float) -> torch.Tensor:
    return x.masked_fill(~_mask(x, lengths)[(..., *[None] * (x.ndim - 2))], value)


def _reordered(x: torch.Tensor, order: torch.Tensor | None) -> torch.Tensor:
    return x if order is None else x.index_select(1, order)
