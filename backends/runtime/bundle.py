"""All that a `.pbk` file holds. Reading one runs none of its code."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from pullback.backends.contract import StoredCode
from pullback.backends.runtime import container
from pullback.backends.runtime.encoding import decode_interface, encode_interface
from pullback.backends.runtime.files import AnyPath
from pullback.backends.runtime.interface import Interface
from pullback.ir import Array, TensorType
from pullback.ir.errors import FileError


@dataclass(frozen=True)
class Bundle:
    interface: Interface
    state: Mapping[str, Array]
    """The value of each port that is stored."""
    code: StoredCode
    report: str
    """The kernels, their schedules and the memory, for people to read."""


def write_bundle(path: AnyPath, bundle: Bundle) -> None:
    code = bundle.code
    manifest = {
        "interface": encode_interface(bundle.interface),
        "code": {"target": code.target, "details": code.details},
        "report": bundle.report,
        "writer": f"pullback {_release()}",
    }
    container.write(path, manifest, {"code": code.content, "state": packed(bundle.state)})


def read_bundle(path: AnyPath) -> Bundle:
    try:
        manifest, sections = container.read(path)
        interface = decode_interface(manifest["interface"])
        state = safetensors.numpy.load(sections.pop("state"))
        types = {name: TensorType(x.shape, x.dtype) for name, x in state.items()}
        if types != {port.name: port.type for port in interface.stored}:
            raise ValueError("its state is not what its manifest lists")
        code = StoredCode(manifest["code"]["target"], manifest["code"]["details"], sections["code"])
        return Bundle(interface, state, code, manifest["report"])
    except (LookupError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise FileError(f"{path}: malformed, though its checksums match: {error!r}") from None


def packed(tensors: Mapping[str, Array]) -> bytes:
    """As a safetensors file."""
    # safetensors writes the memory as it finds it, whatever the strides.
    return safetensors.numpy.save({name: np.asarray(x, order="C") for name, x in tensors.items()})


def _release() -> str:
    try:
        return importlib.metadata.version("pullback")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
