"""Gradients that wait for their step: those of micro-batches, and those of other processes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import torch
import torch.distributed as dist

from pullback.compiler.frontends.torch.axes import first_lengths
from pullback.compiler.frontends.torch.branches import Outcomes
from pullback.compiler.frontends.torch.metadata import layout_of
from pullback.compiler.training.example_axis import refuse
from pullback.ir.errors import ArgumentError, PullbackError, VerificationError
from pullback.torch.private_state import Snapshot
from pullback.torch.split import MicroBatch, Split, Values, share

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
    """The statistics of the micro-batches so far.

    The gradients' `sums` are each laid out as their parameter is, in one buffer per dtype. None
    has 16 bits.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.sums: list[torch.Tensor] = []
        self._flats: list[torch.Tensor] = []
        self._owners: list[object] = []
        self._parts: list[MicroBatch] = []
        self._totals: Values = {}
        self._found: Snapshot | None = None

    @property
    def is_empty(self) -> bool:
        return not self._parts

    @property
    def outcomes(self) -> Outcomes:
        """The way that the next micro-batch must take, to form one batch with those that wait."""
        return self._parts[-1].split.outcomes if self._parts else {}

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
        dtypes = [torch.promote_types(x.dtype, torch.float32) for x in parameters]
        for dtype in dict.fromkeys(dtypes):
            counts = [x.numel() for x, own in zip(parameters, dtypes, strict=True) if own == dtype]
            with torch.inference_mode(False):
                self._flats.append(parameters[0].new_zeros(sum(counts), dtype=dtype))
                pieces[dtype] = iter(torch.split(self._flats[-1], counts))
        self.sums = list(map(_laid_out_as, parameters, (next(pieces[x]) for x in dtypes)))
        self._owners = owners

    def sums_for(self, split: Split) -> Values:
        return dict(zip(split.sum_names, self.sums, strict=True))

    def require_alike(self, split: Split) -> None:
        for branch, outcome in self.outcomes.items():
            if split.outcomes.get(branch) != outcome:
                refuse(branch.place, "a branch on data that goes both ways")
        if self._parts and self._parts[-1].split.signature != split.signature:
            raise ArgumentError(
                "expected the same loss throughout a step, but it has changed its form since "
                'accumulate() was called; pass micro_batches="mean" to average different losses, '
                "or dynamic_axes if the micro-batches differ in length"
            )

    def require_same_model(self, found: Snapshot) -> None:
        """Before each micro-batch of a private step."""
        if self._parts and self._found is not None:
            self._found.require_same(found)
        self._found = found

    def require_one_batch(self, split: Split, batch: Sequence[torch.Tensor] | None) -> None:
        """Before the last micro-batch. No later call could complete those that wait, so they go."""
        if self.is_empty:
            return
        lengths = [part.lengths for part in self._parts] + ([first_lengths(batch)] if batch else [])
        try:
            if any(x._version != version for part in self._parts for x, version in part.versions):
                raise ArgumentError(
                    "expected the parameters to stay as they are throughout a step whose loss "
                    "takes a second pass, but they have changed since accumulate() was called"
                )
            whole = tuple(map(sum, zip(*lengths, strict=False)))
            for own in {split.one_batch, *(part.split.one_batch for part in self._parts)}:
                if own and len(lengths) > 1 and (own is split.one_batch or own.is_current()):
                    own.require_lengths(whole)
        except PullbackError as error:
            note = f"The step has discarded its micro-batches, {self.discard()} in all."
            raise type(error)(f"{error}\n{note}") from None

    def add(self, split: Split, batch: Sequence[torch.Tensor], values: Values) -> Values:
        """The first pass over a micro-batch. Returns the model's own outputs."""
        part = split.keep(first_lengths(batch), values)
        outputs = split.run(0, {**values, **self.sums_for(split)}, self.is_empty)
        parts = {name: outputs.pop(name) for name in list(outputs) if name.startswith("total/")}
        self._totals = _added({} if self.is_empty else self._totals, parts, split)
        self._parts.append(part)
        return outputs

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
                    self._everywhere(1, 0, 0)
            raise

    @contextlib.contextmanager
    def undone_on_failure(self, split: Split, buffers: Iterable[torch.Tensor]) -> Iterator[None]:
        """After this micro-batch has written to `sums` and `buffers`, another process may fail or
        stop, the one batch may turn out to take another way through a branch, or the optimizer's
        step may raise.
        """
        if self.group is None and not (split.outcomes or split.may_refuse_update):
            yield
            return
        written = list(buffers) if self.is_empty else [*buffers, *self._flats]
        saved = [x.clone() for x in written]
        found = self._parts.copy(), self._totals
        try:
            yield
        except Exception:
            self._parts, self._totals = found
            for x, before in zip(written, saved, strict=True):
                x.copy_(before)
            raise

    def close(self, split: Split, values: Values) -> tuple[Values, torch.Tensor | None]:
        """Run the further passes, add up over the processes, and start afresh.

        Returns what the update reads, and the loss if the processes have averaged it.
        """
        parts, self._parts = self._parts, []
        processes = 1 if self.group is None else self._agree(split)
        known = {**self.sums_for(split), **self._joined(self._totals, split)}
        for number in range(1, split.passes):
            totals: Values = {}
            for part in parts:
                outputs = part.split.run(number, {**part.values, **known}, part is parts[0])
                totals = _added(totals, outputs, split)
            known |= self._joined(totals, split)
        values, loss = {**values, **parts[-1].values, **known}, None
        if split.is_averaged:
            values |= share(processes)
            loss = split.close(values)
            loss.fill_(self._everywhere(loss.item())[0] / processes)
        if self.group is not None:
            for flat in self._flats:
                dist.all_reduce(flat, group=self.group)
        return values, loss

    def _agree(self, split: Split) -> int:
        """Raises on all processes or on none. Returns their number."""
        assert self.group is not None
        count, size = sum(flat.numel() for flat in self._flats), self.group.size()
        # Small enough for float64 to hold sums of its square.
        code = (count + (0 if split.is_averaged else split.signature)) % 1_000_003
        failures, codes, squares = map(int, self._everywhere(0, code, code**2))
        if failures:
            raise VerificationError(f"the step failed on {failures} of {size} processes")
        if codes**2 != squares * size:
            raise VerificationError(
                "expected every process to train the same parameters under the same loss, "
                "got different ones"
            )
        return size

    def _joined(self, totals: Values, split: Split) -> Values:
        """Over all processes, if they share one batch."""
        if self.group is not None and not split.is_averaged:
            totals = {name: x.clone() for name, x in totals.items()}
            for name, x in totals.items():
                how = dist.ReduceOp.MAX if name in split.maxima else dist.ReduceOp.SUM
                dist.all_reduce(x, how, self.group)
        return totals

    def _everywhere(self, *values: float) -> list[float]:
        device = self._flats[0].device if self._flats else "cpu"
        sums = torch.tensor(values, dtype=torch.float64, device=device)
        dist.all_reduce(sums, group=self.group)
        return sums.tolist()


def _added(totals: Values, parts: Values, split: Split) -> Values:
    if not totals:
        return parts
    return {
        n: x.maximum(parts[n]) if n in split.maxima else x + parts[n] for n, x in totals.items()
    }


def _laid_out_as(x: torch.Tensor, flat: torch.Tensor) -> torch.Tensor:
    layout = layout_of(x)
    stored = flat.view([x.shape[axis] for axis in layout])
    return stored.permute([layout.index(axis) for axis in range(x.ndim)])
