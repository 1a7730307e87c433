"""The compiled functions behind a bag. None is compiled again when the look-ups change."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

from pullback import ops
from pullback.function import JitFunction
from pullback.ir import Tensor
from pullback.nn.tensor_train.optimizers import stepped
from pullback.ops import tensor_train as tt
from pullback.ops.row_cache import count_rows
from pullback.torch.function import UpdatingFunction
from pullback.transforms import vjp

Optional: TypeAlias = Tensor | None
Function = TypeVar("Function", JitFunction, UpdatingFunction)


def _count(counters: list[Tensor], slots: Tensor, indices: Tensor, train: tt.TensorTrain) -> Any:
    rows = tt.checked_rows(train, indices)
    *counters, found = count_rows(counters[0], counters[1], slots, rows, train.rows)
    return counters, found


def _route(
    counters: list[Tensor], slots: Optional, indices: Tensor, offsets: Tensor, train: tt.TensorTrain
) -> Any:
    if slots is not None:
        counters, slots = _count(counters, slots, indices, train)
    look_ups, is_hit = tt.route(train, tt.checked_rows(train, indices), offsets, slots)
    return counters, (look_ups, is_hit.sum())


def _route_by_masks(
    counters: list[Tensor], slots: Optional, indices: Tensor, offsets: Tensor, train: tt.TensorTrain
) -> Any:
    """In one graph, whose sizes cannot depend on data, both lists have all the look-ups."""
    rows = tt.checked_rows(train, indices)
    if slots is None:
        return counters, tt.route(train, rows, offsets)[0], None
    counters, slots = _count(counters, slots, indices, train)
    look_ups, is_hit = tt.route(train, rows, offsets, slots)
    is_hit = is_hit[:, None]
    return counters, ops.where(is_hit, -1, look_ups), ops.where(is_hit, look_ups, -1)


def _route_and_pool(
    train: tt.TensorTrain,
    cores: list[Tensor],
    indices: Tensor,
    offsets: Tensor,
    weights: Optional,
    mode: str,
) -> tuple[Tensor, Tensor]:
    """Without a cache all look-ups are misses, and one call will do."""
    misses, _ = tt.route(train, tt.checked_rows(train, indices), offsets)
    return misses, tt.pool(train, cores, None, misses, None, offsets, weights, mode)


def _descend(
    state: list[list[Tensor]],
    moves: Sequence[bool],
    grad: Tensor,
    misses: Tensor,
    hits: Optional,
    offsets: Tensor,
    weights: Optional,
    settings: Tensor,
    train: tt.TensorTrain,
    mode: str,
) -> Any:
    """`state` has an entry for each core, and then with `hits` one for the cache."""

    def pooled(parameters: list[Tensor], weights: Optional) -> Tensor:
        cores, cache = parameters[: len(train.p)], None if hits is None else parameters[-1]
        return tt.pool(train, cores, cache, misses, hits, offsets, weights, mode)

    # The same rows, under the size that the offsets give them.
    grad = ops.gather(grad, ops.arange(offsets.shape[0] - 1))
    grads, by_weights = vjp(pooled, [own[0] for own in state], weights)[1](grad)
    triples = zip(state, grads, moves, strict=True)
    return [stepped(own, g, settings) if does else own for own, g, does in triples], by_weights


def _rows(cores: list[Tensor], rows: Tensor, train: tt.TensorTrain) -> Tensor:
    """Row numbers run on from one table to the next."""
    per_table = math.prod(train.p)
    return tt.tt_rows(train, cores, rows % per_table, rows // per_table)


def _compiled(kind: type[Function], function: Any, **names: str) -> Function:
    """`names` holds the name of the first axis of each argument whose length varies."""
    compiled = kind(function, dynamic_axes={key: {0: name} for key, name in names.items()})
    # The first call says little about how many look-ups, or hits, later ones have.
    compiled.typical_sizes = {"look_ups": 8192, "misses": 8192, "hits": 4096, "offsets": 512}
    return compiled


_GIVEN = {"indices": "look_ups", "offsets": "offsets"}
_ROUTED = {"misses": "misses", "hits": "hits", "offsets": "offsets", "weights": "look_ups"}

count = _compiled(UpdatingFunction, _count, indices="look_ups")
route = _compiled(UpdatingFunction, _route, **_GIVEN)
route_by_masks = _compiled(JitFunction, _route_by_masks, **_GIVEN)
pool = _compiled(JitFunction, tt.pool, **_ROUTED)
route_and_pool = _compiled(JitFunction, _route_and_pool, weights="look_ups", **_GIVEN)
descend = _compiled(UpdatingFunction, _descend, grad="bags", **_ROUTED)
rows = _compiled(JitFunction, _rows, rows="look_ups")
