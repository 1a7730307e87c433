"""Gradients that wait for their step: those of micro-batches, and those of other processes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import torch
import torch.distributed as dist

from pullback.compiler.frontends.torch.metadata import layout_of
from pullback.ir.errors import ArgumentError, VerificationError

Group: TypeAlias = "dist.ProcessGroup | None"


def group_to_use(requested: object) -> Group:
    """As in DistributedDataParallel, None is the default group. A group of one needs no work."""
    is_running = dist.is_available() and dist.is_initialized()
    if requested is None:
        requested = dist.group.WORLD if is_running else None
    elif not is_running or not isinstance(requested, dist.ProcessGroup):
        raise ArgumentError(
            "process_group: expected a torch.distributed group that this process is in, "
            f"got {requested!r}"
        )
    return requested if requested is not None and requested.size() > 1 else None


def copy_from_first_process(tensors: Sequence[torch.Tensor], group: dist.ProcessGroup) -> None:
    for x in tensors:
        dense = x.detach().contiguous()
        dist.broadcast(dense, dist.get_global_rank(group, 0), group)
        x.detach().copy_(dense)


class Accumulator:
    """Weighted sums of gradients, each laid out as its parameter is, in one buffer per dtype."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.sums: list[torch.Tensor] = []
        self._flats: list[torch.Tensor] = []
        self._owners: list[object] = []
        self._parts: list[tuple[float, float, bool]] = []
        """The loss and the weight of each batch so far, and whether that loss is a sum."""

    @property
    def is_empty(self) -> bool:
        return not self._parts

    def make_room(self, parameters: Sequence[torch.Tensor]) -> None:
        owners: list[object] = [(id(x), x.shape, x.stride(), x.dtype, x.device) for x in parameters]
        if owners == self._owners:
            return
        if not self.is_empty:
            raise ArgumentError(
                "expected the same parameters to be trained throughout a step, but they have "
                "changed since accumulate() was called"
            )
        self._owners, self._flats, pieces = [], [], {}
        for dtype in dict.fromkeys(x.dtype for x in parameters):
            counts = [x.numel() for x in parameters if x.dtype == dtype]
            with torch.inference_mode(False):
                self._flats.append(parameters[0].new_zeros(sum(counts), dtype=dtype))
                pieces[dtype] = iter(torch.split(self._flats[-1], counts))
        self.sums = [_laid_out_as(x, next(pieces[x.dtype])) for x in parameters]
        self._owners = owners

    def count(self, loss: float, weight: float, is_sum: bool) -> None:
        """Note a batch whose gradients have been added to `sums`."""
        self._parts.append((loss, weight, is_sum))

    def discard(self) -> int:
        """Start afresh. Returns the number of batches that were waiting."""
        parts, self._parts = self._parts, []
        return len(parts)

    @contextlib.contextmanager
    def announcing_failure(self) -> Iterator[None]:
        """If the block fails, `close` raises on the other processes, which would wait for ever."""
        try:
            yield
        except BaseException:
            if self.group is not None:
                with contextlib.suppress(RuntimeError):  # They may have stopped already.
                    self._everywhere(1, 0, 0, 0)
            raise

    @contextlib.contextmanager
    def undone_on_failure(self, buffers: Iterable[torch.Tensor]) -> Iterator[None]:
        """Another process may fail or stop after this one has written to `sums` and `buffers`."""
        if self.group is None:
            yield
            return
        written = list(buffers) if self.is_empty else [*buffers, *self._flats]
        saved, parts = [x.clone() for x in written], self._parts.copy()
        try:
            yield
        except Exception:
            self._parts = parts
            for x, before in zip(written, saved, strict=True):
                x.copy_(before)
            raise

    def close(self) -> tuple[float, float]:
        """Add up over the processes, and start afresh. Returns the loss and the sums' weight."""
        parts, self._parts = self._parts, []
        total = sum(weight * loss for loss, weight, _ in parts if weight)
        weight = 1 if any(is_sum for *_, is_sum in parts) else sum(w for _, w, _ in parts)
        if self.group is not None:
            count, size = sum(flat.numel() for flat in self._flats), self.group.size()
            failures, counts, total, weight = self._everywhere(0, count, total, weight)
            if failures:
                raise VerificationError(f"the step failed on {failures:.0f} of {size} processes")
            if counts != count * size:
                raise VerificationError(
                    "expected every process to train the same parameters, got different ones"
                )
            for flat in self._flats:
                dist.all_reduce(flat, group=self.group)
        return total / weight if weight else math.nan, weight

    def _everywhere(self, *values: float) -> list[float]:
        device = self._flats[0].device if self._flats else "cpu"
        sums = torch.tensor(values, dtype=torch.float64, device=device)
        dist.all_reduce(sums, group=self.group)
        return sums.tolist()


def _laid_out_as(x: torch.Tensor, flat: torch.Tensor) -> torch.Tensor:
    layout = layout_of(x)
    stored = flat.view([x.shape[axis] for axis in layout])
    return stored.permute([layout.index(axis) for axis in range(x.ndim)])
