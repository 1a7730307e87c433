"""The settings of private training, and the privacy that its steps have spent."""

from __future__ import annotations

import math

from pullback.compiler.training.privacy import Privacy, require_count, require_number
from pullback.ir.errors import ArgumentError, UnsupportedError

__all__ = ["Privacy", "epsilon"]

# The tight accountant needs memory in proportion to epsilon, and beyond this it hardly matters.
_LARGEST_TIGHT_EPSILON = 50


def epsilon(privacy: Privacy, steps: int, delta: float) -> float:
    """The ε for which that many steps on Poisson batches are (ε, δ)-differentially private."""
    delta = require_number("epsilon: delta", delta, "a number in (0, 1)", lambda x: 0 < x < 1)
    steps = require_count("epsilon: steps", steps)
    if privacy.sample_rate is None:
        raise ArgumentError("epsilon: expected a Privacy with a sample_rate, got None for it")
    if steps == 0:
        return 0.0
    if privacy.noise_multiplier == 0:
        return math.inf
    try:
        import dp_accounting as dp
    except ImportError:
        raise UnsupportedError("epsilon needs dp-accounting: install pullback[privacy]") from None

    noise = dp.GaussianDpEvent(privacy.noise_multiplier)
    step = dp.PoissonSampledDpEvent(privacy.sample_rate, noise)
    # Both are upper bounds: Rényi's is quick, and the privacy loss distribution's is tight.
    bound = dp.rdp.RdpAccountant().compose(step, steps).get_epsilon(delta)
    if bound <= _LARGEST_TIGHT_EPSILON:
        bound = min(bound, dp.pld.PLDAccountant().compose(step, steps).get_epsilon(delta))
    return float(bound)
