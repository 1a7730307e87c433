"""Backends: what turns a stage into something that runs. Only the contract is imported here."""

from pullback.backends.contract import (
    Backend,
    Claim,
    Executable,
    GraphBackend,
    KernelBackend,
    NativeCall,
    StoredCode,
)
from pullback.backends.registry import backend_for, targets

__all__ = [
    "Backend",
    "Claim",
    "Executable",
    "GraphBackend",
    "KernelBackend",
    "NativeCall",
    "StoredCode",
    "backend_for",
    "targets",
]
