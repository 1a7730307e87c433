"""Whether the batches of private steps can have been Poisson draws, each used once.

A batch from `step.batches` is known by its memory, which its views share. Any batch, and any copy
of one, is known by its rows. But two draws may be equal by chance. At rate q, each row that differs
from the others comes up a binomial number of times, independently of them. `chance_of_count` bounds
the chance p that it does so as often as before, so d such rows recur with a chance of at most p^d.
Step t raises an alarm only if that, over all its comparisons, is within 1 / (t·(t + 1)) of the
false alarms that the test of sizes leaves.

All this follows from private data. So it stays in memory, and a ledger gets only a verdict, and
*seals* by which a later process knows some draws. Without this machine's key they are just random.
"""

from __future__ import annotations

import collections
import functools
import hashlib
import math
import secrets
import weakref
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.backends import cache
from pullback.batch_sizes import FALSE_ALARMS, SizeTest
from pullback.ir import Array
from pullback.ir.lazy import cached_property

_FALSE_ALARMS = 1e-9 - FALSE_ALARMS
_MOST_FINGERPRINTS = 2**16
_SALT_DIGITS = 12
_OWN_STEP = "expected each draw in a step of its own"
_ODD = np.frombuffer(hashlib.shake_128().digest(64 * 8), np.uint64) | np.uint64(1)


@dataclass(eq=False)
class Draw:
    """One from `step.batches`."""

    rate: float
    dataset_size: int
    """Of this process's shard."""
    examples: int


@dataclass(eq=False)
class Part:
    """One of its micro-batches."""

    draw: Draw
    examples: int

    def lies_in(self, tensors: Iterable[Any]) -> None:
        for x in tensors:
            if (memory := _memory_of(x)) is not None and memory.nbytes() == x.nbytes > 0:
                # Memory that is in two batches holds a constant.
                _PARTS[memory] = self if _PARTS.get(memory, self) is self else None


_PARTS: MutableMapping[Any, Part | None] = weakref.WeakKeyDictionary()


class Given:
    """What one step has been given in this process, as torch's tensors or numpy's arrays."""

    def __init__(self) -> None:
        self.examples = 0
        self.parts: collections.Counter[Part] = collections.Counter()
        """With the number of examples taken from each."""
        self._rows: dict[int, list[Array]] = {}

    def add(self, batch: Sequence[Any]) -> None:
        if not (examples := len(batch[-1])):  # The first may hold the look-ups of bags.
            return
        self.examples += examples
        memories = [x for x in map(_memory_of, batch) if x is not None]
        for part in filter(None, set(map(_PARTS.get, memories))):
            self.parts[part] += examples
        for position, x in enumerate(batch):
            # A vector of integers may be offsets, which differ even where the examples do not.
            if x.shape[:1] == (examples,) and (x.ndim > 1 or "float" in str(x.dtype)):
                self._rows.setdefault(position, []).append(_hashed_rows(x))

    @cached_property
    def fingerprints(self) -> dict[bytes, int]:
        """Of each tensor, in any order and any micro-batches, with how many of its rows differ."""
        found = {}
        for rows in (np.sort(np.concatenate(x)) for x in self._rows.values()):
            found[hashlib.sha256(rows.data).digest()] = 1 + int(np.count_nonzero(np.diff(rows)))
        return found


class Source:
    """The rate and the shard's size that one step's batches were drawn with, as far as known."""

    def __init__(self, rate: float) -> None:
        self._own: tuple[float, int | None] = rate, None
        self._last: tuple[float, int | None] = self._own

    def drew(self, draw: Draw) -> None:
        """The step has handed it out itself."""
        self._own = self._last = draw.rate, draw.dataset_size

    def of(self, given: Given) -> tuple[float, int | None]:
        # An empty batch goes with the last. A test of sizes that got only those would fail.
        if given.examples:
            drawn = ((x.draw.rate, x.draw.dataset_size) for x in given.parts)
            self._last = max(drawn, default=self._own)
        return self._last


class History:
    """Of the steps of one account. `step` is a step's number in it, from 1."""

    def __init__(self) -> None:
        self.waiting: collections.deque[Draw] = collections.deque(maxlen=16)
        """The latest draws that no step has had."""
        self._spent: weakref.WeakSet[Part] = weakref.WeakSet()
        self._seen: collections.OrderedDict[bytes, None] = collections.OrderedDict()
        self._tests: dict[tuple[float, float, float], SizeTest] = {}

    def draw_of(self, given: Given, rate: float) -> Draw | None:
        """For a copy, this is a guess. It may raise the step's `rate`, but no alarm."""
        alike = [x.draw for x in given.parts] or [
            x for x in self.waiting if x.examples == given.examples
        ]
        return max(alike, key=lambda x: (x.rate == rate, x.rate), default=None)

    def reuse(self, given: Given, rate: float) -> str | None:
        """Of draws that are known by their memory."""
        parts = given.parts
        if len({x.draw for x in parts}) > 1 or any(n > x.examples for x, n in parts.items()):
            return f"{_OWN_STEP}, got two in one step"
        if rate < 1 and any(x in self._spent for x in parts):
            return f"{_OWN_STEP}, got one in two steps"
        return None

    def remember(self, given: Given, rate: float) -> None:
        if (draw := self.draw_of(given, rate)) is not None and draw in self.waiting:
            self.waiting.remove(draw)
        self._spent.update(given.parts)

    def copy_fault(
        self, draws: Sequence[Mapping[bytes, int]], seals: Sequence[str], rate: float, step: int
    ) -> str | None:
        """Of the fingerprints of each process's draw, which it remembers."""
        differing = 0
        for own in draws:
            known = [x for x in own if x in self._seen]
            best = max(own, key=own.__getitem__, default=None)
            if best and any(x == _seal(best, x[:_SALT_DIGITS]) for x in seals):
                known.append(best)
            differing = max([differing, *(own[x] for x in known)])
            self._seen.update(dict.fromkeys(own))
        comparisons = sum(map(len, draws)) * (len(self._seen) + len(seals))
        while len(self._seen) > _MOST_FINGERPRINTS * len(draws):
            self._seen.popitem(last=False)
        chance = comparisons * chance_of_count(rate) ** differing
        is_copy = differing and chance * step * (step + 1) < _FALSE_ALARMS
        return f"{_OWN_STEP}, got one in two steps or processes" if is_copy else None

    def size_fault(
        self, size: int, step: int, mean: float, rate: float, dataset_size: int | None = None
    ) -> str | None:
        """Without the `dataset_size`, it follows from the stated `mean`."""
        # A stated size is often rounded, or comes from a round figure for the data set's.
        own, rounding = (rate * dataset_size, 0) if dataset_size else (mean, min(1, mean / 2))
        if (key := (rate, own, max(rounding, own / 50))) not in self._tests:
            self._tests[key] = SizeTest(*key)
        if (how := self._tests[key].fault(size, step)) is None:
            return None
        return (
            f"expected Poisson batches with sample_rate={rate:g} and expected_batch_size={mean:g}, "
            f"got batches that are too {how} for that"
        )


def sealed(fingerprints: Mapping[bytes, int], rate: float) -> str:
    """A salt and a keyed hash. A draw that could recur by chance gets as many random digits."""
    best = max(fingerprints, key=fingerprints.__getitem__, default=None)
    if best is None or chance_of_count(rate) ** fingerprints[best] > _FALSE_ALARMS:
        return secrets.token_hex(_SALT_DIGITS // 2 + 8)
    return _seal(best, secrets.token_hex(_SALT_DIGITS // 2))


def _seal(fingerprint: bytes, salt: str) -> str:
    keyed = hashlib.blake2b(salt.encode() + fingerprint, key=_machines_key(), digest_size=8)
    return salt + keyed.hexdigest()


@functools.cache
def _machines_key() -> bytes:
    """In the kernel cache, which only its owner can read."""
    return cache.cached(hashlib.sha256(b"the key of seals").hexdigest(), secrets.token_bytes)


def chance_of_count(rate: float) -> float:
    """A bound on a binomial's chance of any one value above 0, for any number of trials.

    It is largest for the value 1, where it is n·q·(1 − q)^(n − 1).
    """
    return 1 if rate == 1 else min(max(rate, 0.5), 1 / (math.e * (1 - rate)))


def _memory_of(x: Any) -> Any:
    """The storage of a dense tensor, or of the one that an array is a view of."""
    while isinstance(x, np.ndarray):
        x = x.base
    return x.untyped_storage() if str(getattr(x, "layout", None)) == "torch.strided" else None


@functools.lru_cache
def _columns(width: int) -> Array:
    """Those to hash: the first, since padding comes last, and others throughout."""
    return np.concatenate([np.arange(16), 16 + np.arange(48) * (width - 16) // 48])


def _hashed_rows(x: Any) -> Array:
    if not isinstance(x, np.ndarray):
        x = x.detach().numpy() if x.is_cpu and x.itemsize > 2 else x.detach()
    x = x.reshape(len(x), width := math.prod(x.shape[1:]))
    if width > len(_ODD):
        x = x[:, _columns(width)]
    bits = np.asarray(x if isinstance(x, np.ndarray) else x.cpu().double(), float).view(np.uint64)
    hashes: Array = (bits ^ bits >> np.uint64(32)) @ _ODD[: bits.shape[1]]
    return hashes
