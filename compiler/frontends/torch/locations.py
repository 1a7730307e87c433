"""Where a thing stands in the user's model, for errors and reports."""

from __future__ import annotations

import dis
import importlib
import os
import re
import traceback

import torch

# One by one, since in a checkout the user's code may lie beside pullback's folders.
_PACKAGES = ["torch", "pullback", *(f"pullback.{x}" for x in ("ir", "ops", "backends", "compiler"))]
_LIBRARIES = (*(importlib.import_module(name).__path__[0] + os.sep for name in _PACKAGES), "<")


def module_of(node: torch.fx.Node) -> str:
    """Such as `model.layer1.0 (Block)`."""
    path, kind = list((node.meta.get("nn_module_stack") or {"": ("", "")}).values())[-1]
    if not path:
        return "the loss function" if "nn_module_stack" in node.meta else "the function"
    # Dynamo spells a path as Python code, and gives the class itself.
    path = re.sub(r"^[LG]\['(\w+)'\]", r"\1", path).replace("._modules['", ".").replace("']", "")
    return f"{path} ({getattr(kind, '__name__', kind).rpartition('.')[2]})"


def place_of(node: torch.fx.Node) -> str:
    """Such as `model.layer1.0 (Block), net.py:12`."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [f"{file}:{line}" for file, line in frames if not file.startswith(_LIBRARIES)]
    return ", ".join([module_of(node), *own[-1:]])


def current_place() -> str:
    """The innermost line of the user's code that is running now."""
    return _innermost(traceback.extract_stack())


def failure_place(error: BaseException) -> str:
    """The innermost line of the user's code that `error` passed through."""
    return _innermost(traceback.extract_tb(error.__traceback__))


def _innermost(frames: traceback.StackSummary) -> str:
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    return f"{own[-1].name}, {own[-1].filename}:{own[-1].lineno}" if own else "the model"


def is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` of the model's has made it, and not the tracer."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals.get("__name__", "").split(".")
    is_own = module[0] != "torch" or module[1:2] in (["distributions"], ["nn"])
    return is_own and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RAISE_VARARGS"
