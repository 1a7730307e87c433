"""Building TVM's low-level IR, for any target. Nothing else imports TVM."""

import importlib
import importlib.util
import os
import sys
import types

_AUTOLOAD = "TVM_DEVICE_BACKEND_AUTOLOAD"


def _import_tvm() -> None:
    """Without `disco`, `relax` and the devices' Python hooks, which take most of the time.

    Two of them catch an error, whose backtrace reads the symbols of every library in the process.
    Other users of TVM still get submodules when they ask, and hooks from `tvm.backend.load`.
    """
    skipped = {"tvm.runtime.disco": None, "tvm.relax": types.ModuleType("tvm.relax")}
    sys.modules.update(skipped)  # type: ignore[arg-type]
    is_chosen = _AUTOLOAD in os.environ
    os.environ.setdefault(_AUTOLOAD, "0")
    try:
        tvm = importlib.import_module("tvm")
    finally:
        for name in skipped:
            del sys.modules[name]
        if not is_chosen:
            del os.environ[_AUTOLOAD]
    del vars(tvm)["relax"]
    vars(tvm)["__getattr__"] = _submodule


def _submodule(name: str) -> types.ModuleType:
    if importlib.util.find_spec(f"tvm.{name}") is None:
        raise AttributeError(f"module 'tvm' has no attribute {name!r}")
    return importlib.import_module(f"tvm.{name}")


if "tvm" not in sys.modules:
    _import_tvm()
