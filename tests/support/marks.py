"""Parameters that only `make test-slow` tries."""

import pytest


def slowly(*cases):
    """A tuple stands for one value of each of several parameters."""
    tuples = (x if type(x) is tuple else [x] for x in cases)
    return [pytest.param(*x, marks=pytest.mark.slow) for x in tuples]
