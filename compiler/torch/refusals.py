"""One error for all that cannot be compiled, with the place of each thing in the user's model."""

from __future__ import annotations

import copy
import re
import traceback
from pathlib import Path

import torch

from pullback.ir.errors import UnsupportedError

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<")


class Refusals:
    def __init__(self) -> None:
        self._places: dict[str, dict[str, None]] = {}

    def add(self, what: str, where: str) -> None:
        self._places.setdefault(what, {})[where] = None

    def copy(self) -> Refusals:
        return copy.deepcopy(self)

    def raise_if_any(self) -> None:
        lines = [
            line
            for what, places in self._places.items()
            for line in (f"  {what}", *(f"      in {place}" for place in places))
        ]
        if lines:
            raise UnsupportedError("\n".join(["cannot compile this model. Unsupported:", *lines]))


def module_of(node: torch.fx.Node) -> str:
    """Such as `model.layer1.0 (Block)`."""
    path, kind = list(node.meta.get("nn_module_stack", {"": ("", "")}).values())[-1]
    return f"{path} ({kind.rpartition('.')[2]})" if path else "the loss function"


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
