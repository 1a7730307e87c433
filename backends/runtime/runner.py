"""A bundle's code, running on its own copy of the state."""

from __future__ import annotations

import dataclasses
import os
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pullback.backends.runtime.bundle import Bundle, Stage, write_bundle
from pullback.backends.runtime.calls import ArrayCall, Callee
from pullback.backends.runtime.files import AnyPath
from pullback.backends.runtime.interface import READ_ONLY, WAITING, Port, Role
from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.backends.runtime.restoring import restore
from pullback.backends.runtime.workspace import aligned_bytes
from pullback.ir import Array
from pullback.ir.calls import concrete_shape
from pullback.ir.errors import ArgumentError, DTypeError, ShapeError, listed
from pullback.ir.types import BFLOAT16


class _LoadedStage:
    def __init__(self, stage: Stage, memory: Mapping[str, Array]) -> None:
        own = stage.interface
        self.callee = Callee(restore(stage.code), own.ports, own.sizes, own.assertions, own.counts)
        self.inputs = [port.name for port in own.having(Role.INPUT)]
        self.addresses = [memory[port.name].ctypes.data for port in own.held]
        self.firsts, self.keys, self.secrets = (
            [memory[port.name] for port in own.having(role)]
            for role in (Role.FIRST, Role.KEY, Role.SECRET)
        )

    def run(self, call: ArrayCall, inputs: Sequence[Array]) -> list[Array]:
        for secret in self.secrets:
            secret.flat[:] = np.frombuffer(os.urandom(secret.nbytes), secret.dtype)
        try:
            outputs = call(inputs, self.addresses)
        finally:
            for secret in self.secrets:
                secret.fill(0)
        for flag in self.firsts:
            flag.fill(False)
        for key in self.keys:
            key += 1
        return outputs


class Runner:
    def __init__(self, bundle: Bundle) -> None:
        self.interface = bundle.interface
        held = {x.name: x for stage in bundle.stages.values() for x in stage.interface.held}
        memory = {name: _allocated(port) for name, port in held.items()}
        self._stages = {name: _LoadedStage(x, memory) for name, x in bundle.stages.items()}
        self._state = {port.name: memory[port.name] for port in self.interface.stored}
        self._memory, self._waiting = memory, memory.get(WAITING, np.empty((), np.int64))
        self._waiting.fill(0)
        self._are_readers_stale = False
        """Whether the weights that `evaluate` and `predict` have prepared were trained since."""
        self._lock = threading.Lock()
        self.assign(bundle.state)
        self.bundle = dataclasses.replace(bundle, state=self._state)

    def __call__(self, entry_point: str, given: Mapping[str, Any]) -> list[Array]:
        """The outputs. If it raises, no state has changed."""
        stage = self._stages[entry_point]
        require_names("the inputs", stage.inputs, given)
        inputs = [as_array(f"input {name}", given[name]) for name in stage.inputs]
        if not stage.addresses:
            # Calls that change nothing need not wait for each other.
            return stage.callee.call_for(inputs)(inputs)
        # The lock is released first, since a signal's handler may want to save the state.
        with Uninterrupted(), self._lock:
            if entry_point == "run" and self._waiting:
                stage = self._stages["finish"]
            if entry_point not in READ_ONLY:
                self._are_readers_stale = True
            elif self._are_readers_stale:
                self._refresh(READ_ONLY)
            return stage.run(stage.callee.call_for(inputs, len(stage.addresses)), inputs)

    def discard(self) -> int:
        """Returns the number of micro-batches that were waiting."""
        with Uninterrupted(), self._lock:
            count = int(self._waiting)
            self._waiting.fill(0)
        return count

    def copies(self, names: Iterable[str]) -> list[Array]:
        with Uninterrupted(), self._lock:
            return [self._state[name].copy() for name in names]

    def assign(self, values: Mapping[str, Any]) -> None:
        """Overwrite some of the state: all that is given or, if any does not fit, none."""
        arrays = {name: as_array(name, value) for name, value in values.items()}
        for name, x in arrays.items():
            if x.dtype != (dtype := self._state[name].dtype):
                raise DTypeError(f"{name}: expected dtype {dtype}, got {x.dtype}")
            if x.shape != (shape := self._state[name].shape):
                raise ShapeError(f"{name}: expected shape {list(shape)}, got {list(x.shape)}")
        with Uninterrupted(), self._lock:
            if not self.interface.settings.issuperset(arrays):
                self._require_between_steps("set the state")
                self._refresh(self._stages)
            for name, x in arrays.items():
                self._state[name][...] = x

    def save(self, path: AnyPath) -> None:
        with Uninterrupted(most_presses=0), self._lock:
            self._require_between_steps("save")
            write_bundle(path, self.bundle)

    def _refresh(self, names: Iterable[str]) -> None:
        for name in self._stages.keys() & names:
            self._stages[name].callee.executable.refresh()
        self._are_readers_stale = False

    def _require_between_steps(self, action: str) -> None:
        if self._waiting:
            raise ArgumentError(
                f"expected to {action} between steps, got micro-batches that wait; run the step, "
                "or discard them"
            )


def require_names(what: str, expected: list[str], given: Mapping[str, Any]) -> None:
    if given.keys() != set(expected):
        faults = {
            "no": [name for name in expected if name not in given],
            "the unknown": [str(name) for name in given if name not in expected],
        }
        got = ", and ".join(f"{fault} {listed(names)}" for fault, names in faults.items() if names)
        raise ArgumentError(f"expected {what} {listed(expected)}; got {got}")


def _allocated(port: Port) -> Array:
    shape, dtype = concrete_shape(port.type, {}), port.type.dtype
    flat = aligned_bytes(int(port.type.count) * dtype.itemsize).view(dtype)
    return flat.reshape([shape[axis] for axis in port.layout]).transpose(np.argsort(port.layout))


def as_array(label: str, value: Any) -> Array:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        if str(getattr(value, "dtype", "")) == "torch.bfloat16":  # torch gives numpy none.
            return as_array(label, value.view(sys.modules["torch"].int16)).view(BFLOAT16)
        raise DTypeError(
            f"{label}: expected an array, got a {type(value).__name__}: {error}"
        ) from None
