"""`load`: a saved function or training step, with numpy and safetensors alone."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from pullback.backends.runtime.bundle import read_bundle
from pullback.backends.runtime.files import AnyPath
from pullback.backends.runtime.interface import PRIVATE_STEPS, Role
from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.backends.runtime.runner import Runner, require_names
from pullback.compiler.jit.arguments import is_tensor
from pullback.draws import Given, History, Source
from pullback.ir import Array, trees
from pullback.ir.errors import ArgumentError, UnsupportedError
from pullback.privacy import Ledger, Privacy, Writer


class Weight(np.ndarray[Any, Any]):
    """An array that torch takes for a tensor, so that `model.load_state_dict` accepts it."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        import torch

        def plain(x: object) -> object:
            return torch.from_numpy(np.asarray(x)) if isinstance(x, cls) else x

        args, kwargs = trees.map_leaves(plain, (args, kwargs or {}))
        return function(*args, **kwargs)


class LoadedFunction:
    """Call it as the function was called, on numpy arrays."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._interface = runner, runner.interface
        self.inputs = {port.name: port.type for port in self._interface.having(Role.INPUT)}
        self.outputs = {port.name: port.type for port in self._interface.having(Role.OUTPUT)}
        self._complex = {(x.name, x.role) for x in self._interface.ports if x.is_complex}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves: list[Any] = self._results(self._by_name(args, kwargs))
        for position, constant in self._interface.constant_results.items():
            leaves.insert(position, constant)
        return self._interface.returns.build(leaves)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The same call, by the names in `inputs` and `outputs`."""
        return dict(zip(self.outputs, self._results(inputs), strict=True))

    def state_dict(self) -> dict[str, Weight]:
        """A copy of the parameters and buffers, under the model's own names."""
        ports = self._interface.state_dict
        copies = self._joined(ports.values(), Role.STATE, self._runner.copies(ports.values()))
        return {key: x.view(Weight) for key, x in zip(ports, copies, strict=True)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the parameters and buffers. An optimizer's state stays as it is."""
        ports = self._interface.state_dict
        require_names("the keys", list(ports), state)
        values = {name: state[key] for key, name in ports.items()}
        self._runner.assign(self._paired(values, Role.STATE))

    def save(self, path: AnyPath) -> None:
        """With the state as it is now. This needs no compiler."""
        self._runner.save(path)

    def explain(self) -> str:
        """The kernels, their schedules and the memory."""
        return self._runner.bundle.report

    def _results(self, inputs: Mapping[str, Any]) -> list[Array]:
        if not self._complex:
            return self._run(inputs)
        return self._joined(self.outputs, Role.OUTPUT, self._run(self._paired(inputs, Role.INPUT)))

    def _run(self, inputs: Mapping[str, Any]) -> list[Array]:
        return self._runner(inputs)

    def _paired(self, values: Mapping[str, Any], role: Role) -> dict[str, Any]:
        """The code has a complex number as two real ones."""
        paired = dict(values)
        for name in values:
            if (name, role) in self._complex and np.iscomplexobj(x := np.asarray(values[name])):
                paired[name] = np.stack([x.real, x.imag], -1)
        return paired

    def _joined(self, names: Iterable[str], role: Role, arrays: list[Array]) -> list[Array]:
        return [
            np.ascontiguousarray(x).view(np.result_type(x, 1j))[..., 0]
            if (name, role) in self._complex
            else x
            for name, x in zip(names, arrays, strict=True)
        ]

    def _by_name(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names, constants = self._interface.positional, self._interface.constant_arguments
        if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
            keywords = f" and then {', '.join(kwargs)}" * bool(kwargs)
            raise ArgumentError(
                f"expected the arguments {', '.join(names)}; got {len(args)} by position{keywords}"
            )
        leaves, structure = trees.flatten({**dict(zip(names, args, strict=False)), **kwargs})
        given = dict(zip(structure.paths(""), leaves, strict=True))
        for name in given.keys() & constants.keys():
            if repr(value := given.pop(name)) != constants[name]:
                got = "a tensor" if is_tensor(value) else repr(value)
                raise ArgumentError(
                    f"{name} was compiled in: expected {constants[name]}, got {got}"
                )
        return given

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {type}" for name, type in self.inputs.items())
        return f"<{type(self).__name__} ({inputs}) for {self._runner.bundle.code.target}>"


class LoadedStep(LoadedFunction):
    """`loss = step(*inputs, target)` trains the weights that the step holds."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        settings = dict(self._interface.privacy or {})
        self._ledger = Ledger.decoded(settings.pop("ledger", None))
        self._privacy = Privacy(**settings) if settings else None
        self._writer, self._history = Writer(), History()
        self._lock = threading.Lock()
        if self._privacy is not None:
            self._source = Source(self._privacy.sample_rate or 1)
            self._count(self._privacy, self._privacy.sample_rate)

    @property
    def hyperparameters(self) -> list[dict[str, float]]:
        """A copy of the settings of each of the optimizer's groups."""
        return [
            dict(zip(group, map(float, self._runner.copies(group.values())), strict=True))
            for group in self._interface.hyperparameters
        ]

    def set_hyperparameters(self, group: int | None = None, **settings: float) -> None:
        """Such as `lr=0.01`, in one of the optimizer's groups or by default in all."""
        groups = dict(enumerate(self._interface.hyperparameters))
        if group is not None and group not in groups:
            raise ArgumentError(f"group: expected one of {list(groups)}, got {group!r}")
        values: dict[str, Any] = {}
        for ports in groups.values() if group is None else [groups[group]]:
            for key, value in settings.items():
                if key not in ports or not isinstance(value, Real):
                    raise ArgumentError(
                        f"expected a number for some of {', '.join(ports)}; got {key}={value!r}"
                    )
                values[ports[key]] = np.float64(value)
        self._runner.assign(values)

    @property
    def privacy(self) -> Privacy | None:
        return self._privacy

    @property
    def private_steps(self) -> int:
        """How many steps `epsilon` accounts for, those before saving included."""
        self._private("private_steps")
        return int(self._runner.copies([PRIVATE_STEPS])[0])

    @property
    def privacy_ledger(self) -> str:
        """The account, for a torch optimizer's `param_groups[0]["privacy_ledger"]`."""
        self._private("privacy_ledger")
        return self._ledger.encoded()

    def epsilon(self, delta: float) -> float:
        """The ε for which the steps so far are (ε, δ)-differentially private."""
        return self._ledger.epsilon(delta, self._private("epsilon"))

    def save(self, path: AnyPath) -> None:
        """With the state and the account as they are now. This needs no compiler."""
        with Uninterrupted(most_presses=0), self._lock:
            if self._privacy is not None:
                entry = {**(self._interface.privacy or {}), "ledger": self.privacy_ledger}
                interface = dataclasses.replace(self._interface, privacy=entry)
                self._runner.bundle = dataclasses.replace(self._runner.bundle, interface=interface)
            super().save(path)

    def _run(self, inputs: Mapping[str, Any]) -> list[Array]:
        if (privacy := self._privacy) is None:
            return self._runner(inputs)
        with Uninterrupted(), self._lock:
            outputs = self._runner(inputs)
            self._count(privacy, self._check(privacy, inputs))
        return outputs

    def _check(self, privacy: Privacy, inputs: Mapping[str, Any]) -> float | None:
        """Notes any fault of the batch, and returns the rate to account for."""
        if (rate := privacy.sample_rate) is None or (mean := privacy.expected_batch_size) is None:
            return rate
        given, history, step = Given(), self._history, self._ledger.steps + 1
        given.add([np.asarray(inputs[name]) for name in self.inputs])
        source = self._source.of(given)
        rate = max(rate, source[0])
        sizes = history.size_fault(given.examples, step, mean, *source)
        self._ledger = self._ledger.with_fault(history.reuse(given, rate, step) or sizes)
        history.remember(given, rate)
        return rate

    def _count(self, privacy: Privacy, rate: float | None) -> None:
        """Bring the ledger up to the program's own count of its steps."""
        settings = privacy.noise_multiplier, rate
        self._ledger = self._ledger.raised_to(self.private_steps, settings, self._writer.name)

    def _private(self, user: str) -> Privacy:
        if (privacy := self.privacy) is None:
            raise ArgumentError(f"{user}: expected a step that was given privacy, got privacy=None")
        return privacy

    def _by_name(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if len(args) == len(self._interface.positional) + 1 and isinstance(args[-2], Mapping):
            args, kwargs = (*args[:-2], args[-1]), {**args[-2], **kwargs}
        return super()._by_name(args, kwargs)


def load(path: AnyPath) -> Any:
    """The `LoadedFunction` or `LoadedStep` in a `.pbk` file.

    This runs the native code in the file, so load only files that you trust.
    """
    bundle = read_bundle(path)
    try:
        runner = Runner(bundle)
    except UnsupportedError as error:
        raise UnsupportedError(f"{path}: {error}") from None
    return (LoadedStep if bundle.interface.kind == "step" else LoadedFunction)(runner)
