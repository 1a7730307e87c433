"""torch's switches for TF32, which a program on a GPU follows as they stand at each call."""

from __future__ import annotations

import dataclasses
from typing import TypeAlias

import torch

from pullback.ir.stage import Options

Switches: TypeAlias = tuple[bool, bool]
"""For matrix products, and for convolutions."""

_precision = torch._C._get_fp32_precision_getter


class WithoutTF32(Options):
    """For clipped sums. Rounding a clipped operand could take its product beyond the bound."""


def for_target(target: str, options: Options) -> Switches | None:
    """None if they make no difference."""
    is_gpu = target.partition(":")[0] in ("cuda", "cuda-sim")
    is_free = options.precision != "exact" and type(options) is not WithoutTF32
    return _present() if is_gpu and is_free else None


def holds(switches: Switches | None) -> bool:
    return switches is None or switches == _present()


def applied(switches: Switches | None, options: Options) -> Options:
    if switches is None:
        return options
    return dataclasses.replace(options, tf32_matmul=switches[0], tf32_convolution=switches[1])


def _present() -> Switches:
    """The older switches show in these, and so does what they inherit."""
    return _precision("cuda", "matmul") == "tf32", _precision("cuda", "conv") == "tf32"
