"""Loading checkpoints, FBTT-Embedding's too, which choose shapes and hash rows in their own way."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from pullback.ir.errors import ShapeError
from pullback.ops.row_cache import HASH_MULTIPLIER, PROBES
from pullback.ops.tensor_train import TensorTrain

Counters = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""For each entry: its row, that row's count, and its slot in the cache."""


def adapt(bag: Any, state: dict[str, torch.Tensor], prefix: str, *_: object) -> None:
    """Before a load: bring the checkpoint into the bag's form, and the bag to its free sizes."""
    cores = [state.get(f"{prefix}tt_cores.{core}") for core in range(bag.tt_ndim)]
    if bag.has_chosen_shapes and (train := _shapes_of(cores, bag.shapes)) not in (None, bag.shapes):
        bag.shapes = train
        for core, tensors in enumerate(zip(bag.tt_cores, bag.optimizer_state, strict=True)):
            for x in (x for x in tensors if x.numel()):
                x.data = x.new_zeros(train.core_shape(core))
    names = "hashtbl", "cache_freq", "cache_state"
    if bag.use_cache and all(prefix + name in state for name in names):
        owners, counts, slots = (state[prefix + name] for name in names)
        if not owners.shape == counts.shape == slots.shape or (owners >= bag.num_embeddings).any():
            raise ShapeError(
                f"{prefix}hashtbl: expected rows below {bag.num_embeddings}, and as many counts "
                "and slots as entries"
            )
        for name, x in zip(
            names, rehashed((owners, counts, slots), bag.num_embeddings), strict=True
        ):
            state[prefix + name] = x
            if x.shape != (own := getattr(bag, name)).shape:
                setattr(bag, name, x.to(own, copy=True))
    # Under EXACT_ADAGRAD it allots a sum to each element, but uses only one for each row.
    squares = state.get(key := f"{prefix}cache_optimizer_state")
    if squares is not None and squares.ndim == 2:
        state[key] = squares.flatten()[: len(squares)]


def _shapes_of(cores: list[torch.Tensor | None], train: TensorTrain) -> TensorTrain | None:
    """The shapes that these cores have, if they are of the same tables and ranks."""
    found = [core.shape for core in cores if core is not None and core.ndim == 3]
    ranks = zip(found, train.ranks, train.ranks[1:], strict=False)
    q = tuple(shape[2] // (before * after) for shape, before, after in ranks)
    other = dataclasses.replace(train, p=tuple(shape[1] for shape in found), q=q)
    is_alike = math.prod(other.p) >= train.rows and math.prod(q) == math.prod(train.q)
    fits = len(found) == len(cores) and found == list(map(other.core_shape, range(len(cores))))
    return other if is_alike and fits else None


def place_values(train: TensorTrain) -> torch.Tensor:
    """What each digit of a row's number counts for."""
    return torch.tensor([math.prod(train.p[core + 1 :]) for core in range(len(train.p))])


def empty_counters(size: int) -> Counters:
    slots = torch.full((size,), -1, dtype=torch.int32)
    return slots.long(), torch.zeros(size, dtype=torch.int64), slots


def rehashed(counters: Counters, total: int) -> Counters:
    """The same entries where a look-up finds them. The table grows until all of them fit."""
    size, (used,) = len(counters[0]), (counters[0] >= 0).nonzero(as_tuple=True)
    rows = counters[0][used]
    if size < total and bool(((used - _hash(rows)) % size < PROBES).all()):
        return counters
    while (entries := _entries(rows, size, total)) is None:
        size = min(2 * size, total)
    owners, counts, slots = (x.to(rows.device) for x in empty_counters(size))
    for new, old in zip((owners, counts, slots), counters, strict=True):
        new[entries] = old[used].to(new.dtype)
    return owners, counts, slots


def _hash(rows: torch.Tensor) -> torch.Tensor:
    return rows % 2**31 * HASH_MULTIPLIER


def _entries(rows: torch.Tensor, size: int, total: int) -> torch.Tensor | None:
    """In the order of their hashes, each row takes the first free entry from its own on."""
    if size >= total or not len(rows):
        return rows
    homes, order = (_hash(rows) % size).sort()
    rank = torch.arange(len(rows), device=rows.device)
    taken = (homes - rank).cummax(0).values + rank
    if (taken - homes).max() >= PROBES or taken[-1] >= taken[0] + size:
        return None
    return torch.empty_like(rows).index_put_((order,), taken % size)
