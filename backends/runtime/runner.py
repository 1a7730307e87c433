"""A bundle's code, running on its own copy of the state."""

from __future__ import annotations

import dataclasses
import functools
import os
import pkgutil
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pullback.backends.contract import Executable, StoredCode
from pullback.backends.runtime.bundle import Bundle, write_bundle
from pullback.backends.runtime.files import AnyPath
from pullback.backends.runtime.interface import Port, Role
from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.backends.runtime.workspace import aligned_bytes
from pullback.ir import Array
from pullback.ir.calls import bind_sizes, concrete_shape, out_of_memory, require_counts, run_checked
from pullback.ir.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError

_LOADERS = {
    "cpu": "pullback.backends.runtime.native:LibraryStage",
    "cuda": "pullback.backends.cuda.launcher:RestoredStage",
}


class Runner:
    def __init__(self, bundle: Bundle) -> None:
        self.interface = interface = bundle.interface
        self._executable = _executable(bundle.code)
        self._inputs, self._outputs = map(interface.having, (Role.INPUT, Role.OUTPUT))
        self._bind = functools.lru_cache(maxsize=64)(self._bound)

        own = {
            position: _allocated(port)
            for position, port in enumerate(interface.ports)
            if port.role not in (Role.INPUT, Role.OUTPUT)
        }
        self._addresses = [
            own[i].ctypes.data if i in own else 0 for i, _ in enumerate(interface.ports)
        ]
        self._gaps = [i for i in range(len(interface.ports)) if i not in own]
        held = [(interface.ports[i], x) for i, x in own.items()]
        self._firsts, self._keys, self._secrets = (
            [x for port, x in held if port.role is role]
            for role in (Role.FIRST, Role.KEY, Role.SECRET)
        )
        self._state = {port.name: x for port, x in held if port.role.is_stored}
        self._lock = threading.Lock()
        self.assign(bundle.state)
        self.bundle = dataclasses.replace(bundle, state=self._state)
        self._is_pure = not own

    def __call__(self, given: Mapping[str, Any]) -> list[Array]:
        """The outputs. If it raises, no state has changed."""
        require_names("the inputs", [port.name for port in self._inputs], given)
        inputs = [_checked(f"input {x.name}", x, given[x.name]) for x in self._inputs]
        bound = self._bind(*[x.shape for x in inputs])
        try:
            dense = [
                np.require(x.transpose(port.layout), requirements=["C", "A"])
                for port, x in zip(self._inputs, inputs, strict=True)
            ]
            outputs = [np.empty(concrete_shape(y.type, bound), y.type.dtype) for y in self._outputs]
        except MemoryError as error:
            raise out_of_memory(error) from None
        addresses = self._addresses.copy()
        for position, x in zip(self._gaps, (*dense, *outputs), strict=True):
            addresses[position] = x.ctypes.data
        if self._is_pure:
            # Calls that change nothing need not wait for each other.
            run_checked(self._executable.run, self.interface.alarms, addresses, bound)
            return outputs
        # The lock is released first, since a signal's handler may want to save the state.
        with Uninterrupted(), self._lock:
            for secret in self._secrets:
                secret.flat[:] = np.frombuffer(os.urandom(secret.nbytes), secret.dtype)
            run_checked(self._executable.run, self.interface.alarms, addresses, bound)
            for flag in self._firsts:
                flag.fill(False)
            for key in self._keys:
                key += 1
        return outputs

    def copies(self, names: Iterable[str]) -> list[Array]:
        with Uninterrupted(), self._lock:
            return [self._state[name].copy() for name in names]

    def assign(self, values: Mapping[str, Any]) -> None:
        """Overwrite some of the state: all that is given or, if any does not fit, none."""
        ports = {port.name: port for port in self.interface.stored}
        arrays = {name: _checked(name, ports[name], value) for name, value in values.items()}
        for name, x in arrays.items():
            if x.shape != (shape := ports[name].type.shape):
                raise ShapeError(f"{name}: expected shape {list(shape)}, got {list(x.shape)}")
        with Uninterrupted(), self._lock:
            for name, x in arrays.items():
                self._state[name][...] = x

    def save(self, path: AnyPath) -> None:
        with Uninterrupted(most_presses=0), self._lock:
            write_bundle(path, self.bundle)

    def _bound(self, *shapes: tuple[int, ...]) -> dict[str, int]:
        spans = self.interface.sizes
        described = [(x.name, x.type, shape) for x, shape in zip(self._inputs, shapes, strict=True)]
        bound = bind_sizes(spans, described)
        for name, value in bound.items():
            if value not in spans[name]:
                raise ShapeError(f"expected the size {name} to be {spans[name]}, got {value}")
        require_counts(self.interface.counts, bound)
        return bound


def require_names(what: str, expected: list[str], given: Mapping[str, Any]) -> None:
    if given.keys() != set(expected):
        missing = [name for name in expected if name not in given]
        extra = [str(name) for name in given if name not in expected]
        faults = [f"no {_listed(missing)}"] * bool(missing)
        faults += [f"the unknown {_listed(extra)}"] * bool(extra)
        raise ArgumentError(f"expected {what} {_listed(expected)}; got {', and '.join(faults)}")


def _listed(names: list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def _executable(code: StoredCode) -> Executable:
    loader = _LOADERS.get(code.target.partition(":")[0])
    if loader is None:
        raise UnsupportedError(f"expected code for {' or '.join(_LOADERS)}, got {code.target}")
    executable: Executable = pkgutil.resolve_name(loader)(code)
    return executable


def _allocated(port: Port) -> Array:
    shape, dtype = concrete_shape(port.type, {}), port.type.dtype
    flat = aligned_bytes(int(port.type.count) * dtype.itemsize).view(dtype)
    return flat.reshape([shape[axis] for axis in port.layout]).transpose(np.argsort(port.layout))


def _checked(label: str, port: Port, value: Any) -> Array:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DTypeError(
            f"{label}: expected an array, got a {type(value).__name__}: {error}"
        ) from None
    if array.dtype != port.type.dtype:
        raise DTypeError(f"{label}: expected dtype {port.type.dtype}, got {array.dtype}")
    return array
