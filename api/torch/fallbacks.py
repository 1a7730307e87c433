"""What `torch.compile` runs in torch, and the warning that lists it."""

from __future__ import annotations

import re
import sys
import traceback
import warnings
from types import CodeType

from torch._dynamo.convert_frame import register_bytecode_hook
from torch.fx import GraphModule

from pullback.compiler.frontends.refusals import Refusals

MOST_PLACES = 8
"""That are listed for one thing."""

_pending = Refusals()
_reported: set[tuple[str, str]] = set()
forget = _reported.clear

_kept: set[CodeType] = set()


def keep_python(code: CodeType) -> None:
    """Have the trace at hand run this, its own code, and not its graph.

    Skipping the frame would hold for every function of that code, such as all from `func.grad`.
    """
    _kept.add(code)


@register_bytecode_hook
def _own_code(code: CodeType, new_code: CodeType) -> CodeType | None:
    if code not in _kept:
        return None
    _kept.remove(code)
    return code.replace()  # Dynamo never again traces the object that it gets here.


def report(refusals: Refusals) -> None:
    """What is new: Dynamo compiles the same code again for other sizes and modes.

    A model may be many graphs, so the warning waits until the compiled function returns.
    """
    if news := {key: None for key in refusals.found if key[:2] not in _reported}:
        _pending.found |= news
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        calls = [frame.f_locals for frame in frames if frame.f_code.co_name == "compile_wrapper"]
        # torch has no hook for that moment but the list of a running call's clean-ups.
        if calls and isinstance(cleanups := calls[-1].get("cleanups"), list):
            cleanups.append(_warn)
        else:
            _warn()


def _warn() -> None:
    if _pending.found:
        listing = _pending.listing(MOST_PLACES)
        _reported.update(key[:2] for key in _pending.found)
        _pending.found.clear()
        warnings.warn(
            "pullback cannot compile these, so they run in torch between the compiled parts "
            f"(fullgraph=True refuses them):\n{listing}",
            stacklevel=3,
        )


def add_graph_break(module: GraphModule, refusals: Refusals) -> None:
    """Dynamo itself ends a graph at some operators, and runs them in torch."""
    ending = getattr(module, "compile_subgraph_reason", None)
    if ending is None or not ending.user_stack:
        return
    place = f"{(frame := ending.user_stack[-1]).name}, {frame.filename}:{frame.lineno}"
    if found := re.match(r"(?s)Dynamic shape operator.*?(\w+\.\w+)\.\w+", ending.reason):
        refusals.add(f"{found[1]}, whose size depends on data", place)
    elif found := re.match(r".*(sparse Tensor|Sparse tensor|RNN)", ending.reason):
        kind = "a recurrent layer" if found[1] == "RNN" else "a sparse tensor"
        refusals.add(f"{kind}, which Dynamo does not trace", place)
