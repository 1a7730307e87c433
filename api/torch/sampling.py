"""Poisson batches for a private step, drawn in secret."""

from __future__ import annotations

import copy
import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from pullback.compiler.training.privacy import Privacy, require_count
from pullback.draws import Draw, History, Part, Source
from pullback.ir import trees
from pullback.ir.errors import ArgumentError, UnsupportedError
from pullback.torch.accumulation import Group

_CHOOSING_OPTIONS = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "in_order")


def poisson_draw(population: range, rate: float, generator: random.Random) -> list[int]:
    """Each joins with chance `rate`. The gaps between those that do are geometric."""
    if rate == 1:
        return list(population)
    chosen: list[int] = []
    position = -1
    while True:
        position += 1 + int(math.log1p(-generator.random()) / math.log1p(-rate))
        if position >= len(population):
            return chosen
        chosen.append(population[position])


class Sampler:
    """What the passes over one step's batches have in common."""

    def __init__(self, privacy: Privacy, group: Group, history: History, source: Source) -> None:
        self.privacy, self._history, self._source = privacy, history, source
        self.rank, self.processes = (0, 1) if group is None else (group.rank(), group.size())
        self._passes = itertools.count()

    def generator(self, steps_before: int) -> random.Random:
        if (seed := self.privacy.seed) is None:
            return random.SystemRandom()
        return random.Random(f"{seed} {self.rank} {steps_before} {next(self._passes)}")

    def hand_out(self, draw: Draw, batches: Sequence[Any], sizes: Sequence[int]) -> None:
        self._source.drew(draw)
        self._history.waiting.append(draw)
        for batch, size in zip(batches, sizes, strict=False):  # An empty draw has no sizes.
            Part(draw, size).lies_in(_tensors_of(batch))


class Batches:
    """What `step.batches` returns. Each pass over it draws anew."""

    def __init__(
        self,
        sampler: Sampler,
        dataset: Any,
        steps: int,
        micro_batch_size: int | None,
        options: Mapping[str, Any],
        steps_before: int,
    ) -> None:
        if (rate := sampler.privacy.sample_rate) is None:
            raise ArgumentError("batches: expected a Privacy with a sample_rate, got None for it")
        _require_indexable(dataset)
        _require_loader_options(dataset, options)
        if micro_batch_size is not None and not require_count("micro_batch_size", micro_batch_size):
            raise ArgumentError("micro_batch_size: expected at least 1, got 0")
        self._sampler, self._dataset, self._options, self._rate = sampler, dataset, options, rate
        self._steps, self._steps_before = require_count("batches: steps", steps), steps_before
        self._most = micro_batch_size

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        sampler, generator = self._sampler, self._sampler.generator(self._steps_before)
        # Independent draws from the shards are one draw from the whole.
        shard = range(sampler.rank, len(self._dataset), sampler.processes)
        # For the workers. Under a known seed, one example would shift the others' augmentations.
        seeds = torch.Generator().manual_seed(generator.getrandbits(63))
        draws, ahead = itertools.tee(
            self._cut(poisson_draw(shard, self._rate, generator)) for _ in range(self._steps)
        )
        # No collate_fn need take an empty list: see `_emptied`.
        requests = (indices for draw in ahead for indices in draw or ([0], [0, 0]))
        options = {"generator": seeds, **self._options}
        loaded = iter(DataLoader(self._dataset, batch_sampler=requests, **options))
        for draw in draws:
            parts = [next(loaded) for _ in draw] or [_emptied(next(loaded), next(loaded))]
            sizes = list(map(len, draw))
            sampler.hand_out(Draw(self._rate, len(shard), sum(sizes)), parts, sizes)
            yield parts if self._most else parts[0]

    def _cut(self, indices: list[int]) -> list[list[int]]:
        most = self._most or max(len(indices), 1)
        return [indices[start : start + most] for start in range(0, len(indices), most)]


def _require_loader_options(dataset: Any, options: Mapping[str, Any]) -> None:
    if given := [name for name in _CHOOSING_OPTIONS if name in options]:
        raise ArgumentError(
            f"batches: expected no option that chooses the examples, got {given[0]}; "
            "the step's Privacy has their sample_rate"
        )
    try:
        loader = DataLoader(dataset, batch_sampler=[], **options)
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"batches: expected a DataLoader's options, got {', '.join(options)}: {error}"
        ) from None
    if loader.timeout and not loader.num_workers:
        raise ArgumentError("batches: expected num_workers beside a timeout, got none")


def _require_indexable(dataset: Any) -> None:
    is_columns = isinstance(dataset, tuple) and all(map(torch.is_tensor, dataset))
    is_indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if is_columns or not is_indexable or isinstance(dataset, IterableDataset | Mapping):
        raise ArgumentError(
            "batches: expected a data set with a length and an example at each index, such as "
            f"TensorDataset(x, y), got {type(dataset).__name__}"
        )
    if not len(dataset):
        raise ArgumentError("batches: expected a data set with at least one example, got none")


def _tensors_of(batch: Any) -> Iterator[torch.Tensor]:
    for leaf in trees.flatten(batch)[0]:
        if isinstance(leaf, Mapping):  # as from a tokenizer
            yield from _tensors_of(list(leaf.values()))
        elif isinstance(leaf, torch.Tensor):
            yield leaf


def _emptied(one: Any, two: Any) -> Any:
    """The batch of no examples, from those of one example and of the same one twice.

    Every length and count goes on in a line, so a constant stays, and offsets [0, 3] become [0].
    """
    if isinstance(one, torch.Tensor | np.ndarray):
        if not one.ndim:
            return _emptied_number(one, two)
        for axis, (a, b) in enumerate(zip(one.shape, two.shape, strict=True)):
            if a != b:
                return one[(*[slice(None)] * axis, slice(max(2 * a - b, 0)))]
        return one
    if isinstance(one, list | tuple):
        items = list(map(_emptied, one[: max(2 * len(one) - len(two), 0)], two))
        return type(one)(*items) if hasattr(one, "_fields") else type(one)(items)
    if isinstance(one, Number):
        return _emptied_number(one, two)
    if isinstance(one, str | bytes | None) and one == two:
        return one
    none = copy.copy(one)
    if isinstance(one, dict):
        none.update({key: _emptied(x, two[key]) for key, x in one.items()})
    elif hasattr(one, "__dict__"):
        vars(none).update(_emptied(vars(one), vars(two)))
    else:
        raise UnsupportedError(
            "batches: expected collate_fn to return tensors in tuples, lists, dicts or attributes, "
            f"so that an empty batch can be made, got {type(one).__name__}"
        )
    return none


def _emptied_number(one: Any, two: Any) -> Any:
    return one if one == two else 2 * one - two
