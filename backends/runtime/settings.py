"""The values that an optimizer's settings may take in a saved step."""

from __future__ import annotations

import math
import sys
from typing import NamedTuple


class Range(NamedTuple):
    least: float
    most: float
    text: str

    def admits(self, value: float) -> bool:
        return self.least <= value <= self.most


_ANY = Range(-math.inf, math.inf, "a number")
_FINITE = Range(-sys.float_info.max, sys.float_info.max, "a finite number")
_NOT_NEGATIVE = Range(0, sys.float_info.max, "a finite number, at least 0")
_DECAY = Range(0, math.nextafter(1, 0), "a number of at least 0 and below 1")
# As torch's optimizers require of the settings that have these names.
_RANGES = {
    **dict.fromkeys(["lr", "lr_decay", "eps", "momentum", "weight_decay"], _NOT_NEGATIVE),
    **dict.fromkeys(["beta1", "beta2"], _DECAY),
    "dampening": _FINITE,
}


def range_of(key: str, present: float) -> Range:
    """A value that the step already has shows what its optimizer means by the name."""
    known = _RANGES.get(key, _ANY)
    return known if known.admits(present) else _ANY
