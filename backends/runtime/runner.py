"""A bundle's code, running on its own copy of the state."""

from __future__ import annotations

import dataclasses
import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pullback.backends.runtime.bundle import Bundle, write_bundle
from pullback.backends.runtime.calls import Callee
from pullback.backends.runtime.files import AnyPath
from pullback.backends.runtime.interface import Port, Role
from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.backends.runtime.restoring import restore
from pullback.backends.runtime.workspace import aligned_bytes
from pullback.ir import Array
from pullback.ir.calls import concrete_shape
from pullback.ir.errors import ArgumentError, DTypeError, ShapeError


class Runner:
    def __init__(self, bundle: Bundle) -> None:
        self.interface = interface = bundle.interface
        signature = interface.ports, interface.sizes, interface.assertions, interface.counts
        self._callee = Callee(restore(bundle.code), *signature)
        self._inputs = [port.name for port in interface.having(Role.INPUT)]
        held = [(port, _allocated(port)) for port in self._callee.inputs[len(self._inputs) :]]
        self._addresses = [x.ctypes.data for _, x in held]
        self._firsts, self._keys, self._secrets = (
            [x for port, x in held if port.role is role]
            for role in (Role.FIRST, Role.KEY, Role.SECRET)
        )
        self._held = held
        self._state = {port.name: x for port, x in held if port.role.is_stored}
        self._lock = threading.Lock()
        self.assign(bundle.state)
        self.bundle = dataclasses.replace(bundle, state=self._state)

    def __call__(self, given: Mapping[str, Any]) -> list[Array]:
        """The outputs. If it raises, no state has changed."""
        require_names("the inputs", self._inputs, given)
        inputs = [_as_array(f"input {name}", given[name]) for name in self._inputs]
        call = self._callee.call_for(inputs, len(self._held))
        if not self._held:
            # Calls that change nothing need not wait for each other.
            return call(inputs)
        # The lock is released first, since a signal's handler may want to save the state.
        with Uninterrupted(), self._lock:
            for secret in self._secrets:
                secret.flat[:] = np.frombuffer(os.urandom(secret.nbytes), secret.dtype)
            try:
                outputs = call(inputs, self._addresses)
            finally:
                for secret in self._secrets:
                    secret.fill(0)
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
        arrays = {name: _as_array(name, value) for name, value in values.items()}
        for name, x in arrays.items():
            if x.dtype != (dtype := self._state[name].dtype):
                raise DTypeError(f"{name}: expected dtype {dtype}, got {x.dtype}")
            if x.shape != (shape := self._state[name].shape):
                raise ShapeError(f"{name}: expected shape {list(shape)}, got {list(x.shape)}")
        with Uninterrupted(), self._lock:
            if not self.interface.settings.issuperset(arrays):
                self._callee.executable.refresh()
            for name, x in arrays.items():
                self._state[name][...] = x

    def save(self, path: AnyPath) -> None:
        with Uninterrupted(most_presses=0), self._lock:
            write_bundle(path, self.bundle)


def require_names(what: str, expected: list[str], given: Mapping[str, Any]) -> None:
    if given.keys() != set(expected):
        faults = {
            "no": [name for name in expected if name not in given],
            "the unknown": [str(name) for name in given if name not in expected],
        }
        got = ", and ".join(f"{fault} {_listed(names)}" for fault, names in faults.items() if names)
        raise ArgumentError(f"expected {what} {_listed(expected)}; got {got}")


def _listed(names: list[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _allocated(port: Port) -> Array:
    shape, dtype = concrete_shape(port.type, {}), port.type.dtype
    flat = aligned_bytes(int(port.type.count) * dtype.itemsize).view(dtype)
    return flat.reshape([shape[axis] for axis in port.layout]).transpose(np.argsort(port.layout))


def _as_array(label: str, value: Any) -> Array:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DTypeError(
            f"{label}: expected an array, got a {type(value).__name__}: {error}"
        ) from None
