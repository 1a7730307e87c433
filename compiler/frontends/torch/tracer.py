"""The search for the most general trace: which lengths can vary, and under which names."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from pullback.backends.runtime import strides
from pullback.compiler.driver import collector_paused
from pullback.compiler.frontends.torch import autocast
from pullback.compiler.frontends.torch.axes import FIRST_AXES, Axes, Axis, Lengths
from pullback.compiler.frontends.torch.batches import flatten_batch, tiled
from pullback.compiler.frontends.torch.branches import Branches, Outcomes
from pullback.compiler.frontends.torch.capture import Capture, Objective, OwnError, capture
from pullback.compiler.frontends.torch.lessons import settled
from pullback.compiler.frontends.torch.metadata import layout_of
from pullback.compiler.frontends.torch.observers import make_room_in_observers
from pullback.compiler.frontends.torch.size_guards import name_lengths
from pullback.compiler.frontends.torch.stride_guard import closer_batch
from pullback.compiler.frontends.torch.trace import Trace
from pullback.compiler.jit.python.places import Place
from pullback.compiler.training.bags import NO_BAGS, Bags
from pullback.compiler.training.domain import BATCH
from pullback.compiler.training.step import per_example
from pullback.ir import named
from pullback.ir.errors import PullbackError, ShapeError, UnsupportedError


class _Guess(NamedTuple):
    lengths: Lengths
    """To trace at."""
    names: Mapping[int, str]
    """One to offer each length that is to vary, as `name_lengths` takes them."""


class Tracer:
    """Traces at any lengths, on tensors with the strides, dtypes and devices of a batch's."""

    def __init__(
        self,
        objective: Objective,
        batch: Sequence[Any],
        by_example: bool = False,
        lifted: Sequence[Place] = (),
        axes: Axes = FIRST_AXES,
        outcomes: Outcomes | None = None,
        bags: Bags = NO_BAGS,
    ) -> None:
        self.lifted, self.axes, self.outcomes, self.bags = lifted, axes, outcomes or {}, bags
        self.batch, self._form = flatten_batch(batch, may_be_empty=by_example)
        self._objective, self._by_example = objective, by_example
        self._assumes_integers = self._has_integers = False
        self._autocast = autocast.present()
        self.obstacle = "its Python loops over that axis, or calls len()"
        """Why a length could not vary."""
        self.lengths = axes.lengths(self.batch)
        with torch._C.DisableTorchFunctionSubclass():
            self.shapes = [tuple(x.shape) for x in self.batch]
            self._views = [(layout_of(x), x.new_empty(0)) for x in self.batch]
        self._like_first = [i for i, x in enumerate(self.shapes) if x[:1] == self.shapes[0][:1]]

    def most_general(self) -> Trace:
        try:
            return self._first_that_holds()
        except (UnsupportedError, ShapeError) as refusal:
            if isinstance(refusal, OwnError) or not self._has_integers:
                raise
            # Sizes that come from data, as in `split(lengths.tolist())`, get a program each.
            self._assumes_integers = True
            return self._first_that_holds()

    def _first_that_holds(self) -> Trace:
        captured = functools.cache(self.capture)
        for lengths, names in self._guesses():
            try:
                trace = self._named(captured(lengths, frozenset(names)), names)
            except PullbackError as error:
                # The model may fix a size, as `view(32, -1)` does. If not, the fault recurs.
                self.obstacle = str(error)
                continue
            try:
                if trace.suits(self.lengths):
                    return self._settled(trace)
            except ShapeError:
                # Batch norm may reject an example of one, and accept real batches.
                return self._settled(trace)
        return self._settled(self.at(self.resized(1) if self._by_example else self.lengths))

    def resized(self, examples: int, lookups: int | None = None) -> Lengths:
        """Of a batch of that many examples. Its bags keep their look-ups, unless told."""
        firsts = self.lengths[: len(self.shapes)]
        new = [self.bags.length(i, examples, lookups or n) for i, n in enumerate(firsts)]
        return (*new, *self.lengths[len(firsts) :])

    def at(self, lengths: Lengths, names: Mapping[int, str] | None = None) -> Trace:
        """Only the lengths in `names` vary."""
        return self._named(self.capture(lengths, names or ()), names or {})

    def _named(self, captured: Capture, names: Mapping[int, str]) -> Trace:
        symbols = name_lengths(self.axes.lengths(captured.batch), names, len(self.shapes))
        return Trace(self, captured, symbols, names, self._by_example)

    def _settled(self, trace: Trace) -> Trace:
        self.outcomes = trace.outcomes
        if self._by_example:
            first = self.bags.first_of_rows(len(self.shapes))
            name = self.axes.names.get((first, 0), BATCH)
            typical = {**trace.example, name: self.lengths[first]}
            trace.model = per_example(trace.model, named(name), typical, self.bags)
        return trace

    def _guesses(self) -> Iterator[_Guess]:
        """The most general come first. torch takes a size of 1 for a constant."""
        count, axes = len(self.shapes), self.axes.of(self.shapes)
        given = {i: self.axes.names[x] for i, x in enumerate(axes) if x in self.axes.names}
        inner = range(count, len(axes))
        for varying_inner in dict.fromkeys([inner, range(0)]):
            for lengths, firsts in self._first_guesses(given):
                names = {i: name for i, name in given.items() if i in firsts or i in varying_inner}
                for i in (*firsts, *varying_inner):
                    names.setdefault(i, firsts.get(i) or _unused_name(axes[i], names.values()))
                if names:
                    bumped = (max(n, 2) if i in names else n for i, n in enumerate(lengths))
                    yield _Guess(tuple(bumped), names)

    def _first_guesses(self, given: Mapping[int, str]) -> Iterator[_Guess]:
        if self._by_example:
            yield _Guess(self.resized(1), self.bags.names())
            return
        firsts = self.lengths[: len(self.shapes)]
        if len(set(firsts) - {0, 1}) > 1:
            for anchor in (len(firsts) - 1, 0):
                names = {i: "" for i in (anchor, *range(len(firsts))) if firsts[i] > 1}
                if anchor in names and BATCH not in given.values():
                    names[anchor] = BATCH
                yield _Guess(self.lengths, names)
        shared = BATCH if BATCH in given.values() else given.get(0, BATCH)
        yield _Guess(self.lengths, dict.fromkeys(self._like_first, shared))

    @collector_paused()  # Its callbacks would pass for the model's own code.
    def capture(self, lengths: Lengths, varying: Collection[int] = ()) -> Capture:
        shapes, axes = self.axes.resized(self.shapes, lengths), self.axes.of(self.shapes)
        with torch.inference_mode(False):
            batch = [
                like.new_empty_strided(shape, strides.dense_strides(shape, layout))
                for shape, (layout, like) in zip(shapes, self._views, strict=True)
            ]

        def real_batch() -> list[torch.Tensor]:
            pairs = zip(batch, self.batch, strict=True)
            return [torch.empty_like(x).copy_(tiled(given, x.shape)) for x, given in pairs]

        def trace() -> Capture:
            branches = Branches(self.outcomes, real_batch, self._assumes_integers)
            symbolic = [axes[i] for i in varying]
            try:
                with autocast.restored(self._autocast):
                    return capture(
                        self._objective, batch, self._form, symbolic, self.lifted, branches
                    )
            finally:
                self._has_integers |= branches.has_integers  # A later trace may fail sooner.

        captured = settled(self._objective, trace)
        with torch.inference_mode(False):
            closer = closer_batch(
                captured, batch, self.batch, shapes == self.shapes and not varying
            )
        if closer is not None:
            batch[:] = closer
            captured = settled(self._objective, trace)
        return settled(self._objective, trace) if make_room_in_observers(captured) else captured


def _unused_name(axis: Axis, taken: Collection[str]) -> str:
    position, number = axis
    if number and "length" not in taken:
        return "length"
    name = f"length_{position}_{number}" if number else f"length_{position}"
    return f"{name}_" if name in taken else name
