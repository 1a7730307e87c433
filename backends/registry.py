"""Finding the backend for a target. A backend is imported only when it is asked for.

Another distribution adds one through an entry point, whose name is the target:

    [project.entry-points."pullback.backends"]
    opencl = "pullback_opencl:OpenClBackend"
"""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import pkgutil
import platform

from pullback.backends.contract import Backend, GraphBackend, KernelBackend
from pullback.ir.errors import UnsupportedError

ENTRY_POINTS = "pullback.backends"

_BUILT_IN = {
    "cpu": "pullback.backends.cpu:CpuBackend",
    "cuda": "pullback.backends.cuda:CudaBackend",
    "cuda-sim": "pullback.backends.cuda.sim:SimulatedBackend",
    "reference": "pullback.backends.reference:ReferenceBackend",
}

_VARIANTS = {"cpu:check": "pullback.backends.cpu.guard_pages:GuardPageBackend"}
"""Those that are classes of their own."""

_ONLY_ON_LINUX = ("cpu", "cpu:check", "cuda", "cuda-sim", "cuda-sim:check")
"""Those that run native code in this process."""


def targets() -> dict[str, str]:
    """Each backend's name and where its class is. A plug-in cannot replace a built-in one."""
    plug_ins = {x.name: x.value for x in importlib.metadata.entry_points(group=ENTRY_POINTS)}
    return _BUILT_IN | {name: plug_ins[name] for name in sorted(plug_ins.keys() - _BUILT_IN.keys())}


@functools.cache
def backend_for(target: str) -> Backend:
    """For `name` or `name:variant`."""
    name, colon, variant = str(target).partition(":")
    if name in _BUILT_IN and name != "reference":
        _require_native_code(target)
    path = _VARIANTS.get(target) or _BUILT_IN.get(name) or targets().get(name)
    if path is None:
        raise UnsupportedError(f"expected a target among {', '.join(targets())}; got {target!r}")
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(f"{target}: cannot load {path}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, GraphBackend | KernelBackend)):
        raise UnsupportedError(
            f"{target}: expected {path} to subclass GraphBackend or KernelBackend, got {found!r}"
        )
    backend: Backend = found.variant(variant) if colon and target not in _VARIANTS else found()
    return backend


def _require_native_code(target: str) -> None:
    if target in _ONLY_ON_LINUX and platform.system() != "Linux":
        raise UnsupportedError(
            f"the {target} target needs Linux on x86_64 or aarch64, got {platform.system()} on "
            f"{platform.machine()}; here, the reference target and ONNX export work"
        )
    if importlib.util.find_spec("tvm") is None:
        raise UnsupportedError(
            f"the {target} target needs TVM; install pullback with its dependencies"
        )
