"""pullback: a compiler for backward passes.

Importing it loads neither torch nor TVM: each is loaded when something first needs it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from pullback import ir, ops
from pullback.compiled import CompiledFunction, Operator, compile, op
from pullback.ir.errors import (
    ArgumentError,
    BranchError,
    DTypeError,
    FileError,
    LibraryError,
    LimitError,
    OutOfMemoryError,
    OutOfRangeError,
    PullbackError,
    ShapeError,
    TracingError,
    UnsupportedError,
    VerificationError,
)
from pullback.loading import LoadedFunction, LoadedStep, load
from pullback.privacy import Privacy
from pullback.transforms import grad, jvp, per_example_grad, value_and_grad, vjp
from pullback.vectorizing import vmap

if TYPE_CHECKING:
    from pullback import nn, onnx_backend
    from pullback.export import export_gradient, export_step
    from pullback.training import train_step

__all__ = [
    "ArgumentError",
    "BranchError",
    "CompiledFunction",
    "DTypeError",
    "FileError",
    "LibraryError",
    "LimitError",
    "LoadedFunction",
    "LoadedStep",
    "Operator",
    "OutOfMemoryError",
    "OutOfRangeError",
    "Privacy",
    "PullbackError",
    "ShapeError",
    "TracingError",
    "UnsupportedError",
    "VerificationError",
    "compile",
    "export_gradient",
    "export_step",
    "grad",
    "ir",
    "jvp",
    "load",
    "nn",
    "onnx_backend",
    "op",
    "ops",
    "per_example_grad",
    "train_step",
    "value_and_grad",
    "vjp",
    "vmap",
]

# The names that need torch or onnx, and the module of each.
_LAZY = {
    "export_gradient": "export",
    "export_step": "export",
    "nn": "nn",
    "onnx_backend": "onnx_backend",
    "train_step": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_LAZY[name]}")
    return module if name == _LAZY[name] else getattr(module, name)


def __dir__() -> list[str]:
    return list(__all__)
