"""pullback: a compiler for backward passes.

Importing it loads neither torch nor TVM: each is loaded when something first needs it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from pullback import ir, ops
from pullback.ir.errors import (
    ArgumentError,
    DTypeError,
    OutOfRangeError,
    PullbackError,
    ShapeError,
    TracingError,
    UnsupportedError,
    VerificationError,
)

if TYPE_CHECKING:
    from pullback import nn
    from pullback.export import export_gradient
    from pullback.training import train_step

__all__ = [
    "ArgumentError",
    "DTypeError",
    "OutOfRangeError",
    "PullbackError",
    "ShapeError",
    "TracingError",
    "UnsupportedError",
    "VerificationError",
    "export_gradient",
    "ir",
    "nn",
    "ops",
    "train_step",
]

# The names that need torch, and the module of each.
_LAZY = {"export_gradient": "export", "nn": "nn", "train_step": "training"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_LAZY[name]}")
    return module if name == _LAZY[name] else getattr(module, name)


def __dir__() -> list[str]:
    return list(__all__)
