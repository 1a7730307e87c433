"""The conformance suite, which every backend must pass. It needs neither torch nor pytest.

Run it with `pullback backends --check NAME`, or from a test suite:

    @pytest.mark.parametrize("name", CHECKS)
    def test_conformance(name):
        CHECKS[name]("my-target")
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from pullback.conformance import comparing
from pullback.conformance.calls import CALL_CHECKS
from pullback.conformance.operators import OPERATOR_CASES
from pullback.conformance.primitives import SCALAR_CASES, STRUCTURE_CASES

_GROUPS = {
    "scalar": (comparing.check_scalar_function, SCALAR_CASES),
    "primitive": (comparing.check_structure, STRUCTURE_CASES),
    "operator": (comparing.check_operator, OPERATOR_CASES),
}

CHECKS: dict[str, Callable[[str], None]] = {
    f"{group}/{case}/{dtype}": partial(check, case, dtype)
    for group, (check, cases) in _GROUPS.items()
    for case in cases
    for dtype in case.dtypes
} | {f"call/{check.__name__}": check for check in CALL_CHECKS}
"""Each takes a target, and raises if it does not conform."""
