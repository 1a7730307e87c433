"""The layers. They hold the state; `calls` has the compiled work."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import nn
from torch.autograd.function import once_differentiable

from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.ir import Tensor
from pullback.ir.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from pullback.nn.tensor_train import calls, checkpoints, initializers, shapes
from pullback.nn.tensor_train.optimizers import ADAGRAD_TYPES, SGD_TYPES, OptimType, stepped
from pullback.torch import half_precision
from pullback.torch.stateful import SelfUpdating, is_one_graph


class TableBatchedTTEmbeddingBag(SelfUpdating):
    """Bags from `num_tables` tensor-train tables of one shape. See docs/embeddings.md."""

    hashtbl: torch.Tensor
    cache_freq: torch.Tensor
    cache_state: torch.Tensor
    cache_optimizer_state: torch.Tensor | None
    cache_weight: nn.Parameter | None
    settings: torch.Tensor
    """(learning rate, eps), as a tensor, so that compiled code reads it at each call."""

    def __init__(
        self,
        num_tables: int,
        num_embeddings: int,
        embedding_dim: int,
        tt_ranks: Sequence[int],
        tt_p_shapes: Sequence[int] | None = None,
        tt_q_shapes: Sequence[int] | None = None,
        optimizer: OptimType = OptimType.SGD,
        learning_rate: float = 0.1,
        eps: float = 1e-10,
        sparse: bool = True,
        use_cache: bool = False,
        cache_size: int = 0,
        hashtbl_size: int = 0,
        weight_dist: str = "approx-normal",
        enforce_embedding_dim: bool = False,
        *,
        mode: str = "sum",
    ) -> None:
        super().__init__()
        self.shapes = train = shapes.tensor_train(
            num_tables, num_embeddings, embedding_dim, tt_ranks, tt_p_shapes, tt_q_shapes
        )
        self.has_chosen_shapes = tt_p_shapes is None or tt_q_shapes is None
        if optimizer not in (*SGD_TYPES, *ADAGRAD_TYPES):
            expected = ", ".join(f"OptimType.{kind.name}" for kind in (*SGD_TYPES, *ADAGRAD_TYPES))
            raise UnsupportedError(
                f"optimizer: expected one of {expected}; got {optimizer!r}. "
                "For any other, pass sparse=False and use torch.optim"
            )
        if mode not in ("sum", "mean"):
            raise ArgumentError(f"mode: expected 'sum' or 'mean', got {mode!r}")
        if use_cache and num_tables != 1:
            raise ArgumentError(f"use_cache: expected one table, got {num_tables}")
        self.num_tables, self.num_embeddings = train.tables, train.rows
        self.embedding_dim = math.prod(train.q)
        self.optimizer, self.sparse, self.use_cache = optimizer, sparse, use_cache
        self.mode, self.weight_dist = mode, weight_dist
        settings = torch.tensor([learning_rate, eps], dtype=torch.float64)
        self.register_buffer("settings", settings, persistent=False)
        self.register_buffer("L", checkpoints.place_values(train))
        self.tt_cores, self.optimizer_state = nn.ParameterList(), _Buffers()
        for core in range(len(train.p)):
            self.tt_cores.append(nn.Parameter(initializers.random_core(weight_dist, train, core)))
            squares = torch.zeros(train.core_shape(core) if optimizer in ADAGRAD_TYPES else 0)
            self.optimizer_state.register_buffer(f"optimizer_state{core}", squares)
        self._add_cache(cache_size, hashtbl_size)
        self.register_load_state_dict_pre_hook(checkpoints.adapt)  # type: ignore[no-untyped-call]

    def _add_cache(self, slots: int, entries: int) -> None:
        slots = slots if slots > 0 else max(self.num_embeddings // 10, 1)
        entries = entries if entries > 0 else max(self.num_embeddings, slots)
        if self.use_cache and entries < slots:
            raise ArgumentError(
                f"hashtbl_size: expected at least cache_size={slots}, got {entries}"
            )
        owners, counts, state = checkpoints.empty_counters(entries if self.use_cache else 0)
        self.register_buffer("hashtbl", owners)
        self.register_buffer("cache_freq", counts if self.use_cache else None)
        self.register_buffer("cache_state", state)
        rows = nn.Parameter(torch.zeros(slots, self.embedding_dim)) if self.use_cache else None
        self.register_parameter("cache_weight", rows)
        has_squares = self.use_cache and self.sparse and self.optimizer in ADAGRAD_TYPES
        self.register_buffer("cache_optimizer_state", torch.zeros(slots) if has_squares else None)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """`half()` spares the optimizer, whose eps and squares would round to zero."""
        spared = [self.settings, self.cache_optimizer_state, *self.optimizer_state]

        def convert(x: torch.Tensor) -> torch.Tensor:
            new = fn(x)
            is_spared = half_precision.are_among([new]) and any(x is other for other in spared)
            return x.to(new.device) if is_spared else new

        return super()._apply(convert, recurse)  # type: ignore[no-untyped-call]

    tt_ndim = property(lambda self: len(self.shapes.p))
    tt_p_shapes = property(lambda self: list(self.shapes.p))
    tt_q_shapes = property(lambda self: list(self.shapes.q))
    tt_ranks = property(lambda self: list(self.shapes.ranks))
    eps = property(lambda self: self.settings[1].item(), lambda self, x: self.settings[1].fill_(x))
    warmup = property(lambda self: not (self.cache_state >= 0).any())

    @property
    def learning_rate(self) -> float:
        return self.settings[0].item()

    @learning_rate.setter
    def learning_rate(self, lr: float) -> None:
        self.settings[0] = lr

    def set_learning_rate(self, lr: float) -> None:
        self.learning_rate = lr

    def get_params(self) -> list[nn.Parameter]:
        cache = self.cache_weight
        return self._cores() if cache is None else [*self._cores(), cache]

    def _cores(self) -> list[nn.Parameter]:
        """Iterating over a `ParameterList` takes ten times as long."""
        cores = self.tt_cores
        return [getattr(cores, str(position)) for position in range(len(self.shapes.p))]

    @torch.no_grad()
    def reset_parameters(self, weight_dist: str | None = None) -> None:
        """New random cores. What the optimizer and the cache knew of the old ones goes."""
        for position, core in enumerate(self.tt_cores):
            core.copy_(
                initializers.random_core(weight_dist or self.weight_dist, self.shapes, position)
            )
        for squares in self.optimizer_state:
            squares.zero_()
        self.reset_cache()

    def full_weight(self) -> torch.Tensor:
        """The whole table as look-ups see it, `[∏p, D]`; or with several, `[T, ∏p, D]`."""
        rows = self._rows(torch.arange(self.num_tables * math.prod(self.shapes.p)))
        if self.cache_weight is not None and (is_cached := self.cache_state >= 0).any():
            cached = self.cache_weight[self.cache_state[is_cached]]
            rows = rows.index_put((self.hashtbl[is_cached],), cached)
        return rows if self.num_tables == 1 else rows.view(self.num_tables, -1, rows.shape[1])

    def _rows(self, rows: torch.Tensor) -> torch.Tensor:
        cores = self._cores()
        found: torch.Tensor = calls.rows(cores, rows.to(cores[0].device), self.shapes)
        return found

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update_cache(self, indices: torch.Tensor) -> None:
        """Count these look-ups, as the forward pass does."""
        if self.use_cache:
            rows = _integers("indices", indices).flatten()
            calls.count(self._counters(), self.cache_state, rows, self.shapes)

    def _counters(self) -> list[torch.Tensor]:
        return [self.hashtbl, self.cache_freq] if self.use_cache else []

    @torch.no_grad()
    def cache_populate(self, *, evict: bool = False) -> None:
        """Give the free slots to the most frequent rows, which changes no result.

        With `evict`, those also displace rarer rows, whose training in the cache is lost.
        """
        if self.cache_weight is None:
            return
        (counted,) = ((self.cache_freq > 0) | (self.cache_state >= 0)).nonzero(as_tuple=True)
        merit, is_cached = 2 * self.cache_freq[counted], self.cache_state[counted] >= 0
        # Among equally frequent rows, a cached one stays even under `evict`.
        merit[is_cached] = merit[is_cached] + 1 if evict else torch.iinfo(merit.dtype).max
        chosen = counted[merit.sort(descending=True, stable=True).indices[: len(self.cache_weight)]]
        slots = self.cache_state[chosen].long()
        is_new = slots < 0
        is_free = torch.ones_like(self.cache_weight[:, 0], dtype=torch.bool)
        is_free[slots[~is_new]] = False
        slots[is_new] = fresh = is_free.nonzero()[: int(is_new.sum()), 0]
        rows = self._rows(self.hashtbl[chosen[is_new]])
        with Uninterrupted():
            self.cache_weight[fresh] = rows
            if self.cache_optimizer_state is not None:
                self.cache_optimizer_state[fresh] = 0
            self.cache_state.fill_(-1)[chosen] = slots.int()
            if len(self.hashtbl) < self.num_embeddings:
                # Make room for the rows that become frequent later.
                self.hashtbl[self.cache_state < 0] = -1
                self.cache_freq[self.cache_state < 0] = 0

    def reset_cache(self) -> None:
        """Forget the counts, and the cached rows with their training."""
        if self.use_cache:
            with Uninterrupted():
                self.hashtbl.fill_(-1)
                self.cache_freq.zero_()
                self.cache_state.fill_(-1)

    def forward(
        self,
        indices: torch.Tensor,
        offsets: torch.Tensor | None = None,
        warmup: bool = True,
        *,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`[T, B, D]`, or from a `TTEmbeddingBag` `[B, D]`.

        There are T·B + 1 offsets, or none if each row of `indices` is one bag. `warmup` is ignored,
        as it is in FBTT-Embedding.
        """
        look_up = self._in_one_graph if is_one_graph() else self._eagerly
        return self._by_table(look_up(*self._flattened(indices, offsets, per_sample_weights)))

    def _by_table(self, sums: torch.Tensor) -> torch.Tensor:
        return sums.view(self.num_tables, sums.shape[0] // self.num_tables, self.embedding_dim)

    def _flattened(
        self, indices: torch.Tensor, offsets: torch.Tensor | None, weights: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        indices = _integers("indices", indices)
        if weights is not None:
            dtype = self.tt_cores[0].dtype
            if weights.shape != indices.shape or weights.dtype != dtype:
                raise (DTypeError if weights.shape == indices.shape else ShapeError)(
                    f"per_sample_weights: expected {dtype}{list(indices.shape)}, "
                    f"got {weights.dtype}{list(weights.shape)}"
                )
            weights = weights.flatten()
        if offsets is None and indices.ndim == 2:
            offsets = torch.arange(indices.shape[0] + 1, device=indices.device) * indices.shape[1]
        elif offsets is None or indices.ndim != 1:
            raise ShapeError(
                "expected indices [look-ups] with offsets, or [bags, length] without, "
                f"got {list(indices.shape)} {'without' if offsets is None else 'with'}"
            )
        offsets = _integers("offsets", offsets)
        if offsets.ndim != 1 or offsets.shape[0] < 1 or (offsets.shape[0] - 1) % self.num_tables:
            raise ShapeError(
                f"offsets: expected {self.num_tables}·B + 1 of them, the last one included, "
                f"got shape {list(offsets.shape)}"
            )
        return indices if indices.ndim == 1 else indices.flatten(), offsets, weights

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _eagerly(
        self, indices: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor | None
    ) -> Any:
        parameters = self.updated_parameters() if torch.is_grad_enabled() else ()
        if any(parameter.requires_grad for parameter in parameters):
            return _UpdatingInBackward.apply(self, indices, offsets, weights, *parameters)
        return self.pooled(*self.routed(indices, offsets), offsets, weights)

    def routed(self, indices: torch.Tensor, offsets: torch.Tensor) -> tuple[Any, Any]:
        """The misses, and the hits if any. It is a call of its own, so the cores see no hits."""
        slots = self.cache_state if self.use_cache else None
        look_ups, hit_count = calls.route(self._counters(), slots, indices, offsets, self.shapes)
        count = int(hit_count)
        return (look_ups[:-count], look_ups[-count:]) if count else (look_ups, None)

    def pooled(self, misses: torch.Tensor, hits: torch.Tensor | None, *rest: Any) -> Any:
        cache = None if hits is None else self.cache_weight
        return calls.pool(self.shapes, self._cores(), cache, misses, hits, *rest, self.mode)

    def _in_one_graph(
        self, indices: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor | None
    ) -> Any:
        state = self._counters(), self.cache_state if self.use_cache else None
        counters, misses, hits = calls.route_by_masks(*state, indices, offsets, self.shapes)
        for old, new in zip(state[0], counters, strict=True):
            old.copy_(new)
        return self.pooled(misses, hits, offsets, weights)

    def state_by_parameter(self) -> list[list[torch.Tensor]]:
        """Each of `get_params`, followed by its optimizer's state if there is any."""
        if self.optimizer in SGD_TYPES:
            return [[x] for x in self.get_params()]
        squares = [*self.optimizer_state, self.cache_optimizer_state]
        pairs = zip(self.get_params(), squares, strict=False)
        return [[x] if s is None else [x, s] for x, s in pairs]

    def updated_parameters(self) -> Sequence[torch.Tensor]:
        return self.get_params() if self.sparse else []

    def own_updates(
        self, traced: Callable[[torch.Tensor], Tensor], grads: Mapping[torch.Tensor, Tensor]
    ) -> dict[torch.Tensor, Tensor]:
        updates: dict[torch.Tensor, Tensor] = {}
        for state in (state for state in self.state_by_parameter() if state[0] in grads):
            new = stepped(list(map(traced, state)), grads[state[0]], traced(self.settings))
            updates.update(zip(state, new, strict=True))
        return updates

    def extra_repr(self) -> str:
        fields = dataclasses.asdict(self.shapes) | {"sparse": self.sparse, "mode": repr(self.mode)}
        return ", ".join(f"{name}={value}" for name, value in fields.items())


class TTEmbeddingBag(TableBatchedTTEmbeddingBag):
    """Bags from one tensor-train table, by default with a cache of its most frequent rows."""

    reconstruction_error: float | None = None
    """After `from_pretrained`, ‖cores − table‖ / ‖table‖."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        tt_ranks: Sequence[int],
        tt_p_shapes: Sequence[int] | None = None,
        tt_q_shapes: Sequence[int] | None = None,
        optimizer: OptimType = OptimType.SGD,
        learning_rate: float = 0.1,
        eps: float = 1e-10,
        sparse: bool = True,
        use_cache: bool = True,
        cache_size: int = 0,
        hashtbl_size: int = 0,
        weight_dist: str = "approx-normal",
        enforce_embedding_dim: bool = False,
        *,
        mode: str = "sum",
    ) -> None:
        table = num_embeddings, embedding_dim, tt_ranks, tt_p_shapes, tt_q_shapes
        training, cache = (optimizer, learning_rate, eps, sparse), (cache_size, hashtbl_size)
        super().__init__(1, *table, *training, use_cache, *cache, weight_dist, mode=mode)

    @classmethod
    def from_pretrained(cls, table: torch.Tensor, ranks: Sequence[int], **options: Any) -> Self:
        """Compress `table[E, D]` by TT-SVD. `options` are the constructor's."""
        if table.ndim != 2 or not table.is_floating_point() or not table.isfinite().all():
            raise ArgumentError(
                "from_pretrained: expected a table [E, D] of finite floats, "
                f"got {table.dtype}{list(table.shape)}"
            )
        rows, columns = table.shape
        bag = cls(rows, columns, ranks, **options).to(table.device, table.dtype)
        with torch.no_grad():
            cores = initializers.decomposed(table, bag.shapes)
            for parameter, core in zip(bag.tt_cores, cores, strict=True):
                parameter.copy_(core)
            error = torch.dist(bag._rows(torch.arange(rows)).double(), table.double())
            bag.reconstruction_error = float(error / table.double().norm().clamp_min(1e-300))
        return bag

    def _by_table(self, sums: torch.Tensor) -> torch.Tensor:
        return sums


class _UpdatingInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bag: TableBatchedTTEmbeddingBag, *tensors: Any) -> Any:
        indices, offsets, weights, *parameters = tensors
        if bag.use_cache:
            misses, hits = bag.routed(indices, offsets)
            sums = bag.pooled(misses, hits, offsets, weights)
        else:
            arguments = bag.shapes, parameters, indices, offsets, weights, bag.mode
            (misses, sums), hits = calls.route_and_pool(*arguments), None
        # Neither the cores nor their products are saved: gradients are taken at the present ones.
        ctx.bag = bag
        ctx.save_for_backward(misses, hits, offsets, weights)
        return sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        bag, (misses, hits, offsets, weights) = ctx.bag, ctx.saved_tensors
        count, needs = len(bag.shapes.p), ctx.needs_input_grad[4:]
        state = bag.state_by_parameter()[: count + (hits is not None)]
        by_weights = calls.descend(
            state, needs[: len(state)], grad, misses, hits, offsets, weights,
            bag.settings, bag.shapes, bag.mode,
        )  # fmt: skip
        return None, None, None, by_weights, *[None] * len(needs)


class _Buffers(nn.Module):
    """Buffers that can be read as a list."""

    def __getitem__(self, position: int) -> torch.Tensor:
        return list(self.buffers())[position]

    def __len__(self) -> int:
        return len(self._buffers)

    def __iter__(self) -> Any:
        return self.buffers()


def _integers(name: str, x: torch.Tensor) -> torch.Tensor:
    if not isinstance(x, torch.Tensor) or x.is_floating_point() or x.dtype == torch.bool:
        got = x.dtype if isinstance(x, torch.Tensor) else type(x).__name__
        raise DTypeError(f"{name}: expected a tensor of integers, got {got}")
    return x if x.dtype == torch.int64 else x.long()
