"""The conformance suite, which every backend must pass. It needs neither torch nor pytest.

Run it with `pullback backends --check NAME`, or from a test suite:

    @pytest.mark.parametrize("name", checks := checks_for("my-target"))
    def test_conformance(name):
        checks[name]("my-target")
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from pullback.compiler.driver import compile_graph
from pullback.conformance import comparing
from pullback.conformance.calls import CALL_CHECKS
from pullback.conformance.cases import Case
from pullback.conformance.halves import CONVERSIONS, HALF_CASES, check_half_conversions
from pullback.conformance.operators import OPERATOR_CASES
from pullback.conformance.primitives import SCALAR_CASES, STRUCTURE_CASES
from pullback.ir.errors import UnsupportedError, VerificationError

Check: TypeAlias = Callable[[str], None]

_GROUPS = {
    "scalar": (comparing.check_scalar_function, SCALAR_CASES),
    "primitive": (comparing.check_structure, STRUCTURE_CASES),
    "operator": (comparing.check_operator, OPERATOR_CASES),
    "half": (comparing.check_structure, HALF_CASES),
    "rounding": (check_half_conversions, [CONVERSIONS]),
}
_CALLS: dict[str, Check] = {f"call/{check.__name__}": check for check in CALL_CHECKS}


def checks_for(target: str) -> dict[str, Check]:
    """Those for the types that it declares. Without float64, float32 stands in for that."""
    checks: dict[str, Check] = {}
    for group, (check, cases) in _GROUPS.items():
        for case in cases:
            is_wide = case.dtypes == ("float64",) and not comparing.can_run(case, "float64", target)
            for dtype in ["float32"] if is_wide else case.dtypes:
                if comparing.can_run(case, dtype, target):
                    checks[f"{group}/{case}/{dtype}"] = partial(check, case, dtype)
    return checks | _CALLS


def _run_or_refuse(
    check: Callable[[Case, str, str], None], case: Case, dtype: str, target: str
) -> None:
    if comparing.can_run(case, dtype, target):
        return check(case, dtype, target)
    with suppress(UnsupportedError):
        compile_graph(case.graph(dtype), target)
        raise VerificationError("expected a type that is not declared to be refused")


CHECKS: dict[str, Check] = {
    f"{group}/{case}/{dtype}": partial(_run_or_refuse, check, case, dtype)
    for group, (check, cases) in _GROUPS.items()
    for case in cases
    for dtype in case.dtypes
} | _CALLS
"""Those of all types. Each takes a target, and raises if it does not conform."""
